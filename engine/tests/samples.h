// Seeded arrays of every type and layout, for the tests of the kernels.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "firstfault/array.h"
#include "firstfault/isa.h"

namespace samples {

using firstfault::ArrayView;
using firstfault::DType;

constexpr std::array kFloatTypes{DType::float64,  DType::float32,       DType::float16,
                                 DType::bfloat16, DType::float8_e4m3fn, DType::float8_e5m2};

template <class Body>
void on_every_isa(Body body) {
  for (const auto isa : firstfault::supported_isas()) {
    firstfault::force_isa(name_of(isa));
    body();
  }
}

inline std::mt19937_64 seeded(std::uint64_t seed) { return std::mt19937_64(seed); }

inline bool close(long double got, long double wanted, double tolerance, long double slack = 0) {
  return std::abs(got - wanted) <= tolerance * std::abs(wanted) + slack;
}

// Values of one type, at an odd address.
class Buffer {
 public:
  Buffer(DType dtype, std::int64_t count) : dtype_(dtype), count_(count), bytes_(1 + count * size()) {}

  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(info(dtype_).size); }
  [[nodiscard]] ArrayView view() const { return ArrayView::flat(bytes_.data() + 1, dtype_, count_); }
  [[nodiscard]] std::uint64_t sign_bit() const { return std::uint64_t{1} << (8 * info(dtype_).size - 1); }
  // The bits of the largest finite value. The next is Inf, or NaN in a type without one.
  [[nodiscard]] std::uint64_t largest_bits() const {
    constexpr std::array<std::uint64_t, 6> kLargest{0x7fefffffffffffff, 0x7f7fffff, 0x7bff, 0x7f7f, 0x7e, 0x7b};
    return kLargest.at(static_cast<int>(dtype_));
  }
  void set_bits(std::int64_t index, std::uint64_t bits) { std::memcpy(&bytes_.at(1 + index * size()), &bits, size()); }
  bool operator==(const Buffer& other) const = default;

  // Finite values: all alike, within a few binades or from the whole range, anywhere from zero to the largest.
  void fill(std::mt19937_64& random) {
    const std::uint64_t top = largest_bits();
    const std::uint64_t spread = std::array<std::uint64_t, 4>{0, top / 400 + 9, top / 400 + 9, top}[random() % 4];
    const std::uint64_t room = top - spread;
    const std::uint64_t low = std::array<std::uint64_t, 4>{0, room, room / 2, random() % (room + 1)}[random() % 4];
    const std::uint64_t signs = random() % 4;
    for (std::int64_t i = 0; i < count_; ++i) {
      const bool negative = signs < 2 ? signs == 1 : random() % 2 == 1;
      set_bits(i, (low + random() % (spread + 1)) | (negative ? sign_bit() : 0));
    }
  }

  void poison(std::mt19937_64& random, int times) {
    for (int i = 0; i < times && count_ > 0; ++i) {
      const std::uint64_t bits = random() % 2 == 0 ? largest_bits() + 1 : sign_bit() - 1;
      set_bits(static_cast<std::int64_t>(random() % count_), bits | (random() % 2 == 0 ? sign_bit() : 0));
    }
  }

 private:
  DType dtype_;
  std::int64_t count_;
  std::vector<std::byte> bytes_;
};

// A view of part of a flat array, with its axes cut, stepped, reversed, broadcast and permuted at random.
inline ArrayView scrambled(const ArrayView& flat, std::mt19937_64& random) {
  std::vector<std::int64_t> shape(random() % 4 + 1);
  std::int64_t left = flat.count();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = axis + 1 == shape.size() ? left : std::min(left, static_cast<std::int64_t>(random() % 5 + 1));
    left /= shape[axis];
  }
  std::shuffle(shape.begin(), shape.end(), random);
  ArrayView view = ArrayView::contiguous(flat.data, flat.dtype, shape);
  for (int axis = 0; axis < view.rank; ++axis) {
    std::int64_t& length = view.shape[axis];
    std::int64_t& stride = view.strides[axis];
    switch (random() % 8) {
      case 0: length -= length / 3; break;
      case 1:
        length = (length + 1) / 2;
        stride *= 2;
        break;
      case 2:
        view.data = static_cast<const std::byte*>(view.data) + (length - 1) * stride;
        stride = -stride;
        break;
      case 3: stride = 0; break;
      default: break;
    }
    const auto other = random() % 2 == 0 ? axis : static_cast<int>(random() % (axis + 1));
    std::swap(length, view.shape[other]);
    std::swap(stride, view.strides[other]);
  }
  return view;
}

}  // namespace samples
