// Reads, writes and rounds integers and booleans, which are combined exactly and rounded once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "firstfault/array.h"

namespace firstfault::aggregation {

inline std::int64_t read_integer(DType dtype, const std::byte* row, std::size_t index) {
  const auto read = [&](auto value) -> std::int64_t {
    std::memcpy(&value, row + index * sizeof value, sizeof value);
    return value;
  };
  switch (dtype) {
    case DType::int64: return read(std::int64_t{});
    case DType::int32: return read(std::int32_t{});
    case DType::int16: return read(std::int16_t{});
    case DType::int8: return read(std::int8_t{});
    case DType::boolean: return read(std::uint8_t{}) != 0 ? 1 : 0;
    default: return read(std::uint8_t{});
  }
}

inline void write_integer(DType dtype, std::byte* row, std::size_t index, std::int64_t value) {
  const auto write = [&](auto narrow) { std::memcpy(row + index * sizeof narrow, &narrow, sizeof narrow); };
  switch (dtype) {
    case DType::int64: return write(value);
    case DType::int32: return write(static_cast<std::int32_t>(value));
    case DType::int16: return write(static_cast<std::int16_t>(value));
    default: return write(static_cast<std::uint8_t>(value));
  }
}

// Rounds base + offset / total, to the nearest and to even.
inline __int128_t rounded(std::int64_t base, __int128_t offset, std::int64_t total) {
  if (offset == 0) return base;
  __int128_t whole = offset / total;
  __int128_t rest = offset - whole * total;
  if (rest < 0) {
    --whole;
    rest += total;
  }
  whole += base;
  return whole + (2 * rest > total || (2 * rest == total && whole % 2 != 0) ? 1 : 0);
}

}  // namespace firstfault::aggregation
