#pragma once

#include <cstddef>
#include <cstdint>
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

// Reads a cell of any length, in pieces, as a list of numbers: "[1, nan]", "[[1. 2.] [3. inf]]" or "tensor([1., nan])".
class ListCell {
 public:
  struct Found {
    std::int64_t count = 0;
    std::string first;
  };

  // Whether a cell that starts with this character may be a list.
  static bool may_open(char first);

  void feed(std::string_view text);
  [[nodiscard]] bool is_list() const { return opened_ && !refused_ && depth_ == 0 && word_.empty(); }

  std::int64_t numbers = 0;
  Found non_finite;
  Found missing;

 private:
  void end_word(char mark);

  std::string word_;
  std::int64_t depth_ = 0;
  bool opened_ = false;
  bool refused_ = false;
};

}  // namespace firstfault::table
