// Implements the scan of integers and booleans.
#include <algorithm>
#include <cstring>
#include <limits>

#include "scan/kernel.h"

namespace firstfault {
namespace {

template <class T>
RunStats measure(const std::byte* data, std::size_t count) {
  // Squares of up to 16 bits add up exactly as integers, and in any order, so the compiler can vectorise them.
  using Square = std::conditional_t<sizeof(T) <= 2, std::int64_t, double>;
  T low = std::numeric_limits<T>::max();
  T high = std::numeric_limits<T>::min();
  Square squares = 0;
  for (std::size_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, data + i * sizeof value, sizeof value);
    low = std::min(low, value);
    high = std::max(high, value);
    squares += static_cast<Square>(value) * static_cast<Square>(value);
  }
  return {0, 0, 0, static_cast<double>(low), static_cast<double>(high), static_cast<double>(squares), 0};
}

template <class T>
constexpr ScanKernel kKernel{
    measure<T>,
    [](const std::byte* data, std::size_t count) { return measure<T>(data, count).squares; },
    [](const std::byte* /*data*/, std::size_t count) { return count; },
};

}  // namespace

const ScanKernel& integer_scan_kernel(DType dtype) {
  switch (dtype) {
    case DType::int64: return kKernel<std::int64_t>;
    case DType::int32: return kKernel<std::int32_t>;
    case DType::int16: return kKernel<std::int16_t>;
    case DType::int8: return kKernel<std::int8_t>;
    default: return kKernel<std::uint8_t>;
  }
}

}  // namespace firstfault
