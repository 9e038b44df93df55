#include "firstfault/partial_scan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <utility>

#include "scan/kernel.h"
#include "simd/dispatch.h"
#include "simd/float_mode.h"

namespace firstfault {
namespace {

constexpr float kTooLarge = -1;
constexpr double kMostSquares = 1e30;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Describes a view's memory as runs of bytes. Elements that lie no more than `gap` apart are in one run.
class Runs {
 public:
  Runs(const ArrayView& view, std::int64_t gap) : bytes_(static_cast<std::int64_t>(info(view.dtype).size)) {
    for (int axis = 0; axis < view.rank; ++axis) {
      const Axis own{view.shape[axis], std::abs(view.strides[axis])};
      if (own.length == 1 || own.stride == 0) continue;
      if (view.strides[axis] < 0) start_ -= (own.length - 1) * own.stride;
      int place = rank_++;
      for (; place > 0 && axes_[place - 1].stride < own.stride; --place) axes_[place] = axes_[place - 1];
      axes_[place] = own;
    }
    for (; rank_ > 0 && axes_[rank_ - 1].stride <= bytes_ + gap; --rank_) {
      bytes_ += (axes_[rank_ - 1].length - 1) * axes_[rank_ - 1].stride;
    }
  }

  [[nodiscard]] bool is_one() const { return rank_ == 0; }
  [[nodiscard]] std::int64_t start() const { return start_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

  // Calls `body` with the start of each run, for a view whose first element is at `base`, until it returns false.
  template <class Body>
  bool each(std::int64_t base, const Body& body, int axis = 0) const {
    if (axis == rank_) return body(base + start_);
    for (std::int64_t i = 0; i < axes_[axis].length; ++i) {
      if (!each(base + i * axes_[axis].stride, body, axis + 1)) return false;
    }
    return true;
  }

 private:
  struct Axis {
    std::int64_t length, stride;
  };

  std::array<Axis, ArrayView::kMaxRank> axes_;  // outermost first
  int rank_ = 0;
  std::int64_t start_ = 0;
  std::int64_t bytes_;
};

const ScanKernel& kernel_for(DType dtype) {
  return with_isa([](auto isa) { return scan_kernels<isa()>(); })[static_cast<int>(dtype)];
}

float squares_of(const ScanKernel& kernel, const std::byte* data, std::size_t count) {
  if (const double rough = kernel.rough_squares(data, count); rough < kMostSquares) return static_cast<float>(rough);
  const RunStats stats = kernel.measure(data, count);
  if (stats.nan > 0) return kNan;
  if (stats.inf == 0) return kTooLarge;
  return stats.inf > stats.negative_inf ? kInfinity : -kInfinity;
}

bool is_sum(float squares) { return squares >= 0 && squares < kInfinity; }

}  // namespace

bool is_bad(const Part& part) {
  if (part.view.count() == 0) return false;
  const auto* data = static_cast<const std::byte*>(part.view.data);
  const Runs runs(part.view, 0);
  const auto size = static_cast<std::int64_t>(info(part.view.dtype).size);
  const bool is_flat = runs.is_one() && runs.bytes() == part.view.count() * size;
  const ScanKernel& kernel = kernel_for(part.view.dtype);
  const DefaultFloatMode mode;
  ArrayView moved = part.view;
  return std::ranges::any_of(part.offsets, [&](std::int64_t offset) {
    if (is_flat && std::isfinite(kernel.rough_squares(data + offset + runs.start(), runs.bytes() / size))) return false;
    moved.data = data + offset;
    return scan(moved).bad();
  });
}

Worst worst_of(const Stats& stats) {
  if (stats.nan > 0) return Worst::nan;
  if (stats.inf == 0) return Worst::finite;
  return stats.inf > stats.negative_inf ? Worst::inf : Worst::negative_inf;
}

std::span<const std::byte> memory_of(const ArrayView& array) {
  const std::int64_t bytes = array.count() * static_cast<std::int64_t>(info(array.dtype).size);
  if (bytes == 0) return {};
  const Runs runs(array, 0);
  if (!runs.is_one() || runs.bytes() != bytes) return {};
  return {static_cast<const std::byte*>(array.data) + runs.start(), static_cast<std::size_t>(bytes)};
}

std::optional<std::int64_t> find_bad_block(const ArrayView& array, std::int64_t first) {
  const WrittenBlocks blocks(memory_of(array));
  const ScanKernel& kernel = kernel_for(array.dtype);
  const DefaultFloatMode mode;
  for (std::int64_t i = 0; i < blocks.size(); ++i) {
    const std::int64_t block = (first + i) % blocks.size();
    const std::span<const std::byte> values = blocks.memory({block, block + 1});
    if (!std::isfinite(squares_of(kernel, values.data(), values.size() / info(array.dtype).size))) return block;
  }
  return std::nullopt;
}

WrittenBlocks::WrittenBlocks(const ArrayView& array) : memory_(memory_of(array)) {
  constexpr std::int64_t kLeast = kUsualBytes / 2, kMost = 2 * kUsualBytes;
  const auto item = static_cast<std::int64_t>(info(array.dtype).size);
  if (memory_.empty() || array.rank < 2 || array.strides[array.rank - 1] != item) return;
  const std::int64_t row = array.shape[array.rank - 1] * item;
  if (row < kLeast) bytes_ = (kLeast + row - 1) / row * row;
  for (std::int64_t bytes = kLeast; bytes <= std::min(row, kMost); bytes += item) {
    if (row % bytes == 0) bytes_ = bytes;
  }
}

std::span<const std::byte> WrittenBlocks::memory(Range range) const {
  const std::int64_t begin = range.begin * bytes_;
  return memory_.subspan(begin, std::min<std::int64_t>(range.end * bytes_, std::ssize(memory_)) - begin);
}

void WrittenBlocks::add(const Part& part) {
  if (all_ || part.view.count() == 0) return;
  const Runs runs(part.view, bytes_ / 2);
  const auto base = reinterpret_cast<std::intptr_t>(part.view.data) - reinterpret_cast<std::intptr_t>(memory_.data());
  const auto add_run = [&](std::int64_t start) {
    add(Range{start / bytes_, (start + runs.bytes() + bytes_ - 1) / bytes_});
    return !all_;
  };
  // Rows of a table, which are many and seldom adjacent.
  if (const auto rows = std::ssize(part.offsets); runs.is_one() && rows > 1) {
    const std::size_t first = ranges_.size();
    ranges_.resize(first + rows);
    const std::int64_t blocks = size(), origin = base + runs.start(), bytes = runs.bytes();
    std::int64_t listed = listed_;
    for (Range* range = &ranges_[first]; const std::int64_t offset : part.offsets) {
      const std::int64_t begin = std::clamp<std::int64_t>((origin + offset) / bytes_, 0, blocks);
      const std::int64_t end = std::clamp((origin + offset + bytes + bytes_ - 1) / bytes_, begin, blocks);
      *range++ = {begin, end};
      listed += end - begin;
    }
    listed_ = listed + rows / 16;  // so that rows outside the memory cannot make the list grow for ever
    if (2 * listed_ > blocks) add_all();
    return;
  }
  for (const std::int64_t offset : part.offsets) {
    if (!runs.each(base + offset, add_run)) return;
  }
}

void WrittenBlocks::add(Range range) {
  range = {std::max<std::int64_t>(range.begin, 0), std::min(range.end, size())};
  if (all_ || range.begin >= range.end) return;
  if (!ranges_.empty() && range.begin >= ranges_.back().begin && range.begin <= ranges_.back().end) {
    listed_ += std::max<std::int64_t>(range.end - ranges_.back().end, 0);
    ranges_.back().end = std::max(ranges_.back().end, range.end);
  } else {
    listed_ += range.end - range.begin;
    ranges_.push_back(range);
  }
  if (2 * listed_ > size()) add_all();
}

void WrittenBlocks::add_all() {
  clear();
  all_ = true;
}

void WrittenBlocks::clear() {
  ranges_.clear();
  listed_ = 0;
  all_ = false;
}

void BlockNorms::update(WrittenBlocks& written, DType dtype, unsigned threads) {
  read_ = 0;
  if (written.none()) return;
  const auto size = static_cast<std::int64_t>(info(dtype).size);
  whole_ = ArrayView::flat(written.memory().data(), dtype, std::ssize(written.memory()) / size);
  if (written.all() && squares_.empty()) {
    checked_norms({&whole_, 1}, {&norm_, 1}, threads);
    worst_ = std::isnan(norm_) ? worst_of(scan(whole_, threads)) : Worst::finite;
    read_ = whole_.count();
    return written.clear();
  }

  const DefaultFloatMode mode;
  if (written.all() || squares_.empty()) {
    squares_.assign(written.size(), 0);
    blocks_ = {};
    total_ = peak_ = 0;
    const WrittenBlocks::Range every{0, written.size()};
    read_blocks(written, {&every, 1});
  } else {
    read_blocks(written, written.ranges());
  }
  written.clear();
  // Once large values have left the total, it is mostly their rounding.
  if (total_ < peak_ * 1e-6) {
    total_ = 0;
    for (const float squares : squares_) total_ += is_sum(squares) ? squares : 0;
    peak_ = total_;
  }
  norm_ = std::sqrt(total_);
  worst_ = Worst::finite;
  for (const Worst kind : {Worst::negative_inf, Worst::inf, Worst::nan}) {
    if (blocks_[static_cast<int>(kind)] > 0) worst_ = kind;
  }
}

double BlockNorms::norm() const {
  if (worst_ != Worst::finite) return kNan;
  double norm = norm_;
  if (blocks_[static_cast<int>(Worst::finite)] > 0) checked_norms({&whole_, 1}, {&norm, 1});
  return norm;
}

void BlockNorms::read_blocks(const WrittenBlocks& written, std::span<const WrittenBlocks::Range> ranges) {
  const ScanKernel& kernel = kernel_for(whole_.dtype);
  const int shift = std::countr_zero(info(whole_.dtype).size);
  const std::span<const std::byte> memory = written.memory();
  const std::int64_t block_bytes = written.block_bytes();
  // The values have just been written, but their sums are scattered and long out of the cache.
  for (const WrittenBlocks::Range& range : ranges) __builtin_prefetch(squares_.data() + range.begin);
  double added = 0, removed = 0;
  for (const WrittenBlocks::Range& range : ranges) {
    for (std::int64_t block = range.begin; block < range.end; ++block) {
      const std::int64_t start = block * block_bytes;
      const std::int64_t count = std::min(block_bytes, std::ssize(memory) - start) >> shift;
      const float now = squares_of(kernel, memory.data() + start, count);
      const float before = std::exchange(squares_[block], now);
      added += tally(now, 1);
      removed += tally(before, -1);
      read_ += count;
    }
  }
  peak_ = std::max(peak_, total_ + added);
  total_ += added - removed;
}

double BlockNorms::tally(float squares, int sign) {
  if (is_sum(squares)) [[likely]]
    return squares;
  const Worst kind = std::isnan(squares)     ? Worst::nan
                     : squares == kInfinity  ? Worst::inf
                     : squares == -kInfinity ? Worst::negative_inf
                                             : Worst::finite;
  blocks_[static_cast<int>(kind)] += sign;
  return 0;
}

}  // namespace firstfault
