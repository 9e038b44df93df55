// A path for one file, in a folder that is removed afterwards.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <system_error>

struct Scratch {
  Scratch() {
    if (mkdtemp(folder.data()) == nullptr) throw std::runtime_error("no temporary folder");
    path = folder + "/event-log";
  }
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  }
  std::string folder = std::filesystem::temp_directory_path() / "firstfault-XXXXXX";
  std::string path;
};
