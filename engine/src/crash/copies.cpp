#include "firstfault/copies.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "crash/layout.h"
#include "firstfault/isolation.h"

namespace firstfault::crash {
namespace {

constexpr unsigned kSecondsToSettle = 20;
constexpr std::size_t kStackBytes = std::size_t{8} << 20U;
constexpr std::size_t kGuardBytes = std::size_t{1} << 20U;

void (*requested_work)() = nullptr;
std::atomic<pid_t> copied_process;  // a process id, so that the child of a fork is not copied

std::array<std::atomic<pid_t>, 32> hidden_children;

pid_t bare_clone(long exit_signal) { return static_cast<pid_t>(syscall(SYS_clone, exit_signal, 0L, 0L, 0L, 0L)); }

pid_t bare_fork() {
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 34)
  return _Fork();  // it also corrects the thread id that glibc keeps
#else
  return bare_clone(SIGCHLD);
#endif
}

// Returns whether an orphan would become this process's child, for which its wait() would then wait.
bool adopts_orphans() {
  int is_subreaper = 0;
  return getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper != 0);
}

// Notes a child that wait() does not see, and reaps the earlier ones that have ended.
void keep_hidden(pid_t child) {
  for (std::atomic<pid_t>& slot : hidden_children) {
    if (const pid_t earlier = slot; earlier == 0 || waitpid(earlier, nullptr, WNOHANG | __WCLONE) != 0) {
      slot = std::exchange(child, 0);
    }
  }
}

// A signal handler's stack is small, and the thread's own may have overflowed.
void call_on_new_stack([[maybe_unused]] void (*work)()) {
#if defined(__GLIBC__)
  void* stack = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ucontext_t caller{};
  ucontext_t callee{};
  if (stack == MAP_FAILED || mprotect(stack, kGuardBytes, PROT_NONE) != 0 || getcontext(&callee) != 0) return;
  callee.uc_stack = {stack, 0, kGuardBytes + kStackBytes};
  callee.uc_link = &caller;
  makecontext(&callee, work, 0);
  swapcontext(&caller, &callee);
#endif
}

void copy_and_work() {
  if (copied_process != getpid() || copy_aside() != 0) return;
  call_on_new_stack(requested_work);
  _exit(0);
}

// Notices exit() in the middle of a sample. A handler for atexit() would come too late: by then, the static objects of
// functions that were first called after it was registered are destroyed.
struct ExitWatch {
  ExitWatch() = default;
  ExitWatch(const ExitWatch&) = delete;
  ExitWatch& operator=(const ExitWatch&) = delete;
  ~ExitWatch() {
    const Layout* crash_log = own_log();
    const auto is_own = [thread = own_thread()](const Slot& slot) { return slot.thread == thread; };
    if (crash_log != nullptr && std::ranges::any_of(crash_log->slots, is_own)) copy_and_work();
  }
};

}  // namespace

void copy_on_request(void (*work)()) {
  thread_local const ExitWatch watch;
  requested_work = work;
  copied_process = getpid();
}

void copy_if_requested(Layout& crash_log) noexcept {
  if (pid_t thread = own_thread(); crash_log.thread_to_copy.compare_exchange_strong(thread, 0)) copy_and_work();
}

pid_t copy_aside(std::size_t most_bytes) {
  void* shared = mmap(nullptr, sizeof(pid_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return -1;
  volatile pid_t& result = *static_cast<pid_t*>(shared);
  result = -1;
  sigset_t all;
  sigset_t old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  // A child with no exit signal is also hidden from wait(). An orphan is not, so an adopter's copy is that child.
  const bool is_direct = adopts_orphans();
  const pid_t between = bare_clone(0);
  if (between == 0) {
    forget_log();
    isolation::detach_descriptors();
    const pid_t copy = is_direct ? 0 : bare_fork();
    if (copy != 0) {
      result = copy;
      _exit(0);
    }
    if (is_direct) result = getpid();
    prctl(PR_SET_NAME, "firstfault");
    std::signal(SIGALRM, SIG_DFL);
    sigdelset(&all, SIGALRM);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    alarm(kSecondsToSettle);
    if (!isolation::detach_memory(most_bytes)) _exit(0);
    return 0;
  }
  if (between > 0 && is_direct) {
    while (result < 0 && waitpid(between, nullptr, WNOHANG | __WCLONE) == 0) poll(nullptr, 0, 1);
    keep_hidden(between);
  } else if (between > 0) {
    waitpid(between, nullptr, __WCLONE);
  }
  pthread_sigmask(SIG_SETMASK, &old, nullptr);
  const pid_t copy = result;
  munmap(shared, sizeof(pid_t));
  return copy;
}

pid_t copy_as_child() {
  const pid_t parent = getpid();
  const pid_t child = bare_fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  setpgid(0, 0);
  forget_log();
  isolation::detach_descriptors();
  isolation::detach_memory();
  for (int signal = 1; signal < SIGRTMIN; ++signal) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  return 0;
}

}  // namespace firstfault::crash
