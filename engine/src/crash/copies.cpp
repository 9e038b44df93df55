#include "firstfault/copies.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstring>

#include "crash/layout.h"
#include "descriptor.h"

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

// Files that can be read are opened anew, for reading only. All else becomes /dev/null.
void detach(int listing, const char* name, int fd, int null) {
  struct stat status{};
  const bool is_file = fstat(fd, &status) == 0 && (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode));
  const bool keep =
      fd > STDERR_FILENO && is_file && (static_cast<unsigned>(fcntl(fd, F_GETFL)) & unsigned{O_ACCMODE}) != O_WRONLY;
  const Descriptor own(keep ? openat(listing, name, O_RDONLY | O_NONBLOCK) : -1);
  if (own.get() >= 0) lseek(own.get(), lseek(fd, 0, SEEK_CUR), SEEK_SET);
  dup2(own.get() >= 0 ? own.get() : null, fd);
}

// It must not allocate: another thread may have been inside malloc.
void detach_descriptors() {
  const Descriptor null(open("/dev/null", O_RDWR));
  const Descriptor listing(open("/proc/self/fd", O_RDONLY | O_DIRECTORY));
  alignas(dirent64) std::array<char, 4096> entries{};
  for (long got = 0; (got = syscall(SYS_getdents64, listing.get(), entries.data(), entries.size())) > 0;) {
    for (long at = 0; at < got;) {
      const auto* entry = reinterpret_cast<const dirent64*>(&entries[at]);
      at += entry->d_reclen;
      int fd = -1;
      std::from_chars(entry->d_name, entry->d_name + std::strlen(entry->d_name), fd);
      if (fd >= 0 && fd != null.get() && fd != listing.get()) detach(listing.get(), entry->d_name, fd, null.get());
    }
  }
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
    forget_box();
    detach_descriptors();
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
  forget_box();
  detach_descriptors();
  for (int signal = 1; signal < SIGRTMIN; ++signal) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
  return 0;
}

}  // namespace firstfault::crash
