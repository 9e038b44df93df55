// Asks addr2line for what the debug information says.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace firstfault::crash {

// Names a function and a line in it.
struct SourceLine {
  std::string function;  // mangled
  std::string file;
  int line = 0;
};

// Holds for each address the calls inlined there, innermost first, and then their function.
using SourceLines = std::map<std::uint64_t, std::vector<SourceLine>>;

// Returns the lines of the addresses that were resolved in time.
SourceLines source_lines(const std::string& module, const std::set<std::uint64_t>& addresses,
                         std::chrono::steady_clock::time_point deadline);

// Reads what `addr2line -a -f -i` prints.
SourceLines parse_source_lines(const std::string& text);

}  // namespace firstfault::crash
