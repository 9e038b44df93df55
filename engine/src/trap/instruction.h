// Decodes as much of x86-64 as it takes to tell what a trapped instruction does, and to reach its result.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <optional>
#include <string_view>

namespace firstfault::trap {

// Describes an instruction that can make a NaN.
struct Arithmetic {
  std::string_view operation;
  unsigned destination = 0;  // the number of a vector register
  bool doubles = false;
};

// Decodes an instruction. Returns nothing for comparisons, conversions and the like, which trap but make no NaN.
std::optional<Arithmetic> decode(const std::uint8_t* code);

// Puts 1 in each element of the result that holds a new NaN: one with no payload.
void sanitize(const Arithmetic& instruction, ucontext_t& context);

}  // namespace firstfault::trap
