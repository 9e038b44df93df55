// Finds the instructions that make NaNs, by the processor's trap for invalid operations. Each trapped instruction is
// then run as it would have been, so results do not change. Only on x86-64 Linux, and only for SSE and AVX.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace firstfault::trap {

inline constexpr std::size_t kMostSites = 256;

// Describes a place that has made a NaN from values that were not NaN.
struct Site {
  std::string_view operation;         // "divide", "sqrt", ...; empty inside the math library
  std::vector<std::uintptr_t> stack;  // innermost first, ready for `locate`
  std::uint64_t count = 0;
};

// Installs the handlers: call it once, first. A library is foreign, and is never a site, if its path holds one of these
// texts. The path of the program itself is "<program>". Returns false where there are no traps, or a debugger would
// take them.
bool prepare(std::vector<std::string> foreign);
bool is_foreign(const void* code);

// Turn the trap on and off for this thread, and the threads that it starts. Arming does nothing while SIGFPE is
// blocked. A trap costs microseconds, so after many the thread is disarmed: arm it again at each unit of work.
void arm();
void disarm();

// List the sites in the order of their first NaNs. A site keeps its number for good, also in the child of a fork.
std::size_t site_count();
Site site(std::size_t number);

// Make these sites give 1 in place of NaN in this thread, which is meanwhile never disarmed for cost.
void begin_experiment(std::span<const std::size_t> sanitized);
void end_experiment();

}  // namespace firstfault::trap
