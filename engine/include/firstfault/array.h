// A borrowed view of an array in host memory: what every part of the engine takes as input.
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

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
  double max;       // the largest finite value
  double smallest;  // the smallest positive value, subnormals included
};

const DTypeInfo& info(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
constexpr bool is_float(DType dtype) { return dtype <= DType::float8_e5m2; }

struct ArrayView {
  static constexpr int kMaxRank = 16;

  const void* data = nullptr;
  DType dtype = DType::float32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};  // in bytes; may be zero or negative

  static ArrayView contiguous(const void* data, DType dtype, std::span<const std::int64_t> shape);
  static ArrayView flat(const void* data, DType dtype, std::int64_t count);

  [[nodiscard]] std::int64_t count() const;
  // The element at a row-major position. For single look-ups: whole arrays go through `scan`.
  [[nodiscard]] double at(std::int64_t index) const;
};

}  // namespace firstfault
