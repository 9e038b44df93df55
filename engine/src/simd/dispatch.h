// Picks the build of a kernel for the instruction set that was chosen at run time.
#pragma once

#include <type_traits>

#include "firstfault/isa.h"

namespace firstfault {

// Calls `body` with the active instruction set as a compile-time constant.
template <class Body>
auto with_isa(Body body) {
  switch (active_isa()) {
#if defined(__x86_64__)
    case Isa::avx512: return body(std::integral_constant<Isa, Isa::avx512>{});
    case Isa::avx2: return body(std::integral_constant<Isa, Isa::avx2>{});
#elif defined(__aarch64__)
    case Isa::neon: return body(std::integral_constant<Isa, Isa::neon>{});
#endif
    default: return body(std::integral_constant<Isa, Isa::portable>{});
  }
}

}  // namespace firstfault
