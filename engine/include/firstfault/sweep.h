// Loads samples in forked workers, and goes on whatever becomes of them.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace firstfault {

// Holds a range of sample indices.
struct IndexRange {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;  // one past the last
  bool operator==(const IndexRange&) const = default;
};

// Holds the limits of a sweep.
struct SweepOptions {
  unsigned workers = 1;
  unsigned retries = 3;                       // of a sample that failed, each alone in a new process
  std::chrono::milliseconds timeout{60'000};  // for one sample
  std::uint64_t memory_limit = 0;             // bytes that a worker may hold beyond the supervisor's; 0 for any
};

// Describes one failed try of a sample.
struct FailedTry {
  enum class Ending : std::uint8_t { complained, signalled, exited, timed_out, out_of_memory };

  Ending ending = Ending::complained;
  int code = 0;      // the signal, or the exit status
  std::string text;  // the complaint, or else what `SweepTask::examine` said
};

// Describes a sample that failed, once its retries are over.
struct FailedSample {
  std::uint64_t index = 0;
  unsigned tries = 0;
  std::vector<FailedTry> failures;  // the first is from the sweep itself, the others from retries
};

// Says how to load a sample. A user of the sweep derives from it.
class SweepTask {
 public:
  static constexpr std::size_t kLongestComplaint = 32 * 1024;

  virtual ~SweepTask() = default;

  // Loads a sample in a worker, and returns what is wrong with it, if anything. An exception is a complaint too.
  virtual std::optional<std::string> load(std::uint64_t index) = 0;
  // Run in each new worker, first and last. No two workers of a sweep have the same `serial`.
  virtual void start(std::uint64_t /*serial*/) {}
  virtual void finish() {}

  // Forks a worker. Override it for a runtime that must know of forks.
  virtual pid_t fork();
  // Runs when a worker has run out of time or memory, and is about to be killed.
  virtual void interrupt(pid_t /*worker*/) {}
  // Describes a worker that has gone. Unless it `died` in a sample, the answer is not used.
  virtual std::string examine(pid_t /*worker*/, bool /*died*/) { return {}; }
};

// Supervises the workers. Every failure ends its worker, so that no sample is tested in a process that another has
// damaged. No worker, and nothing in a worker's process group, outlives this object or the thread that calls `advance`.
class Sweep {
 public:
  // `samples` are in order and do not overlap. The task must outlive the sweep.
  Sweep(SweepTask& task, std::vector<IndexRange> samples, const SweepOptions& options);
  ~Sweep();
  Sweep(const Sweep&) = delete;
  Sweep& operator=(const Sweep&) = delete;

  // Starts, ends and replaces workers, and returns the samples whose retries are over. Does not wait. Throws
  // std::runtime_error if workers cannot be started.
  std::vector<FailedSample> advance();
  // Sleeps until `advance` has something to do, or a signal comes, and never for long.
  void wait() const;

  [[nodiscard]] bool finished() const;
  // Returns the samples that were healthy, or that `advance` has returned.
  [[nodiscard]] std::vector<IndexRange> settled() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace firstfault
