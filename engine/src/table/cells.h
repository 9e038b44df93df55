#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace firstfault::table {

// Room for the largest double written out in full. A longer cell is text, and its start is all that is kept.
constexpr std::size_t kLongestNumber = 512;

inline void append_bounded(std::string& cell, std::string_view more) {
  if (cell.size() <= kLongestNumber) cell.append(more.substr(0, kLongestNumber + 1 - cell.size()));
}

// At most `size` bytes, ending between two characters.
std::string_view shortened(std::string_view text, std::size_t size);

bool is_digits(std::string_view text);

}  // namespace firstfault::table
