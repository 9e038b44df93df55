// Keeps code that is run a second time from affecting the program, or anything outside it.
// System calls are answered through a seccomp listener, which needs Linux 5.9 on x86-64 or AArch64, and no privilege.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace firstfault::isolation {

// Gives a forked child its own version of each inherited descriptor, other than `keep`. A readable file is opened
// again, read-only and at the same offset. A pipe gets a copy of what is waiting in it. The rest is /dev/null. It does
// not allocate, so it works after a bare clone.
void detach_descriptors(int keep = -1) noexcept;

// Makes each writable shared mapping of a forked child private. Returns false, and stops half way, if that would copy
// more than `most_bytes`.
bool detach_memory(std::size_t most_bytes = SIZE_MAX);

// Forks a child that has detached both, has a process group of its own, and dies with the calling thread.
pid_t fork_detached(int keep);

// Sends what this thread and its descendants write to copies in the folder `scratch`, where only they see it. It is for
// a forked child that has detached both. Writes under the `writable` folders go through. They cannot connect sockets,
// hold file locks, or signal a process that they did not start. With `is_program`, for a whole program that is about to
// start, sockets and signals are left alone. Returns false if the kernel cannot do this.
bool redirect_writes(const std::string& scratch, const std::vector<std::string>& writable, bool is_program = false);

// Keeps the process from opening a file or socket and, unless it is root, from starting a thread or process. It is for
// a child that cannot use `redirect_writes` because its own children will: that cannot be nested.
class NothingNew {
 public:
  NothingNew();
  ~NothingNew();
  NothingNew(const NothingNew&) = delete;
  NothingNew& operator=(const NothingNew&) = delete;

 private:
  rlimit files_{}, processes_{};
};

// Makes each system call of this thread, or of one that it starts, fail with EPERM if the program could notice it. It
// is for a thread of the program itself, and lasts until it is released. GPU drivers and compilers' caches are exempt.
class WriteGuard {
 public:
  explicit WriteGuard(const std::vector<std::string>& writable);
  ~WriteGuard() { release(); }
  WriteGuard(const WriteGuard&) = delete;
  WriteGuard& operator=(const WriteGuard&) = delete;

  // Returns false if the kernel cannot do this.
  [[nodiscard]] bool is_active() const { return active_; }
  // Returns what the first refused call tried, such as "write to /data/log.txt". Empty if there was none.
  [[nodiscard]] std::string refused() const;
  // Mark the program's own code, in which alone the guard acts. They nest. A framework that compiles a kernel for us,
  // with none of that code on the stack, may write files and start processes.
  void enter();
  void leave();
  [[nodiscard]] int depth() const;
  // Let every call go through between them. They nest.
  void pause();
  void resume();
  void release();
  // Returns whether it is paused or released.
  [[nodiscard]] bool is_paused() const;

 private:
  class Rules;
  std::shared_ptr<Rules> rules_;
  bool active_;
};

}  // namespace firstfault::isolation
