// Scans only what has been written to a large array, so that a check costs no more than the write did.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "firstfault/array.h"
#include "firstfault/scan.h"

namespace firstfault {

// Selects some elements of an array: those of `view`, moved by each of the offsets in turn.
struct Part {
  ArrayView view;
  std::vector<std::int64_t> offsets{0};  // in bytes; they may repeat
};

// Returns whether a part of a float array holds a NaN or an Inf.
bool is_bad(const Part& part);

// Orders what an array can hold, from harmless to worst.
enum class Worst : std::uint8_t { finite, negative_inf, inf, nan };

Worst worst_of(const Stats& stats);

// Returns the memory of an array that fills it with no gap and no overlap, in any order of axes. Otherwise it is empty.
std::span<const std::byte> memory_of(const ArrayView& array);

// Returns a block of that memory which holds a NaN or an Inf, if any. The search begins at `first`, and wraps around.
std::optional<std::int64_t> find_bad_block(const ArrayView& array, std::int64_t first);

// Lists the blocks of some memory that have been written. At first that is all of them.
class WrittenBlocks {
 public:
  static constexpr std::int64_t kUsualBytes = 256;
  struct Range {
    std::int64_t begin, end;
  };

  WrittenBlocks() = default;
  explicit WrittenBlocks(std::span<const std::byte> memory) : memory_(memory) {}
  // Fits the blocks to the array's rows where it can, so that no row's neighbours have to be read with it.
  explicit WrittenBlocks(const ArrayView& array);

  [[nodiscard]] std::span<const std::byte> memory() const { return memory_; }
  // Returns the memory of a range of blocks. The last block may be short.
  [[nodiscard]] std::span<const std::byte> memory(Range range) const;
  [[nodiscard]] std::int64_t size() const { return (std::ssize(memory_) + bytes_ - 1) / bytes_; }
  [[nodiscard]] std::int64_t block_bytes() const { return bytes_; }
  [[nodiscard]] bool all() const { return all_; }
  [[nodiscard]] bool none() const { return !all_ && ranges_.empty(); }
  // Returns the ranges, which may overlap. There are none if `all`.
  [[nodiscard]] std::span<const Range> ranges() const { return ranges_; }

  // Add blocks. What lies outside the memory is left out, and a list that grows past half of it turns into `all`.
  void add(const Part& part);
  void add(Range range);
  void add_all();
  void clear();

 private:
  std::span<const std::byte> memory_;
  std::int64_t bytes_ = kUsualBytes;
  std::vector<Range> ranges_;
  std::int64_t listed_ = 0;
  bool all_ = true;
};

// Keeps the norm of a float array, and the worst of its values, from one number for each block. Those numbers take at
// most a 32nd of the array's size, and are not made until a part of the array is written.
class BlockNorms {
 public:
  // Reads the written blocks, and clears their list. It must be the same list each time. `threads` is as for `scan`.
  void update(WrittenBlocks& written, DType dtype, unsigned threads = 1);

  [[nodiscard]] Worst worst() const { return worst_; }
  // Returns the L2 norm, or NaN if a value is not finite. It reads the array only if its squares may overflow.
  [[nodiscard]] double norm() const;
  // Returns how many values the last update has read.
  [[nodiscard]] std::int64_t read() const { return read_; }

 private:
  void read_blocks(const WrittenBlocks& written, std::span<const WrittenBlocks::Range> ranges);
  // Counts a block that has no sum, and returns what the block adds to the total.
  double tally(float squares, int sign);

  ArrayView whole_;
  // For each block: the sum of its squares, or its worst value if one is bad, or -1 if the sum is too large.
  std::vector<float> squares_;
  std::array<std::int64_t, 4> blocks_{};  // by `Worst`; of the finite ones, only those whose sum is too large
  double total_ = 0;
  double peak_ = 0;  // of the total, since it was last added up afresh
  double norm_ = 0;
  std::int64_t read_ = 0;
  Worst worst_ = Worst::finite;
};

}  // namespace firstfault
