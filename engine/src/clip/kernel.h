// Declares the loops of a clip, over values of one type that lie side by side.
#pragma once

#include <cstddef>

#include "firstfault/isa.h"

namespace firstfault {

// Holds the least and greatest absolute value. `greatest` is NaN if any value is.
struct Sizes {
  double least, greatest;
};

// Holds a factor in parts that are each a normal number of the type in which values are multiplied.
struct SplitFactor {
  double parts[3];
};

// Holds the loops for one element type.
struct ClipKernel {
  // Sums in double precision. Only float64 values can overflow or underflow them.
  double (*sum_sizes)(const std::byte* data, std::size_t count);
  double (*sum_squares)(const std::byte* data, std::size_t count);
  Sizes (*sizes)(const std::byte* data, std::size_t count);
  // `sizes` has room for `count` rounded up to a multiple of 16.
  void (*copy_sizes)(const std::byte* data, std::size_t count, double* sizes);
  void (*scale)(std::byte* data, std::size_t count, const SplitFactor& factor);
};

// Indexed by `DType`, for the float types.
template <Isa isa>
const ClipKernel* clip_kernels();

}  // namespace firstfault
