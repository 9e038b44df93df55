// A trap is taken before its instruction has any effect. The handler masks it and sets the processor to stop after
// one instruction, which runs as it always would; the handler of that stop unmasks the trap again.
#include "firstfault/trap.h"

#if defined(__x86_64__) && defined(__linux__)

#include <unwind.h>
#include <xmmintrin.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bitset>
#include <cerrno>
#include <csignal>
#include <fstream>
#include <utility>

#include "trap/instruction.h"
#include "trap/libraries.h"

namespace firstfault::trap {
namespace {

constexpr unsigned kMasked = _MM_MASK_INVALID;
constexpr std::uint64_t kSingleStep = 0x100;
constexpr greg_t kVectorFault = 19;
// What one arming may spend. A foreign kernel that meets NaNs meets thousands, and none of them is of interest.
constexpr int kBudget = 2048, kForeignCost = 128;
constexpr int kLongestMathFunction = 20'000;  // instructions
constexpr std::size_t kDepth = 12, kTellingFrames = 4;

struct Stack {
  std::array<std::uintptr_t, kDepth> frames{};
  std::size_t depth = 0;
};

struct Entry {
  std::atomic<std::uint64_t> key;  // 0 while it is free
  std::atomic<std::uint64_t> count;
  std::string_view operation;
  Stack stack;
};

struct ThreadState {
  int spent = 0;
  bool stepping = false, experimenting = false;
  std::bitset<kMostSites> sanitized;
  std::optional<Arithmetic> to_sanitize;
  // A math function may raise the exception with one NaN and return another, so it is stepped through to here.
  std::uintptr_t sanitize_on_return_to = 0;
  int steps = 0;
};

// Holds the handlers that ours replaced, oldest first. One of them may hand a signal back to us, which then tries the
// next.
struct Displaced {
  std::array<struct sigaction, 8> actions;
  std::atomic<std::size_t> count;
};

std::array<Entry, kMostSites> entries;
Displaced displaced_fault, displaced_step;
thread_local ThreadState state;
using Handler = void (*)(int, siginfo_t*, void*);

void take(int signal, Handler handler, Displaced& displaced) {
  struct sigaction action{};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_sigaction == handler) return;
  const std::size_t place = std::min(displaced.count.load(), displaced.actions.size() - 1);
  displaced.actions[place] = action;
  displaced.count = place + 1;
  action = {};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigaction(signal, &action, nullptr);
}

void pass_on(int signal, siginfo_t* info, void* context, Displaced& displaced) {
  struct sigaction next{};
  if (displaced.count > 0) next = displaced.actions[--displaced.count];
  sigaction(signal, &next, nullptr);
  if (next.sa_handler == SIG_DFL || next.sa_handler == SIG_IGN) {
    raise(signal);
  } else if ((static_cast<unsigned>(next.sa_flags) & SA_SIGINFO) != 0) {
    next.sa_sigaction(signal, info, context);
  } else {
    next.sa_handler(signal);
  }
}

Stack stack_from(std::uintptr_t instruction) {
  Stack stack{{instruction}, 0};
  _Unwind_Backtrace(
      [](_Unwind_Context* frame, void* raw) {
        Stack& into = *static_cast<Stack*>(raw);
        const std::uintptr_t address = _Unwind_GetIP(frame);
        if (into.depth > 0 && address != 0) into.frames[into.depth++] = address - 1;
        if (into.depth == 0 && address == into.frames[0]) into.depth = 1;  // the handler's own frames end here
        return into.depth < kDepth ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &stack);
  stack.depth = std::max<std::size_t>(stack.depth, 1);
  return stack;
}

// Returns whether the code is the user's. The math library counts as part of whoever called it.
bool note(std::uintptr_t address) {
  const std::optional<Arithmetic> instruction = decode(reinterpret_cast<const std::uint8_t*>(address));
  const Owner innermost = owner_of(address);
  if (innermost == Owner::foreign || !instruction) return innermost != Owner::foreign;
  const Stack stack = stack_from(address);
  std::uint64_t key = 0;
  std::uintptr_t first_own = 0;
  for (std::size_t frame = 0, told = 0; frame < stack.depth && told < kTellingFrames; ++frame) {
    const Owner owner = owner_of(stack.frames[frame]);
    if (owner == Owner::foreign) break;
    if (owner == Owner::runtime) continue;
    key = (key * 0x9E37'79B9'7F4A'7C15 + stack.frames[frame] * 2) | 1U;
    if (told++ == 0) first_own = stack.frames[frame];
  }
  for (std::size_t number = 0; key != 0 && number < kMostSites; ++number) {
    Entry& entry = entries[number];
    if (std::uint64_t held = 0; entry.key.compare_exchange_strong(held, key)) {
      entry.operation = innermost == Owner::user ? instruction->operation : "";
      entry.stack = stack;
    } else if (held != key) {
      continue;
    }
    ++entry.count;
    if (state.sanitized[number]) {
      state.to_sanitize = instruction;
      state.sanitize_on_return_to = innermost == Owner::runtime ? first_own + 1 : 0;
      state.steps = 0;
    }
    break;
  }
  return key != 0;
}

void set_single_step(mcontext_t& machine, bool on) {
  const auto flags = static_cast<std::uint64_t>(machine.gregs[REG_EFL]);
  machine.gregs[REG_EFL] = static_cast<greg_t>(on ? flags | kSingleStep : flags & ~kSingleStep);
}

void on_step(int signal, siginfo_t* info, void* raw) {
  if (!state.stepping) return pass_on(signal, info, raw, displaced_step);
  auto& context = *static_cast<ucontext_t*>(raw);
  if (state.to_sanitize && state.sanitize_on_return_to == 0) {
    sanitize(*state.to_sanitize, context);
  } else if (state.to_sanitize) {
    if (static_cast<std::uintptr_t>(context.uc_mcontext.gregs[REG_RIP]) == state.sanitize_on_return_to) {
      for (const bool doubles : {true, false}) sanitize({"", 0, doubles}, context);
    } else if (++state.steps < kLongestMathFunction) {
      return;
    }
  }
  state.stepping = false;
  set_single_step(context.uc_mcontext, false);
  context.uc_mcontext.fpregs->mxcsr &= ~kMasked;
}

void on_fault(int signal, siginfo_t* info, void* raw) {
  auto& context = *static_cast<ucontext_t*>(raw);
  mcontext_t& machine = context.uc_mcontext;
  const bool invalid = info->si_code == FPE_FLTINV || (info->si_code > 0 && machine.gregs[REG_TRAPNO] == kVectorFault);
  if (!invalid || (machine.fpregs->mxcsr & kMasked) != 0) return pass_on(signal, info, raw, displaced_fault);
  const int error = errno;
  machine.fpregs->mxcsr |= kMasked;
  state.to_sanitize.reset();
  const bool users = note(static_cast<std::uintptr_t>(machine.gregs[REG_RIP]));
  state.spent += !users ? kForeignCost : state.experimenting ? 0 : 1;
  if ((state.spent < kBudget || state.to_sanitize) && sigismember(&context.uc_sigmask, SIGTRAP) == 0) {
    take(SIGTRAP, on_step, displaced_step);
    state.stepping = true;
    set_single_step(machine, true);
  }
  errno = error;
}

bool is_debugged() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "TracerPid:") return status >> word && word != "0";
  }
  return false;
}

}  // namespace

