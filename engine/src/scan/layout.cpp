#include "scan/layout.h"

#include <cstdlib>
#include <cstring>

namespace firstfault {
namespace {

template <class T>
void copy_each(std::byte* to, std::int64_t to_stride, const std::byte* from, std::int64_t from_stride,
               std::int64_t count) {
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < count; ++i) std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(T));
}

void copy_row(std::byte* to, std::int64_t to_stride, const std::byte* from, std::int64_t from_stride,
              std::int64_t count, std::int64_t size) {
  constexpr std::int64_t kWorthACall = 8;
  if (to_stride == from_stride && count >= kWorthACall) {
    std::memcpy(to, from, count * size);
    return;
  }
  switch (size) {
    case 8: return copy_each<std::uint64_t>(to, to_stride, from, from_stride, count);
    case 4: return copy_each<std::uint32_t>(to, to_stride, from, from_stride, count);
    case 2: return copy_each<std::uint16_t>(to, to_stride, from, from_stride, count);
    default: return copy_each<std::uint8_t>(to, to_stride, from, from_stride, count);
  }
}

}  // namespace

Layout::Layout(const ArrayView& array)
    : data_(static_cast<std::byte*>(const_cast<void*>(array.data))),
      dtype_(array.dtype),
      size_(static_cast<std::int64_t>(info(array.dtype).size)) {
  bool contiguous = true;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    contiguous &= array.shape[axis] == 1 || array.strides[axis] == count_ * size_;
    count_ *= array.shape[axis];
  }
  axes_[0] = {count_, size_};
  if (!contiguous && count_ > 0) reorder(array);
}

void Layout::reorder(const ArrayView& array) {
  int kept = 0;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    const std::int64_t length = array.shape[axis];
    const std::int64_t stride = array.strides[axis];
    if (length == 1) continue;
    row_major_ &= stride > 0;
    if (stride == 0) {
      repeats_ *= length;
      continue;
    }
    if (stride < 0) data_ += (length - 1) * stride;
    int place = kept++;
    for (; place > 0 && axes_[place - 1].stride > std::abs(stride); --place) {
      axes_[place] = axes_[place - 1];
      row_major_ = false;
    }
    axes_[place] = {length, std::abs(stride)};
  }
  count_ /= repeats_;
  if (kept == 0) axes_[0] = {1, size_};
  for (int axis = 1; axis < kept; ++axis) {
    Axis& inner = axes_[rank_ - 1];
    if (axes_[axis].stride == inner.length * inner.stride) {
      inner.length *= axes_[axis].length;
    } else {
      axes_[rank_++] = axes_[axis];
    }
  }
}

std::byte* Layout::address(std::int64_t position) const {
  std::byte* result = data_;
  for (int axis = 0; axis < rank_; ++axis) {
    result += position % axes_[axis].length * axes_[axis].stride;
    position /= axes_[axis].length;
  }
  return result;
}

void Layout::copy(std::int64_t begin, std::int64_t count, std::byte* buffer, bool to_array) const {
  std::array<std::int64_t, ArrayView::kMaxRank> index{};
  std::int64_t offset = address(begin) - data_;
  for (int axis = 0; axis < rank_; ++axis) {
    index[axis] = begin % axes_[axis].length;
    begin /= axes_[axis].length;
  }
  const Axis row = axes_[0];
  while (count > 0) {
    const std::int64_t length = std::min(count, row.length - index[0]);
    if (to_array) {
      copy_row(data_ + offset, row.stride, buffer, size_, length, size_);
    } else {
      copy_row(buffer, size_, data_ + offset, row.stride, length, size_);
    }
    buffer += length * size_;
    count -= length;
    offset -= index[0] * row.stride;
    index[0] = 0;
    for (int axis = 1; axis < rank_; ++axis) {
      offset += axes_[axis].stride;
      if (++index[axis] < axes_[axis].length) break;
      offset -= axes_[axis].length * axes_[axis].stride;
      index[axis] = 0;
    }
  }
}

}  // namespace firstfault
