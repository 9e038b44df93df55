#include "firstfault/sweep.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <system_error>

#include "descriptor.h"
#include "sweep/work_queue.h"
#include "sweep/worker.h"

namespace firstfault {
namespace {

using namespace std::chrono_literals;
using sweep::Stage;
using sweep::WorkerSlot;
using Clock = std::chrono::steady_clock;
using Ending = FailedTry::Ending;

constexpr int kTickMs = 50;
constexpr auto kLongestTick = 250ms;  // a longer gap is time for which the machine, or this job, was suspended
constexpr auto kLongestStart = 60s;
constexpr unsigned kMostFalseStarts = 5;

struct Worker {
  pid_t pid = 0;
  Descriptor lifeline;  // reads as closed once the worker is on its way out
  std::uint64_t position = 0;
  Stage stage = Stage::starting;
  Clock::duration still{};  // for how long those two have not changed
  std::optional<Ending> killed_for;
  std::optional<FailedSample> suspect;
  unsigned false_starts = 0;
};

void kill_group(pid_t leader) {
  kill(-leader, SIGKILL);
  kill(leader, SIGKILL);
}

// The group is ended before its leader is reaped, while the id can belong to nothing else.
std::optional<FailedTry> reap(pid_t pid) {
  siginfo_t info{};
  if (waitid(P_PID, static_cast<id_t>(pid), &info, WEXITED | WNOHANG | WNOWAIT) != 0) {
    return errno == ECHILD ? std::optional(FailedTry{Ending::exited, -1, {}}) : std::nullopt;  // SIGCHLD is ignored
  }
  if (info.si_pid == 0) return std::nullopt;
  kill_group(pid);
  waitpid(pid, nullptr, 0);
  return FailedTry{info.si_code == CLD_EXITED ? Ending::exited : Ending::signalled, info.si_status, {}};
}

}  // namespace

struct Sweep::State {
  SweepTask& task;
  SweepOptions options;
  sweep::WorkQueue queue;
  std::vector<Worker> workers;
  pid_t supervisor = getpid();
  std::uint64_t serial = 0;
  Clock::time_point ticked = Clock::now();

  State(SweepTask& given, std::vector<IndexRange> samples, const SweepOptions& chosen)
      : task(given), options(chosen), queue(std::move(samples), chosen.workers), workers(chosen.workers) {}

  void start(Worker& worker, WorkerSlot& slot) {
    std::array<int, 2> ends{};
    if (pipe(ends.data()) != 0) throw std::system_error(errno, std::generic_category(), "cannot start a worker");
    Descriptor reader(ends[0]);
    const Descriptor writer(ends[1]);
    for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
    slot.stage = worker.stage = Stage::starting;
    std::fflush(nullptr);
    const pid_t pid = task.fork();
    if (pid < 0) throw std::system_error(errno, std::generic_category(), "cannot start a worker");
    if (pid == 0) sweep::work(task, queue, slot, supervisor, serial, worker.suspect.has_value());
    ++serial;
    worker.pid = pid;
    worker.lifeline = std::move(reader);
    worker.still = {};
    worker.killed_for.reset();
  }

  void watch(Worker& worker, const WorkerSlot& slot, Clock::duration elapsed) {
    const auto now = std::pair(slot.next.load(), slot.stage.load());
    worker.still = now == std::pair(worker.position, worker.stage) ? worker.still + elapsed : Clock::duration{};
    std::tie(worker.position, worker.stage) = now;
    if (worker.killed_for) return;
    if (worker.still > (worker.stage == Stage::loading ? options.timeout : kLongestStart)) {
      worker.killed_for = Ending::timed_out;
    } else if (options.memory_limit != 0 && worker.stage == Stage::loading &&
               sweep::memory_of(worker.pid) > sweep::memory_of(supervisor) + options.memory_limit) {
      worker.killed_for = Ending::out_of_memory;
    } else {
      return;
    }
    task.interrupt(worker.pid);
    kill_group(worker.pid);
  }

  std::optional<FailedSample> settle(Worker& worker, WorkerSlot& slot, FailedTry failure) {
    const Stage stage = slot.stage;
    // One that got on to another sample just as it was killed did not die of that sample.
    const bool died = stage == Stage::loading && (!worker.killed_for || worker.position == slot.next);
    worker.lifeline.reset();
    failure.text = task.examine(std::exchange(worker.pid, 0), died);
    failure.ending = worker.killed_for.value_or(failure.ending);
    if (stage == Stage::complained) {
      failure = {Ending::complained, 0, {slot.complaint.data(), std::min(slot.complaint_size, slot.complaint.size())}};
    }
    worker.false_starts = stage == Stage::starting ? worker.false_starts + 1 : 0;
    if (worker.false_starts == kMostFalseStarts) throw std::runtime_error("the workers die before they load a record");

    const bool failed = died || stage == Stage::complained;
    if (failed && !worker.suspect) worker.suspect = FailedSample{queue.index_at(slot.next), 0, {}};
    if (!worker.suspect || (!failed && stage != Stage::finished)) return std::nullopt;
    if (failed) worker.suspect->failures.push_back(std::move(failure));
    if (++worker.suspect->tries <= options.retries) return std::nullopt;
    ++slot.next;
    return std::exchange(worker.suspect, std::nullopt);
  }
};

pid_t SweepTask::fork() { return ::fork(); }

Sweep::Sweep(SweepTask& task, std::vector<IndexRange> samples, const SweepOptions& options) {
  if (options.workers == 0) throw std::invalid_argument("a sweep needs a worker");
  state_ = std::make_unique<State>(task, std::move(samples), options);
}

Sweep::~Sweep() {
  if (getpid() != state_->supervisor) return;
  std::erase_if(state_->workers, [](const Worker& worker) { return worker.pid == 0; });
  for (const Worker& worker : state_->workers) kill_group(worker.pid);
  for (const Worker& worker : state_->workers) {
    while (waitpid(worker.pid, nullptr, 0) < 0 && errno == EINTR) continue;
  }
}

std::vector<FailedSample> Sweep::advance() {
  State& state = *state_;
  const auto now = Clock::now();
  const auto elapsed = std::min<Clock::duration>(now - std::exchange(state.ticked, now), kLongestTick);
  std::vector<FailedSample> failed;
  for (std::size_t place = 0; place < state.workers.size(); ++place) {
    Worker& worker = state.workers[place];
    WorkerSlot& slot = state.queue.slots()[place];
    if (worker.pid != 0) {
      if (auto failure = reap(worker.pid); !failure) {
        state.watch(worker, slot, elapsed);
      } else if (auto sample = state.settle(worker, slot, std::move(*failure))) {
        failed.push_back(std::move(*sample));
      }
    }
    if (worker.pid == 0 && state.queue.has_work(slot)) state.start(worker, slot);
  }
  return failed;
}

void Sweep::wait() const {
  std::vector<pollfd> lifelines;
  for (const Worker& worker : state_->workers) {
    if (worker.pid != 0) lifelines.push_back({worker.lifeline.get(), POLLIN, 0});
  }
  if (lifelines.empty()) return;
  // A process closes its descriptors a moment before it can be reaped.
  if (poll(lifelines.data(), lifelines.size(), kTickMs) > 0) poll(nullptr, 0, 1);
}

bool Sweep::finished() const {
  return std::ranges::all_of(state_->workers, [](const Worker& worker) { return worker.pid == 0; }) &&
         std::ranges::none_of(state_->queue.slots(),
                              [&](const WorkerSlot& slot) { return state_->queue.has_work(slot); });
}

std::vector<IndexRange> Sweep::settled() const { return state_->queue.settled(); }

}  // namespace firstfault
