#include "firstfault/isa.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace firstfault {
namespace {

constexpr int kUndecided = -1;
// Not a function's static: its guard would stay locked in a child forked while another thread held it.
std::atomic<int> chosen{kUndecided};

Isa supported_named(std::string_view name) {
  std::string names;
  for (const Isa isa : supported_isas()) {
    if (name_of(isa) == name) return isa;
    names.append(names.empty() ? "" : ", ").append(name_of(isa));
  }
  throw std::invalid_argument("FIRSTFAULT_ISA must be one that this processor runs: " + names);
}

}  // namespace

std::string_view name_of(Isa isa) {
  constexpr std::array<std::string_view, 4> kNames{"portable", "avx2", "avx512", "neon"};
  return kNames.at(static_cast<std::size_t>(isa));
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::portable};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with these two has F16C, for which not every compiler has a test.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back(Isa::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::avx512);
  }
#elif defined(__aarch64__)
  isas.push_back(Isa::neon);
#endif
  return isas;
}

Isa active_isa() {
  int isa = chosen.load(std::memory_order_relaxed);
  if (isa == kUndecided) [[unlikely]] {
    const char* wanted = std::getenv("FIRSTFAULT_ISA");
    isa = static_cast<int>(wanted != nullptr && *wanted != '\0' ? supported_named(wanted) : supported_isas().back());
    chosen.store(isa, std::memory_order_relaxed);
  }
  return static_cast<Isa>(isa);
}

void force_isa(std::string_view name) {
  chosen.store(static_cast<int>(supported_named(name)), std::memory_order_relaxed);
}

}  // namespace firstfault
