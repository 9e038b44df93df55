// Declares the loops of a scan, over values of one type that lie side by side.
#pragma once

#include <cstddef>
#include <cstdint>

#include "firstfault/array.h"
#include "firstfault/isa.h"

namespace firstfault {

// Holds the statistics of one run. It has no default values, as a constructor would be compiled into every build of the
// kernel (see simd/vector.h).
struct RunStats {
  std::int64_t nan, inf, negative_inf;
  double min, max;  // +inf and -inf with no finite value
  double squares;   // the sum of the finite values' squares, over 2^exponent
  int exponent;
};

// Holds the loops for one element type.
struct ScanKernel {
  RunStats (*measure)(const std::byte* data, std::size_t count);
  // Returns the sum of squares with no care taken: it may overflow or underflow, and is not finite if any value is not.
  double (*rough_squares)(const std::byte* data, std::size_t count);
  // Returns the position of the first NaN or Inf, or `count`.
  std::size_t (*find_bad)(const std::byte* data, std::size_t count);
};

// Indexed by `DType`, for the float types.
template <Isa isa>
const ScanKernel* scan_kernels();

const ScanKernel& integer_scan_kernel(DType dtype);

}  // namespace firstfault
