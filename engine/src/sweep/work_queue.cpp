#include "sweep/work_queue.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace firstfault::sweep {
namespace {

// Neighbouring records often share a file or a block, so each worker reads a run of them.
constexpr std::uint64_t kLongestRun = 64;
constexpr std::uint64_t kRunsPerSeat = 8;

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace

Board::Board(std::vector<IndexRange> records, unsigned seats)
    : records_(std::move(records)), bytes_(alignof(Seat) + seats * sizeof(Seat)) {
  std::erase_if(records_, [](const IndexRange& range) { return range.end <= range.begin; });
  for (const IndexRange& range : records_) {
    starts_.push_back(count_);
    count_ += range.end - range.begin;
  }
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot share memory");
  cursor_ = new (memory) std::atomic<std::uint64_t>(0);
  seats_ = {reinterpret_cast<Seat*>(static_cast<char*>(memory) + alignof(Seat)), seats};
  for (Seat& seat : seats_) new (&seat) Seat;
}

Board::~Board() { munmap(cursor_, bytes_); }

std::size_t Board::range_at(std::uint64_t position) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(starts_, position) - starts_.begin()) - 1;
}

std::uint64_t Board::index_at(std::uint64_t position) const {
  const std::size_t range = range_at(position);
  return records_[range].begin + (position - starts_[range]);
}

bool Board::has_work(const Seat& seat) const { return seat.next < seat.end || *cursor_ < count_; }

// The seat takes the run before the cursor gives it up. A death in between loads some records twice, and loses none.
bool Board::claim(Seat& seat) {
  for (std::uint64_t first = *cursor_;;) {
    seat.end = 0;
    if (first >= count_) return false;
    const std::uint64_t share = (count_ - first) / (seats_.size() * kRunsPerSeat);
    const std::uint64_t end = first + std::clamp<std::uint64_t>(share, 1, kLongestRun);
    seat.next = first;
    seat.end = end;
    if (cursor_->compare_exchange_strong(first, end)) return true;
  }
}

std::vector<IndexRange> Board::settled() const {
  const std::uint64_t claimed = *cursor_;  // read first, so that every run below it is on a seat or is done
  std::vector<IndexRange> open{{claimed, count_}};
  for (const Seat& seat : seats_) {
    if (const IndexRange run{seat.next, seat.end}; run.begin < run.end) open.push_back(run);
  }
  std::ranges::sort(open, {}, &IndexRange::begin);
  std::vector<IndexRange> done;
  std::uint64_t position = 0;
  for (const IndexRange& run : open) {
    while (position < run.begin) {
      const std::uint64_t index = index_at(position);
      const std::uint64_t length = std::min(run.begin - position, records_[range_at(position)].end - index);
      done.push_back({index, index + length});
      position += length;
    }
    position = std::max(position, run.end);
  }
  return done;
}

}  // namespace firstfault::sweep
