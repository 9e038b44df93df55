#include "firstfault/array.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace firstfault {
namespace {

constexpr std::array<DTypeInfo, 12> kTypes{{
    {"float64", 8, std::numeric_limits<double>::max(), std::numeric_limits<double>::denorm_min()},
    {"float32", 4, std::numeric_limits<float>::max(), std::numeric_limits<float>::denorm_min()},
    {"float16", 2, 65504.0, 0x1p-24},
    {"bfloat16", 2, 0x1.fep127, 0x1p-133},
    {"float8_e4m3fn", 1, 448.0, 0x1p-9},
    {"float8_e5m2", 1, 57344.0, 0x1p-16},
    {"int64", 8, 0x1p63, 1},
    {"int32", 4, 2147483647.0, 1},
    {"int16", 2, 32767.0, 1},
    {"int8", 1, 127.0, 1},
    {"uint8", 1, 255.0, 1},
    {"bool", 1, 1.0, 1},
}};

template <class T>
T load(const std::byte* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

double decode_small_float(unsigned bits, unsigned exponent_bits, unsigned fraction_bits, bool has_infinity) {
  const unsigned top_fraction = (1U << fraction_bits) - 1;
  const unsigned top_exponent = (1U << exponent_bits) - 1;
  const unsigned fraction = bits & top_fraction;
  const unsigned exponent = (bits >> fraction_bits) & top_exponent;
  const double sign = (bits >> (exponent_bits + fraction_bits)) != 0 ? -1.0 : 1.0;
  if (exponent == top_exponent) {
    if (has_infinity && fraction == 0) return sign * std::numeric_limits<double>::infinity();
    if (has_infinity || fraction == top_fraction) return std::numeric_limits<double>::quiet_NaN();
  }
  const int shift = static_cast<int>(top_exponent / 2 + fraction_bits);
  if (exponent == 0) return sign * std::ldexp(fraction, 1 - shift);
  return sign * std::ldexp(fraction + top_fraction + 1, static_cast<int>(exponent) - shift);
}

double decode(const std::byte* address, DType dtype) {
  switch (dtype) {
    case DType::float64: return load<double>(address);
    case DType::float32: return load<float>(address);
    case DType::float16: return decode_small_float(load<std::uint16_t>(address), 5, 10, true);
    case DType::bfloat16: return decode_small_float(load<std::uint16_t>(address), 8, 7, true);
    case DType::float8_e4m3fn: return decode_small_float(load<std::uint8_t>(address), 4, 3, false);
    case DType::float8_e5m2: return decode_small_float(load<std::uint8_t>(address), 5, 2, true);
    case DType::int64: return static_cast<double>(load<std::int64_t>(address));
    case DType::int32: return load<std::int32_t>(address);
    case DType::int16: return load<std::int16_t>(address);
    case DType::int8: return load<std::int8_t>(address);
    case DType::uint8:
    case DType::boolean: return load<std::uint8_t>(address);
  }
  throw std::invalid_argument("unknown element type");
}

}  // namespace

const DTypeInfo& info(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)); }

std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

ArrayView ArrayView::contiguous(const void* data, DType dtype, std::span<const std::int64_t> shape) {
  if (shape.size() > kMaxRank) throw std::invalid_argument("an array has more than 16 dimensions");
  ArrayView view{.data = data, .dtype = dtype, .rank = static_cast<int>(shape.size())};
  auto stride = static_cast<std::int64_t>(info(dtype).size);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    view.shape[axis] = shape[axis];
    view.strides[axis] = stride;
    stride *= shape[axis];
  }
  return view;
}

ArrayView ArrayView::flat(const void* data, DType dtype, std::int64_t count) {
  return contiguous(data, dtype, {&count, 1});
}

std::int64_t ArrayView::count() const {
  std::int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) product *= shape[axis];
  return product;
}

double ArrayView::at(std::int64_t index) const {
  if (index < 0 || index >= count()) throw std::out_of_range("index outside the array");
  std::int64_t offset = 0;
  for (int axis = rank - 1; axis >= 0; --axis) {
    offset += index % shape[axis] * strides[axis];
    index /= shape[axis];
  }
  return decode(static_cast<const std::byte*>(data) + offset, dtype);
}

}  // namespace firstfault
