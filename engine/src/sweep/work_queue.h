// Defines the memory that a sweep's processes share. A worker may be killed between any two instructions, so it always
// says which positions are still to be loaded. Positions number the sweep's records from 0, without gaps.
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
struct alignas(128) Seat {
  std::atomic<std::uint64_t> next;  // the positions that it has claimed and not yet settled
  std::atomic<std::uint64_t> end;
  std::atomic<Stage> stage;
  std::size_t complaint_size;
  std::array<char, SweepTask::kLongestComplaint> complaint;
};

// Hands out the samples to the workers' slots, in shared memory.
class Board {
 public:
  Board(std::vector<IndexRange> records, unsigned seats);
  ~Board();
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;

  [[nodiscard]] std::span<Seat> seats() const { return seats_; }
  [[nodiscard]] std::uint64_t index_at(std::uint64_t position) const;
  [[nodiscard]] bool has_work(const Seat& seat) const;
  // Gives a seat with nothing left a new run of positions. False if there are none.
  bool claim(Seat& seat);
  [[nodiscard]] std::vector<IndexRange> settled() const;

 private:
  [[nodiscard]] std::size_t range_at(std::uint64_t position) const;

  std::vector<IndexRange> records_;
  std::vector<std::uint64_t> starts_;  // the position of each range's first record
  std::uint64_t count_ = 0;
  std::size_t bytes_;
  std::atomic<std::uint64_t>* cursor_;  // the first position that no seat has claimed
  std::span<Seat> seats_;
};

}  // namespace firstfault::sweep