bool prepare(std::vector<std::string> foreign) {
  set_foreign(std::move(foreign));
  stack_from(0);  // the unwinder sets itself up on first use
  return !is_debugged();
}

bool is_foreign(const void* code) { return owner_of(reinterpret_cast<std::uintptr_t>(code)) != Owner::user; }

void arm() {
  if ((_mm_getcsr() & kMasked) == 0) return;
  sigset_t blocked;
  if (pthread_sigmask(SIG_BLOCK, nullptr, &blocked) != 0 || sigismember(&blocked, SIGFPE) != 0) return;
  guard_libraries();
  take(SIGFPE, on_fault, displaced_fault);
  state.spent = 0;
  _mm_setcsr(_mm_getcsr() & ~kMasked);
}

void disarm() {
  if (const unsigned control = _mm_getcsr(); (control & kMasked) == 0) _mm_setcsr(control | kMasked);
}

std::size_t site_count() {
  std::size_t count = 0;
  while (count < kMostSites && entries[count].count != 0) ++count;
  return count;
}

Site site(std::size_t number) {
  const Entry& entry = entries.at(number);
  return {entry.operation, {entry.stack.frames.begin(), entry.stack.frames.begin() + entry.stack.depth}, entry.count};
}

void begin_experiment(std::span<const std::size_t> sanitized) {
  state.experimenting = true;
  state.sanitized.reset();
  for (const std::size_t number : sanitized) state.sanitized.set(number);
}

void end_experiment() { state = {}; }

}  // namespace firstfault::trap

#else

namespace firstfault::trap {

bool prepare(std::vector<std::string> /*foreign*/) { return false; }
bool is_foreign(const void* /*code*/) { return true; }
void arm() {}
void disarm() {}
std::size_t site_count() { return 0; }
Site site(std::size_t /*number*/) { return {}; }
void begin_experiment(std::span<const std::size_t> /*sanitized*/) {}
void end_experiment() {}

}  // namespace firstfault::trap

#endif
