// Installs the signal handlers that fill the crash log, and passes each signal on afterwards.
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>

#include "crash/capture.h"
#include "crash/registers.h"

namespace firstfault::crash {
namespace {

constexpr std::array kSignals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
constexpr std::size_t kStackBytes = std::size_t{256} << 10U;
constexpr int kCaptureWaits = 200;

// Holds a signal's handlers that `arm` displaced: the first that it ever found, and the latest.
struct Displaced {
  struct sigaction first, latest;
  bool known = false;
};

std::array<Displaced, NSIG> displaced;
std::atomic<pid_t> crashed_process;  // a process id, so that the child of a fork starts afresh
std::atomic<pid_t> crashed_thread;
std::atomic<pid_t> chaining_thread;
std::atomic<pid_t> fatal_parent;

bool has(int flags, unsigned flag) { return (static_cast<unsigned>(flags) & flag) != 0; }

// Gives a thread a stack for signal handlers, so that a stack overflow can be captured.
class SignalStack {
 public:
  SignalStack() noexcept {
    if (stack_t old{}; sigaltstack(nullptr, &old) != 0 || !has(old.ss_flags, SS_DISABLE)) return;
    memory_ = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    const stack_t stack{memory_, 0, kStackBytes};
    if (memory_ != MAP_FAILED) sigaltstack(&stack, nullptr);
  }
  ~SignalStack() {
    // Whoever replaced it may put it back later, so then it has to stay.
    if (stack_t now{}; sigaltstack(nullptr, &now) != 0 || now.ss_sp != memory_) return;
    const stack_t none{nullptr, SS_DISABLE, 0};
    if (sigaltstack(&none, nullptr) == 0) munmap(memory_, kStackBytes);
  }
  SignalStack(const SignalStack&) = delete;
  SignalStack& operator=(const SignalStack&) = delete;

 private:
  void* memory_ = MAP_FAILED;
};

bool is_function(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void sample(Layout& crash_log, const siginfo_t& info, ucontext_t& context, bool fatal) {
  // The first signal is kept, unless the process turned out to survive it.
  const bool again = crashed_process.exchange(crash_log.pid) == crash_log.pid;
  const bool survived = again && crash_log.released != 0 && crash_log.crash.fatal == 0 && chaining_thread == 0;
  if (!again || (survived && fatal)) {
    crashed_thread = own_thread();
    crash_log.crash.fatal = fatal ? 1 : 0;
    for (int wait = 0; !capture(crash_log.crash, info, context) && wait < kCaptureWaits; ++wait) poll(nullptr, 0, 10);
    crash_log.released = 0;
  } else if (crashed_thread != own_thread()) {
    for (int wait = 0; crash_log.crash.finished == 0 && wait < kCaptureWaits; ++wait) poll(nullptr, 0, 10);
  }
  wait_for_release(crash_log);
}

void on_crash(int signal, siginfo_t* info, void* context) {
  escape_if_capturing();
  const int error = errno;
  const bool sent = info->si_code <= 0;
  // A handler that we displaced may have displaced us in its time, and so hand the signal back.
  const bool handed_back = chaining_thread == own_thread();
  const struct sigaction next = handed_back ? displaced[signal].first : displaced[signal].latest;
  if (next.sa_handler == SIG_IGN && sent) return;
  if (Layout* crash_log = own_log(); crash_log != nullptr && crash_log->pid == getpid()) {
    sample(*crash_log, *info, *static_cast<ucontext_t*>(context), !is_function(next));
  }
  if (is_function(next)) {
    if (has(next.sa_flags, SA_RESETHAND)) std::signal(signal, SIG_DFL);
    chaining_thread = own_thread();
    if (has(next.sa_flags, SA_SIGINFO)) {
      next.sa_sigaction(signal, info, context);
    } else {
      next.sa_handler(signal);
    }
    chaining_thread = 0;
  } else {
    std::signal(signal, SIG_DFL);
    raise(signal);
  }
  errno = error;
}

void on_sample(int /*signal*/, siginfo_t* info, void* raw_context) {
  const int error = errno;
  auto& context = *static_cast<ucontext_t*>(raw_context);
  // The kernel also sends this when only the thread that forked us ends.
  if (info->si_code == SI_USER && fatal_parent != 0 && getppid() != fatal_parent) raise(SIGKILL);
  if (Layout* crash_log = own_log()) {
    capture(crash_log->sample, *info, context);
    copy_if_requested(*crash_log);
  }
  if (info->si_code == SI_QUEUE) restart_system_call(context, info->si_value.sival_int);
  errno = error;
}

void install(int signal, void (*handler)(int, siginfo_t*, void*), int flags) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART | flags;
  sigaddset(&action.sa_mask, sample_signal());
  sigaction(signal, &action, nullptr);
}

}  // namespace

void ensure_signal_stack() noexcept { thread_local const SignalStack stack; }

void die_with_parent() {
  struct sigaction current{};
  if (sigaction(sample_signal(), nullptr, &current) != 0 || current.sa_sigaction != on_sample) return;
  fatal_parent = getppid();
  prctl(PR_SET_PDEATHSIG, sample_signal());
}

void arm() {
  static std::once_flag once;
  std::call_once(once, [] {
    prepare_capture();
    struct sigaction old{};
    if (sigaction(sample_signal(), nullptr, &old) == 0 && old.sa_handler == SIG_DFL) {
      install(sample_signal(), on_sample, 0);
    }
  });
  ensure_signal_stack();
  for (const int signal : kSignals) {
    struct sigaction old{};
    if (sigaction(signal, nullptr, &old) != 0 || old.sa_sigaction == on_crash) continue;
    Displaced& entry = displaced[signal];
    entry = {entry.known ? entry.first : old, old, true};
    install(signal, on_crash, SA_NODEFER);  // so that a fault while reading a damaged stack comes back to us
  }
}

}  // namespace firstfault::crash
