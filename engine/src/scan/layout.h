// Reads an array in the order of its memory, so that a transposed or reversed one is read as fast as a plain one.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "firstfault/array.h"

namespace firstfault {

// Sorts an array's axes by stride, and cuts it into runs of adjacent values.
class Layout {
 public:
  // The most values that a kernel gets at once: few enough to stay in the cache, and to count in a float.
  static constexpr std::int64_t kRun = 65536;

  explicit Layout(const ArrayView& array);

  [[nodiscard]] DType dtype() const { return dtype_; }
  // Returns how many values there are to read. Each stands for `repeats` elements: more than one if it is broadcast.
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] std::int64_t repeats() const { return repeats_; }
  [[nodiscard]] std::int64_t bytes() const { return count_ * size_; }
  // Returns whether a position here is the same as the row-major position in the array.
  [[nodiscard]] bool row_major() const { return row_major_; }

  // Calls `body(data, count)` on runs of adjacent values that cover positions [begin, end) in order.
  template <class Body>
  void read(std::int64_t begin, std::int64_t end, Body body) const {
    visit<false>(begin, end, body);
  }
  // Does the same, and keeps what `body` writes.
  template <class Body>
  void update(std::int64_t begin, std::int64_t end, Body body) const {
    visit<true>(begin, end, body);
  }

 private:
  struct Axis {
    std::int64_t length, stride;
  };
  static constexpr std::int64_t kShortestRow = 256;  // below this, copying rows together beats a call for each
  static constexpr std::int64_t kBufferBytes = 8192;

  void reorder(const ArrayView& array);
  [[nodiscard]] std::byte* address(std::int64_t position) const;
  void copy(std::int64_t begin, std::int64_t count, std::byte* buffer, bool to_array) const;

  template <bool writes, class Body>
  void visit(std::int64_t begin, std::int64_t end, Body& body) const {
    if (rank_ == 1 && axes_[0].stride == size_) [[likely]] {
      for (; begin < end; begin += kRun) body(data_ + begin * size_, std::min(kRun, end - begin));
    } else {
      visit_strided<writes>(begin, end, body);
    }
  }

  template <bool writes, class Body>
  [[gnu::noinline]] void visit_strided(std::int64_t begin, std::int64_t end, Body& body) const {
    const Axis row = axes_[0];
    alignas(64) std::array<std::byte, kBufferBytes> buffer;
    for (std::int64_t count = 0; begin < end; begin += count) {
      if (row.stride == size_ && row.length >= kShortestRow) {
        count = std::min({kRun, end - begin, row.length - begin % row.length});
        body(address(begin), count);
      } else {
        count = std::min(kBufferBytes / size_, end - begin);
        copy(begin, count, buffer.data(), false);
        body(buffer.data(), count);
        if constexpr (writes) copy(begin, count, buffer.data(), true);
      }
    }
  }

  std::byte* data_;
  DType dtype_;
  bool row_major_ = true;
  int rank_ = 1;
  std::int64_t size_;
  std::int64_t count_ = 1;
  std::int64_t repeats_ = 1;
  std::array<Axis, ArrayView::kMaxRank> axes_;  // innermost first, with positive strides
};

}  // namespace firstfault
