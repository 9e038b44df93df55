#include "aggregate/table.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <exception>
#include <memory>
#include <stdexcept>

#include "aggregate/integers.h"
#include "scan/pieces.h"
#include "simd/dispatch.h"

namespace firstfault::aggregation {
namespace {

template <std::size_t size>
void copy_strided(const std::byte* from, std::int64_t stride, std::int64_t count, std::byte* to) {
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * size, from + i * stride, size);
}

// Copies values in row-major order, which `Layout` would give up for speed: here the rows must line up.
void gather(const ArrayView& array, std::int64_t begin, std::int64_t count, std::byte* to) {
  const auto size = static_cast<std::int64_t>(info(array.dtype).size);
  const auto* from = static_cast<const std::byte*>(array.data);
  if (is_row_major(array)) {
    std::memcpy(to, from + begin * size, count * size);
    return;
  }
  const auto copy = size == 8   ? copy_strided<8>
                    : size == 4 ? copy_strided<4>
                    : size == 2 ? copy_strided<2>
                                : copy_strided<1>;
  const int last = array.rank - 1;
  std::array<std::int64_t, ArrayView::kMaxRank> index{};
  std::int64_t offset = 0;
  for (int axis = last; axis >= 0; --axis) {
    index[axis] = begin % array.shape[axis];
    begin /= array.shape[axis];
    offset += index[axis] * array.strides[axis];
  }
  while (count > 0) {
    const std::int64_t length = std::min(count, array.shape[last] - index[last]);
    copy(from + offset, array.strides[last], length, to);
    to += length * size;
    count -= length;
    offset -= index[last] * array.strides[last];
    index[last] = 0;
    for (int axis = last - 1; axis >= 0; --axis) {
      offset += array.strides[axis];
      if (++index[axis] < array.shape[axis]) break;
      offset -= array.shape[axis] * array.strides[axis];
      index[axis] = 0;
    }
  }
}

std::byte* writable(const ArrayView& array) { return static_cast<std::byte*>(const_cast<void*>(array.data)); }

}  // namespace

const RowKernel& Block::kernel() const {
  return with_isa([](auto isa) { return row_kernels<isa()>(); })[static_cast<int>(dtype)];
}

const WideKernel& wide() {
  return *with_isa([](auto isa) { return wide_kernel<isa()>(); });
}

std::byte* Block::place(const ArrayView& result) const { return writable(result) + begin * info(dtype).size; }

void Block::widen(std::size_t row, Scratch::Values& values) const {
  if (is_float(dtype)) return kernel().widen(rows.data[row], rows.count, values.data());
  for (std::size_t i = 0; i < rows.count; ++i) values[i] = static_cast<double>(read_integer(dtype, rows.data[row], i));
}

bool Block::narrow(const Scratch::Values& values, std::byte* to) const {
  if (count == rows.count) return kernel().narrow(values.data(), count, to);
  const bool finite = kernel().narrow(values.data(), rows.count, scratch.bytes.data());
  std::memmove(to, scratch.bytes.data(), bytes());
  return finite;
}

Table::Table(std::span<const std::span<const ArrayView>> rows, unsigned threads) : rows_(rows.size()) {
  constexpr std::int64_t kPiece = 32 * kBlock;
  std::int64_t total = 0;
  arrays_.reserve(rows_ * rows.front().size());
  for (std::size_t tensor = 0; tensor < rows.front().size(); ++tensor) {
    for (const auto& row : rows) arrays_.push_back(row[tensor]);
    const std::int64_t count = at(tensor).count();
    for (std::int64_t begin = 0; begin < count; begin += kPiece) {
      pieces_.push_back({tensor, begin, std::min(begin + kPiece, count)});
    }
    total += count;
  }
  threads_ = threads == 1 ? 1 : useful_threads(arrays_, threads);
  active_isa();  // throws here, and not on a thread, if the environment names a wrong one

  // Krum keeps a sum for each pair of rows in each group, so many rows get few groups.
  const auto groups = std::clamp<std::int64_t>((1 << 24) / static_cast<std::int64_t>(rows_ * rows_), 4, 64);
  const std::int64_t wanted = std::max(kPiece, total / groups);
  std::int64_t filled = 0;
  for (std::size_t piece = 0; piece < pieces_.size(); ++piece) {
    filled += pieces_[piece].end - pieces_[piece].begin;
    if (filled < wanted && piece + 1 < pieces_.size()) continue;
    group_ends_.push_back(piece + 1);
    filled = 0;
  }
}

