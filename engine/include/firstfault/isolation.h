// Keeps code that is run a second time from affecting the program, or anything outside it.
// System calls are answered through a seccomp listener, which needs Linux 5.9 on x86-64 or AArch64, and no privilege.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

namespace firstfault::isolation {

// For a forked child: give it its own version of each inherited descriptor, other than `keep`. A readable file is
// opened again, read-only and at the same offset. A pipe gets a copy of what is waiting in it. The rest is /dev/null.
// It does not allocate, so it works after a bare clone.
void detach_descriptors(int keep = -1) noexcept;

// For a forked child: make each writable shared mapping private.
void detach_memory();

// As fork(), for a child that has detached both, has a process group of its own, and dies with the calling thread.
pid_t fork_detached(int keep);

// For a forked child that has detached both: from now on, what this thread and its descendants write goes to copies in
// the folder `scratch`, where only they see it. Under the `writable` folders it goes through. They cannot connect
// sockets, hold file locks, or signal a process that they did not start. False if the kernel cannot do this.
bool redirect_writes(const std::string& scratch, const std::vector<std::string>& writable);

// While one lives, the process can open no file or socket, and unless it is root, start no thread or process. It is for
// a child that cannot use `redirect_writes`, because its own children will: only one of a line may.
class NothingNew {
 public:
  NothingNew();
  ~NothingNew();
  NothingNew(const NothingNew&) = delete;
  NothingNew& operator=(const NothingNew&) = delete;

 private:
  rlimit files_{}, processes_{};
};

// For a thread of the program itself: until it is released, each system call of this thread, or of one that it starts,
// fails with EPERM if the program could notice it. GPU drivers and the caches of compilers are exempt.
class WriteGuard {
 public:
  explicit WriteGuard(const std::vector<std::string>& writable);
  ~WriteGuard() { release(); }
  WriteGuard(const WriteGuard&) = delete;
  WriteGuard& operator=(const WriteGuard&) = delete;

  // False if the kernel cannot do this.
  [[nodiscard]] bool is_active() const { return active_; }
  // What the first refused call tried, such as "write to /data/log.txt". Empty if there was none.
  [[nodiscard]] std::string refused() const;
  // The guard acts only between these two, which mark the program's own code. A framework that compiles a kernel for
  // us, with none of that code on the stack, may write files and start processes. They nest.
  void enter();
  void leave();
  [[nodiscard]] int depth() const;
  // Between these two, every call goes through. They nest.
  void pause();
  void resume();
  void release();
  // Also true once it is released.
  [[nodiscard]] bool is_paused() const;

 private:
  class Rules;
  std::shared_ptr<Rules> rules_;
  bool active_;
};

}  // namespace firstfault::isolation
