#include "crash/capture.h"

#include <cxxabi.h>
#include <dlfcn.h>
#include <unwind.h>

#include <csetjmp>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <string>

#include "crash/maps.h"
#include "crash/registers.h"

namespace firstfault::crash {
namespace {

// Shows where glibc keeps the text of a failed assertion or heap check.
struct AbortMessage {
  unsigned size;
  char text;
};

AbortMessage* const* abort_message = nullptr;
std::terminate_handler next_terminate = nullptr;
std::array<char, sizeof(Capture::message)> exception_text;
std::atomic<StackWriter> script_writer;
std::atomic<pid_t> capturing_thread;
sigjmp_buf escape;

template <std::size_t kSize>
void copy_text(const char* text, std::array<char, kSize>& into) {
  std::size_t length = 0;
  for (; length + 1 < kSize && text[length] != '\0'; ++length) into[length] = text[length];
  into[length] = '\0';
}

// Cold, so that the compiler keeps it in one piece, which the walk can recognise and leave out.
[[noreturn, gnu::cold]] void note_exception() {
  if (const std::type_info* type = abi::__cxa_current_exception_type()) {
    char* name = abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr);
    std::string text = std::string("nothing caught the C++ exception ") + (name != nullptr ? name : type->name());
    std::free(name);
    try {
      throw;
    } catch (const std::exception& error) {
      text += std::string(": ") + error.what();
    } catch (...) {  // NOLINT(bugprone-empty-catch): its type is all that can be said
    }
    copy_text(text.c_str(), exception_text);
  }
  if (next_terminate != nullptr) next_terminate();
  std::abort();
}

struct Walk {
  Capture& into;
  bool past_handler = false;
};

_Unwind_Reason_Code add_frame(_Unwind_Context* frame, void* argument) {
  auto& [into, past_handler] = *static_cast<Walk*>(argument);
  int interrupted = 0;
  const std::uintptr_t address = _Unwind_GetIPInfo(frame, &interrupted);
  if (interrupted != 0) {
    // A second such frame means that another handler ran first and raised the signal again.
    if (!past_handler || into.code == SI_TKILL) into.depth = 0;
    past_handler = true;
  }
  if (!past_handler || address == 0) return _URC_NO_REASON;
  if (_Unwind_GetRegionStart(frame) == reinterpret_cast<std::uintptr_t>(&note_exception)) return _URC_NO_REASON;
  into.stack[into.depth++] = {interrupted != 0 ? address : address - 1, 0};
  return into.depth < kDeepest ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void name_files(Capture& into) {
  std::size_t used = 1;
  into.paths[0] = '\0';
  for_each_mapping([&](const Mapping& mapping) {
    std::uint32_t path = 0;
    const auto name = [&](Place& place) {
      if (place.path != 0 || !mapping.holds(place.offset) || mapping.path.empty()) return;
      if (path == 0) {
        if (used + mapping.path.size() >= into.paths.size()) return;
        path = static_cast<std::uint32_t>(used);
        used += mapping.path.copy(&into.paths[used], mapping.path.size());
        into.paths[used++] = '\0';
      }
      place = {mapping.offset_of(place.offset), path};
    };
    name(into.target);
    std::for_each_n(into.stack.begin(), into.depth, name);
  });
}

template <class Part>
void guarded(Part part) {
  if (sigsetjmp(escape, 1) == 0) part();
}

}  // namespace

void set_script_stack_writer(StackWriter writer) { script_writer = writer; }

void prepare_capture() {
  abort_message = static_cast<AbortMessage* const*>(dlsym(RTLD_DEFAULT, "__abort_msg"));
  next_terminate = std::set_terminate(note_exception);
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_END_OF_STACK; }, nullptr);
}

void escape_if_capturing() noexcept {
  if (capturing_thread == own_thread()) siglongjmp(escape, 1);
}

bool capture(Capture& into, const siginfo_t& info, ucontext_t& context) noexcept {
  const pid_t thread = own_thread();
  if (pid_t nobody = 0; !capturing_thread.compare_exchange_strong(nobody, thread)) return false;
  const bool sent = info.si_code <= 0;
  timespec now{};
  clock_gettime(CLOCK_REALTIME, &now);
  into.time_ns = static_cast<std::uint64_t>(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
  into.signal = info.si_signo;
  into.code = info.si_code;
  into.thread = thread;
  into.sender = sent ? info.si_pid : 0;
  into.address = sent ? 0 : reinterpret_cast<std::uintptr_t>(info.si_addr);
  into.target = {into.address, 0};
  into.stack_pointer = stack_pointer(context);
  into.program_counter = program_counter(context);
  into.stack[0] = {into.program_counter, 0};
  into.depth = 1;
  into.script_bytes = 0;
  into.message[0] = '\0';

  const mcontext_t registers = context.uc_mcontext;
  guarded([&] {
    if (!sent && into.signal == SIGSEGV && into.address == into.program_counter) step_back_to_caller(context);
    Walk walk{into};
    _Unwind_Backtrace(add_frame, &walk);
  });
  context.uc_mcontext = registers;
  guarded([&] { name_files(into); });
  guarded([&] {
    if (into.signal != SIGABRT) return;
    const bool from_libc = abort_message != nullptr && *abort_message != nullptr;
    copy_text(from_libc ? &(*abort_message)->text : exception_text.data(), into.message);
  });
  guarded([&] {
    if (const StackWriter write = script_writer) into.script_bytes = static_cast<std::uint32_t>(write(into.script));
  });
  capturing_thread = 0;
  into.finished.fetch_add(1, std::memory_order_release);
  return true;
}

}  // namespace firstfault::crash
