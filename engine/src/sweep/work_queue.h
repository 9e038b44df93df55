// Defines the memory that a sweep's processes share. A worker may be killed between any two instructions, so it always
// says which positions are still to be loaded. Positions number the sweep's samples from 0, without gaps.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "firstfault/sweep.h"

namespace firstfault::sweep {

enum class Stage : std::uint8_t { starting, loading, between, complained, finished };

// Holds one worker's place, which passes to the worker that replaces it.
struct alignas(128) WorkerSlot {
  std::atomic<std::uint64_t> next;  // the positions that it has claimed and not yet settled
  std::atomic<std::uint64_t> end;
  std::atomic<Stage> stage;
  std::size_t complaint_size;
  std::array<char, SweepTask::kLongestComplaint> complaint;
};

// Hands out the samples to the workers' slots, in shared memory.
class WorkQueue {
 public:
  WorkQueue(std::vector<IndexRange> samples, unsigned slots);
  ~WorkQueue();
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  [[nodiscard]] std::span<WorkerSlot> slots() const { return slots_; }
  [[nodiscard]] std::uint64_t index_at(std::uint64_t position) const;
  [[nodiscard]] bool has_work(const WorkerSlot& slot) const;
  // Gives a slot with nothing left a new run of positions. False if there are none.
  bool claim(WorkerSlot& slot);
  [[nodiscard]] std::vector<IndexRange> settled() const;

 private:
  [[nodiscard]] std::size_t range_at(std::uint64_t position) const;

  std::vector<IndexRange> samples_;
  std::vector<std::uint64_t> starts_;  // the position of each range's first sample
  std::uint64_t count_ = 0;
  std::size_t bytes_;
  std::atomic<std::uint64_t>* cursor_;  // the first position that no slot has claimed
  std::span<WorkerSlot> slots_;
};

}  // namespace firstfault::sweep
