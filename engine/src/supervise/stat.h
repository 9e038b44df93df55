// Parses /proc/PID/stat.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

namespace firstfault::supervise {

// Holds the fields of /proc/PID/stat, numbered as in proc(5).
class Stat {
 public:
  static constexpr std::size_t kParent = 4, kStarted = 22, kArgumentsStart = 48, kArgumentsEnd = 49;

  explicit Stat(const std::string& text) {
    // The second field is the name, which may hold spaces and brackets.
    std::istringstream rest(text.substr(text.rfind(')') + 1));
    fields_.assign(std::istream_iterator<std::string>(rest), {});
  }

  std::uint64_t operator[](std::size_t number) const {
    return number - 3 < fields_.size() ? std::strtoull(fields_[number - 3].c_str(), nullptr, 10) : 0;
  }

 private:
  std::vector<std::string> fields_;
};

}  // namespace firstfault::supervise
