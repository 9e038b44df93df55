#include "check.h"

#include <exception>
#include <iostream>
#include <utility>
#include <vector>

namespace {

int failures = 0;

auto& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool check::add(const char* name, void (*body)()) noexcept {
  tests().emplace_back(name, body);
  return true;
}

void check::fail(const char* file, int line, const std::string& message) {
  constexpr int kMostShown = 50;
  if (++failures <= kMostShown) std::cerr << file << ':' << line << ": " << message << '\n';
}

int main() {
  for (const auto& [name, body] : tests()) {
    const int before = failures;
    try {
      body();
    } catch (const std::exception& error) {
      check::fail(name, 0, std::string("threw: ") + error.what());
    }
    std::cout << (failures == before ? "ok   " : "FAIL ") << name << '\n' << std::flush;
  }
  return failures == 0 && !tests().empty() ? 0 : 1;
}
