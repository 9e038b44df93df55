// Reads /proc/self/maps with no allocation and no lock, so that a signal handler can.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <string_view>

#include "descriptor.h"

namespace firstfault::crash {

// Describes one mapping.
struct Mapping {
  std::uint64_t start = 0, end = 0, offset = 0, inode = 0;
  bool is_writable = false, is_shared = false;
  std::string_view path;

  [[nodiscard]] bool holds(std::uint64_t address) const { return start <= address && address < end; }
  [[nodiscard]] std::uint64_t offset_of(std::uint64_t address) const { return address - start + offset; }
};

// Parses "start-end permissions offset device inode path".
inline Mapping parse_mapping(std::string_view line) noexcept {
  const auto field = [&line](char separator, int base = 16) {
    std::uint64_t value = 0;
    std::from_chars(line.data(), line.data() + line.size(), value, base);
    line.remove_prefix(std::min(line.find(separator), line.size()));
    line.remove_prefix(std::min(line.find_first_not_of(separator), line.size()));
    return value;
  };
  Mapping mapping;
  mapping.start = field('-');
  mapping.end = field(' ');
  mapping.is_writable = line.size() > 3 && line[1] == 'w';
  mapping.is_shared = line.size() > 3 && line[3] == 's';
  field(' ');
  mapping.offset = field(' ');
  field(' ');
  mapping.inode = field(' ', 10);
  mapping.path = line;
  return mapping;
}

// Calls `visit` with each mapping of this process.
template <class Visit>
void for_each_mapping(Visit visit) {
  const Descriptor file(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
  std::array<char, 2048> chunk;
  std::array<char, 1024> line;
  std::size_t length = 0;
  for (ssize_t got = 0; (got = read(file.get(), chunk.data(), chunk.size())) > 0;) {
    for (const char letter : std::string_view(chunk.data(), static_cast<std::size_t>(got))) {
      if (letter == '\n') {
        visit(parse_mapping({line.data(), std::exchange(length, 0)}));
      } else if (length < line.size()) {
        line[length++] = letter;
      }
    }
  }
}

}  // namespace firstfault::crash
