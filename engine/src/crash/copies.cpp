#include "firstfault/copies.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "crash/layout.h"
#include "firstfault/isolation.h"

namespace firstfault::crash {
namespace {

constexpr unsigned kSecondsToSettle = 20;

pid_t bare_clone(long exit_signal) { return static_cast<pid_t>(syscall(SYS_clone, exit_signal, 0L, 0L, 0L, 0L)); }

pid_t bare_fork() {
#if defined(__GLIBC__) && (__GLIBC__ > 2 || __GLIBC_MINOR__ >= 34)
  return _Fork();  // it also corrects the thread id that glibc keeps
#else
  return bare_clone(SIGCHLD);
#endif
}

}  // namespace

pid_t copy_aside() {
  void* shared = mmap(nullptr, sizeof(pid_t), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return -1;
  volatile pid_t& result = *static_cast<pid_t*>(shared);
  result = -1;
  sigset_t all;
  sigset_t old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  // A child with no exit signal is also hidden from wait().
  const pid_t between = bare_clone(0);
  if (between == 0) {
    forget_log();
    isolation::detach_descriptors();
    const pid_t copy = bare_fork();
    if (copy != 0) {
      result = copy;
      _exit(0);
    }
    prctl(PR_SET_NAME, "firstfault");
    std::signal(SIGALRM, SIG_DFL);
    sigdelset(&all, SIGALRM);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    alarm(kSecondsToSettle);
    isolation::detach_memory();
    return 0;
  }
  if (between > 0) waitpid(between, nullptr, __WCLONE);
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
