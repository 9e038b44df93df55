// Lists the instruction sets for which the array kernels are built, and chooses among them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace firstfault {

enum class Isa : std::uint8_t { portable, avx2, avx512, neon };

std::string_view name_of(Isa isa);

// Returns those that this processor can run, slowest first.
std::vector<Isa> supported_isas();

// Returns the fastest one, unless FIRSTFAULT_ISA or `force_isa` names another. Both throw std::invalid_argument for a
// name that is not among `supported_isas`.
Isa active_isa();
void force_isa(std::string_view name);

}  // namespace firstfault
