// Reads and changes the context that a signal handler is given, on each processor.
#pragma once

#include <ucontext.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

namespace firstfault::crash {

#if defined(__x86_64__)

inline std::uint64_t program_counter(const ucontext_t& context) { return context.uc_mcontext.gregs[REG_RIP]; }
inline std::uint64_t stack_pointer(const ucontext_t& context) { return context.uc_mcontext.gregs[REG_RSP]; }

// Returns from a call through a bad pointer, as the unwinder can start only from the caller.
inline void step_back_to_caller(ucontext_t& context) {
  greg_t* registers = context.uc_mcontext.gregs;
  registers[REG_RIP] = *reinterpret_cast<const greg_t*>(registers[REG_RSP]) - 1;
  registers[REG_RSP] += sizeof(greg_t);
}

// Restarts an interrupted system call. SA_RESTART leaves out sleeps and polls, and native code that does not expect
// EINTR would go wrong.
inline void restart_system_call(ucontext_t& context, int number) {
  greg_t* registers = context.uc_mcontext.gregs;
  if (number < 0 || registers[REG_RAX] != -EINTR) return;
  if (std::memcmp(reinterpret_cast<const void*>(registers[REG_RIP] - 2), "\x0f\x05", 2) != 0) return;
  registers[REG_RIP] -= 2;
  registers[REG_RAX] = number;
}

#elif defined(__aarch64__)

inline std::uint64_t program_counter(const ucontext_t& context) { return context.uc_mcontext.pc; }
inline std::uint64_t stack_pointer(const ucontext_t& context) { return context.uc_mcontext.sp; }
inline void step_back_to_caller(ucontext_t& context) { context.uc_mcontext.pc = context.uc_mcontext.regs[30] - 4; }
inline void restart_system_call(ucontext_t& /*context*/, int /*number*/) {}

#else

inline std::uint64_t program_counter(const ucontext_t& /*context*/) { return 0; }
inline std::uint64_t stack_pointer(const ucontext_t& /*context*/) { return 0; }
inline void step_back_to_caller(ucontext_t& /*context*/) {}
inline void restart_system_call(ucontext_t& /*context*/, int /*number*/) {}

#endif

}  // namespace firstfault::crash
