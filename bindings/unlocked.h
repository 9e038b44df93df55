// Releases the GIL for work on large arrays.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <span>

#include "firstfault/array.h"

namespace firstfault::python {

// Lets other Python threads run while large arrays are read. Taking the GIL back can cost more than small ones do.
class UnlockedIfLarge {
 public:
  explicit UnlockedIfLarge(std::span<const ArrayView> arrays) {
    constexpr std::int64_t kLarge = 1U << 18U;
    std::int64_t count = 0;
    for (const ArrayView& array : arrays) count += array.count();
    if (count >= kLarge) released_.emplace();
  }

 private:
  std::optional<nanobind::gil_scoped_release> released_;
};

}  // namespace firstfault::python
