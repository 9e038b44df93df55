#include "sweep/work_queue.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace firstfault::sweep {
namespace {

// Neighbouring samples often share a file or a block, so each worker reads a run of them.
constexpr std::uint64_t kLongestRun = 64;
constexpr std::uint64_t kRunsPerSlot = 8;

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace

WorkQueue::WorkQueue(std::vector<IndexRange> samples, unsigned slots)
    : samples_(std::move(samples)), bytes_(alignof(WorkerSlot) + slots * sizeof(WorkerSlot)) {
  std::erase_if(samples_, [](const IndexRange& range) { return range.end <= range.begin; });
  for (const IndexRange& range : samples_) {
    starts_.push_back(count_);
    count_ += range.end - range.begin;
  }
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot share memory");
  cursor_ = new (memory) std::atomic<std::uint64_t>(0);
  slots_ = {reinterpret_cast<WorkerSlot*>(static_cast<char*>(memory) + alignof(WorkerSlot)), slots};
  for (WorkerSlot& slot : slots_) new (&slot) WorkerSlot;
}

WorkQueue::~WorkQueue() { munmap(cursor_, bytes_); }

std::size_t WorkQueue::range_at(std::uint64_t position) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(starts_, position) - starts_.begin()) - 1;
}

std::uint64_t WorkQueue::index_at(std::uint64_t position) const {
  const std::size_t range = range_at(position);
  return samples_[range].begin + (position - starts_[range]);
}

bool WorkQueue::has_work(const WorkerSlot& slot) const { return slot.next < slot.end || *cursor_ < count_; }

// The slot takes the run before the cursor gives it up. A death in between loads some samples twice, and loses none.
bool WorkQueue::claim(WorkerSlot& slot) {
  for (std::uint64_t first = *cursor_;;) {
    slot.end = 0;
    if (first >= count_) return false;
    const std::uint64_t share = (count_ - first) / (slots_.size() * kRunsPerSlot);
    const std::uint64_t end = first + std::clamp<std::uint64_t>(share, 1, kLongestRun);
    slot.next = first;
    slot.end = end;
    if (cursor_->compare_exchange_strong(first, end)) return true;
  }
}

std::vector<IndexRange> WorkQueue::settled() const {
  const std::uint64_t claimed = *cursor_;  // read first, so that every run below it is on a slot or is done
  std::vector<IndexRange> open{{claimed, count_}};
  for (const WorkerSlot& slot : slots_) {
    if (const IndexRange run{slot.next, slot.end}; run.begin < run.end) open.push_back(run);
  }
  std::ranges::sort(open, {}, &IndexRange::begin);
  std::vector<IndexRange> done;
  std::uint64_t position = 0;
  for (const IndexRange& run : open) {
    while (position < run.begin) {
      const std::uint64_t index = index_at(position);
      const std::uint64_t length = std::min(run.begin - position, samples_[range_at(position)].end - index);
      done.push_back({index, index + length});
      position += length;
    }
    position = std::max(position, run.end);
  }
  return done;
}

}  // namespace firstfault::sweep
