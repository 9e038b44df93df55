// Shields the kernels from the program's floating-point settings.
#pragma once

#include <cfenv>
#include <cstdint>

namespace firstfault {

// Restores IEEE arithmetic for one scope, whatever the program has set: kernels need subnormals, and overflow on
// purpose, which must not trap. The thread's state is as it was afterwards, and is not written at all in the usual
// case.
class DefaultFloatMode {
 public:
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

#if defined(__x86_64__) || defined(__aarch64__)
  DefaultFloatMode() : saved_(read()) {
    if (changed()) write(kDefault);
  }
  ~DefaultFloatMode() {
    if (changed()) write(saved_);
  }

 private:
#if defined(__x86_64__)
  using State = std::uint32_t;
  static constexpr State kDefault = 0x1f80;
  static constexpr State kFlags = 0x3f;
  static State read() { return __builtin_ia32_stmxcsr(); }
  static void write(State state) { asm volatile("ldmxcsr %0" : : "m"(state) : "memory"); }
#else
  using State = std::uint64_t;
  static constexpr State kDefault = 0;
  static constexpr State kFlags = 0;
  static State read() {
    State state = 0;
    asm volatile("mrs %0, fpcr" : "=r"(state));
    return state;
  }
  static void write(State state) { asm volatile("msr fpcr, %0" : : "r"(state) : "memory"); }
#endif
  [[nodiscard]] bool changed() const { return (saved_ & ~kFlags) != kDefault; }
  State saved_;
#else
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
#endif
};

}  // namespace firstfault
