#include "sweep/worker.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <csignal>
#include <cstdio>
#include <exception>
#include <fstream>

#include "descriptor.h"

namespace firstfault::sweep {
namespace {

// In a group of its own, a worker does not hear Ctrl-C, and can be ended together with a decoder that it started.
void set_apart(pid_t supervisor) {
  const bool leads = setpgid(0, 0) == 0;
  std::signal(SIGTTOU, SIG_IGN);
#ifdef __linux__
  const int orphaned = SIGRTMAX - 5;
  std::signal(orphaned, [](int) { kill(0, SIGKILL); });
  sigset_t one;
  sigemptyset(&one);
  sigaddset(&one, orphaned);
  sigprocmask(SIG_UNBLOCK, &one, nullptr);
  prctl(PR_SET_PDEATHSIG, leads ? orphaned : SIGKILL);
  std::ofstream("/proc/self/oom_score_adj") << 1000;  // if memory runs out, the kernel is to spare the supervisor
#endif
  if (getppid() != supervisor) _exit(1);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  if (const int null = open("/dev/null", O_RDONLY); null > STDIN_FILENO) dup2(Descriptor(null).get(), STDIN_FILENO);
}

bool is_healthy(SweepTask& task, WorkerSlot& slot, std::uint64_t index) {
  std::optional<std::string> complaint;
  slot.stage.store(Stage::loading, std::memory_order_release);
  try {
    complaint = task.load(index);
  } catch (const std::exception& error) {
    complaint = error.what();
  }
  if (complaint) slot.complaint_size = complaint->copy(slot.complaint.data(), slot.complaint.size());
  slot.stage.store(complaint ? Stage::complained : Stage::between, std::memory_order_release);
  return !complaint;
}

bool are_healthy(SweepTask& task, WorkQueue& queue, WorkerSlot& slot, pid_t supervisor) {
  do {
    for (std::uint64_t position = slot.next; position < slot.end; ++position) {
      if (!is_healthy(task, slot, queue.index_at(position))) return false;
      slot.next.store(position + 1, std::memory_order_release);
    }
  } while (getppid() == supervisor && queue.claim(slot));
  return true;
}

}  // namespace

void work(SweepTask& task, WorkQueue& queue, WorkerSlot& slot, pid_t supervisor, std::uint64_t serial, bool alone) {
  // Nothing may unwind from here into the copy of the supervisor's stack.
  [&]() noexcept {
    set_apart(supervisor);
    task.start(serial);
    if (alone ? is_healthy(task, slot, queue.index_at(slot.next)) : are_healthy(task, queue, slot, supervisor)) {
      slot.stage = Stage::finished;
    }
    task.finish();
  }();
  std::fflush(nullptr);
  _exit(0);
}

std::uint64_t memory_of(pid_t pid) {
  std::uint64_t size = 0, resident = 0, mapped = 0;
  std::ifstream("/proc/" + std::to_string(pid) + "/statm") >> size >> resident >> mapped;
  return resident > mapped ? (resident - mapped) * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE)) : 0;
}

}  // namespace firstfault::sweep