void Table::sweep(const Visit& visit, const Filter& wanted) const {
  std::vector<std::exception_ptr> failures(groups());
  run_tasks(groups(), threads_, [&](std::size_t group) {
    try {
      sweep_group(group, visit, wanted);
    } catch (...) {
      failures[group] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

void Table::sweep_group(std::size_t group, const Visit& visit, const Filter& wanted) const {
  // All the rows of a block should stay in the second-level cache.
  constexpr std::size_t kCachedValues = 1U << 16U;
  const std::size_t width = std::clamp(kCachedValues / rows_ / kGrain * kGrain, 4 * kGrain, kBlock);
  const std::unique_ptr<Scratch> scratch(new Scratch);
  std::vector<const std::byte*> rows(rows_);
  std::vector<char> in_place(rows_);
  std::vector<std::byte> copies;
  for (std::size_t index = group == 0 ? 0 : group_ends_[group - 1]; index < group_ends_[group]; ++index) {
    const Piece& piece = pieces_[index];
    if (wanted && !wanted(piece.tensor)) continue;
    const DType dtype = at(piece.tensor).dtype;
    const std::size_t size = info(dtype).size;
    for (std::size_t row = 0; row < rows_; ++row) in_place[row] = is_row_major(at(piece.tensor, row)) ? 1 : 0;
    for (std::int64_t begin = piece.begin; begin < piece.end; begin += static_cast<std::int64_t>(width)) {
      const std::size_t count = std::min<std::size_t>(width, piece.end - begin);
      const std::size_t padded = (count + kGrain - 1) / kGrain * kGrain;
      for (std::size_t row = 0; row < rows_; ++row) {
        const ArrayView& array = at(piece.tensor, row);
        if (in_place[row] != 0 && count == padded) {
          rows[row] = static_cast<const std::byte*>(array.data) + begin * size;
          continue;
        }
        if (copies.size() < rows_ * padded * size) copies.resize(rows_ * padded * size);
        std::byte* copy = copies.data() + row * padded * size;
        gather(array, begin, static_cast<std::int64_t>(count), copy);
        std::fill(copy + count * size, copy + padded * size, std::byte{});
        rows[row] = copy;
      }
      visit({group, index, piece.tensor, dtype, begin, count, {rows.data(), rows_, padded}, *scratch});
    }
  }
}

void map_pages([[maybe_unused]] const ArrayView& result, [[maybe_unused]] const Table::Piece& piece) {
#ifdef MADV_POPULATE_WRITE
  constexpr std::size_t kLeastPages = 8;
  const auto page = static_cast<std::size_t>(getpagesize());
  const std::size_t size = info(result.dtype).size;
  void* first = writable(result) + piece.begin * size;
  std::size_t bytes = (piece.end - piece.begin) * size;
  // If this fails, as before Linux 5.14, the writes fault as usual.
  if (std::align(page, kLeastPages * page, first, bytes) != nullptr)
    madvise(first, bytes - bytes % page, MADV_POPULATE_WRITE);
#endif
}

bool is_row_major(const ArrayView& array) {
  auto stride = static_cast<std::int64_t>(info(array.dtype).size);
  bool in_order = true;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    in_order &= array.shape[axis] == 1 || array.strides[axis] == stride;
    stride *= array.shape[axis];
  }
  return in_order || stride == 0;
}

void require_alike(const ArrayView& a, const ArrayView& b) {
  if (a.dtype != b.dtype || a.rank != b.rank || !std::equal(&a.shape[0], &a.shape[0] + a.rank, &b.shape[0])) {
    throw std::invalid_argument("the arrays of a tensor differ in shape or type");
  }
}

void require_fit(std::span<const Tensor> tensors, std::span<const ArrayView> arrays) {
  if (arrays.size() != tensors.size()) throw std::invalid_argument("there must be one array for each tensor");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (const auto& model = tensors[i].model) require_alike(*model, arrays[i]);
  }
}

void require_result(const ArrayView& result, const ArrayView& like) {
  require_alike(result, like);
  if (!is_row_major(result)) throw std::invalid_argument("an array that is written must be row-major");
}

void copy_array(const ArrayView& from, const ArrayView& to) {
  require_result(to, from);
  if (from.count() > 0) gather(from, 0, from.count(), writable(to));
}

}  // namespace firstfault::aggregation
