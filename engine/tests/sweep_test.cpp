#include "firstfault/sweep.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <functional>
#include <map>
#include <stdexcept>

#include "check.h"

using namespace firstfault;
using namespace std::chrono_literals;
using Ending = FailedTry::Ending;

namespace {

constexpr std::uint64_t kMost = 20'000;

// Counts the loads of each sample, in memory that the workers share.
struct Counting : SweepTask {
  using Counts = std::array<std::atomic<int>, kMost>;
  Counts& loads =
      *static_cast<Counts*>(mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::function<std::optional<std::string>(std::uint64_t, int)> body;
  std::vector<pid_t> forked;

  std::optional<std::string> load(std::uint64_t index) override {
    const int earlier = loads.at(index)++;
    return body ? body(index, earlier) : std::nullopt;
  }
  pid_t fork() override { return forked.emplace_back(SweepTask::fork()); }
};

std::map<std::uint64_t, FailedSample> run(Sweep& sweep, const std::function<void()>& between = [] {}) {
  std::map<std::uint64_t, FailedSample> failed;
  while (!sweep.finished()) {
    for (FailedSample& sample : sweep.advance()) failed[sample.index] = std::move(sample);
    between();
    sweep.wait();
  }
  return failed;
}

}  // namespace

TEST(every_sample_asked_for_is_loaded_once) {
  Counting task;
  const std::vector<IndexRange> wanted{{3, 4}, {10, 5000}, {7000, kMost}};
  Sweep sweep(task, wanted, {.workers = 3});
  CHECK(run(sweep).empty());
  CHECK(sweep.settled() == wanted);
  int wrong = 0;
  for (std::uint64_t index = 0; index < kMost; ++index) {
    wrong += task.loads[index] != (index == 3 || (index >= 10 && index < 5000) || index >= 7000);
  }
  CHECK_EQ(wrong, 0);
}

TEST(each_way_of_failing_is_told_apart_and_retried) {
  Counting task;
  task.body = [](std::uint64_t index, int earlier) -> std::optional<std::string> {
    if (index == 0 || (index == 5 && earlier == 0) || (index == 6 && earlier % 2 == 0)) raise(SIGSEGV);
    if (index == 1) _exit(0);
    if (index == 2) pause();
    if (index == 3) throw std::runtime_error("thrown");
    return index == 99 ? std::optional("bad") : std::nullopt;
  };
  Sweep sweep(task, {{0, 100}}, {.workers = 2, .retries = 2, .timeout = 400ms});
  auto failed = run(sweep);
  CHECK_EQ(failed.size(), 7U);
  const auto is = [&](std::uint64_t index, std::size_t failures, Ending ending, int code, const std::string& text) {
    const FailedSample& sample = failed[index];
    if (sample.tries != 3 || sample.failures.size() != failures) return false;
    const FailedTry& last = sample.failures.back();
    return last.ending == ending && last.code == code && last.text == text;
  };
  CHECK(is(0, 3, Ending::signalled, SIGSEGV, ""));
  CHECK(is(1, 3, Ending::exited, 0, ""));
  CHECK(is(2, 3, Ending::timed_out, SIGKILL, ""));
  CHECK(is(3, 3, Ending::complained, 0, "thrown"));
  CHECK(is(5, 1, Ending::signalled, SIGSEGV, ""));
  CHECK(is(6, 2, Ending::signalled, SIGSEGV, ""));
  CHECK(is(99, 3, Ending::complained, 0, "bad"));
  CHECK(sweep.settled() == std::vector<IndexRange>({{0, 100}}));
}

TEST(killing_workers_at_any_moment_loses_no_sample_and_settles_none_early) {
  Counting task;
  task.body = [](std::uint64_t, int) {
    for (const auto until = std::chrono::steady_clock::now() + 5us; std::chrono::steady_clock::now() < until;) continue;
    return std::nullopt;
  };
  Sweep sweep(task, {{0, kMost}}, {.workers = 2, .retries = 2});
  int early = 0;
  std::size_t seen = 0;
  run(sweep, [&] {
    usleep(1000);
    for (const IndexRange& range : sweep.settled()) {
      for (std::uint64_t index = range.begin; index < range.end; ++index) early += task.loads[index] == 0;
    }
    // Only a worker that has just been forked is sure not to have been reaped.
    if (task.forked.size() > seen && task.forked.size() % 3 == 2) kill(task.forked.back(), SIGKILL);
    seen = task.forked.size();
  });
  CHECK_EQ(early, 0);
  CHECK(sweep.settled() == std::vector<IndexRange>({{0, kMost}}));
  CHECK(std::ranges::none_of(task.loads, [](const auto& count) { return count == 0; }));
}

TEST(a_sample_that_takes_too_much_memory_is_stopped) {
  Counting task;
  task.body = [](std::uint64_t index, int) {
    const std::vector<char> memory(index == 1 ? 64U << 20U : 1, 1);
    if (index == 1) pause();
    return memory.back() == 1 ? std::nullopt : std::optional<std::string>("unreachable");
  };
  Sweep sweep(task, {{0, 3}}, {.retries = 0, .memory_limit = 32U << 20U});
  auto failed = run(sweep);
  CHECK(failed.size() == 1 && failed[1].failures.at(0).ending == Ending::out_of_memory);
}

TEST(workers_that_cannot_start_are_an_error_and_blame_no_sample) {
  struct : Counting {
    void start(std::uint64_t /*serial*/) override { _exit(1); }
  } task;
  Sweep sweep(task, {{0, 10}}, {});
  bool thrown = false;
  try {
    run(sweep);
  } catch (const std::runtime_error&) {
    thrown = true;
  }
  CHECK(thrown && sweep.settled().empty());
}

TEST(no_worker_outlives_its_sweep) {
  Counting task;
  task.body = [](std::uint64_t, int) { return std::to_string(pause()); };
  Sweep(task, {{0, 10}}, {.workers = 2}).advance();
  CHECK_EQ(task.forked.size(), 2U);
  for (const pid_t worker : task.forked) CHECK(kill(worker, 0) != 0);
}
