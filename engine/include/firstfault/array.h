// Defines the borrowed view of a host array that every part of the engine takes as input.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace firstfault {

enum class DType : std::uint8_t {
  float64,
  float32,
  float16,
  bfloat16,
  float8_e4m3fn,
  float8_e5m2,
  int64,
  int32,
  int16,
  int8,
  uint8,
  boolean,
};

// Holds the name, the size and the range of an element type.
struct DTypeInfo {
  std::string_view name;
  std::size_t size;
  double max;       // the largest finite value
  double smallest;  // the smallest positive value, subnormals included
};

// Look up an element type, by value or by a name such as "bfloat16".
const DTypeInfo& info(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
constexpr bool is_float(DType dtype) { return dtype <= DType::float8_e5m2; }

// Points to a strided array that it does not own.
struct ArrayView {
  static constexpr int kMaxRank = 16;

  const void* data = nullptr;
  DType dtype = DType::float32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  // in bytes; may be zero or negative

  // Make a view of row-major values, with a shape or in one dimension.
  static ArrayView contiguous(const void* data, DType dtype, std::span<const std::int64_t> shape);
  static ArrayView flat(const void* data, DType dtype, std::int64_t count);

  [[nodiscard]] std::int64_t count() const;
  // Returns the element at a row-major position. For single look-ups: whole arrays go through `scan`.
  [[nodiscard]] double at(std::int64_t index) const;
};

}  // namespace firstfault
