#include "tape/entries.h"

#include <algorithm>
#include <unordered_set>

namespace firstfault::python {
namespace {

// With two optimizers, a value made before one update is used after it.
constexpr std::int64_t kGenerationsKept = 2;
// A forward pass that no backward pass has reached is kept for this many updates.
constexpr std::int64_t kStepsAwaitingBackward = 8;
// The last calls are kept whether or not anything refers to them: they explain an exception.
constexpr std::size_t kRecent = 32;
// A chain that is longer is a loop over rows or batches, which would make the tape grow without limit.
constexpr int kDeepestFromBatch = 256;
constexpr std::size_t kMostRecycledArguments = 8;
// A tape with more calls than this crowds the program's own data out of the processor's cache.
constexpr EntryId kLong = 256;
constexpr std::size_t kCacheLine = 64, kAhead = 12;

bool is_spare(const std::shared_ptr<Entry>& entry) {
  return !entry->holds_objects && entry->arguments.capacity() <= kMostRecycledArguments && entry.use_count() == 1;
}

// A tape of thousands of calls does not fit into the processor's cache, and waiting for an entry takes longer than all
// the work on it. An entry is fetched some turns before its vectors, whose addresses are in it.
void prefetch(const void* memory, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(static_cast<const char*>(memory) + at, 1);
}

void prefetch_entry(const std::shared_ptr<Entry>& entry) {
  prefetch(reinterpret_cast<const char*>(entry.get()) - sizeof(void*), sizeof(Entry) + kCacheLine);  // with its counts
}

void prefetch_vectors(const Entry& entry) {
  prefetch(entry.arguments.data(), 3 * kCacheLine);
  prefetch(entry.frozen.memory(), 2 * kCacheLine);
  prefetch(entry.stack.memory(), 1);
}

}  // namespace

void Entry::make_constant() {
  constant = true;
  holes = 0;
  arguments.clear();
  frozen.clear();
  rng.reset();
}

void Entry::reset() {
  make_constant();
  stack.clear();
  neighbours.clear();
  callable.reset();
  autocast.reset();
  notes.reset();
  static constexpr EntryFacts kBlank;  // a temporary would be built in pieces and read back whole, which stalls
  static_cast<EntryFacts&>(*this) = kBlank;
}

std::shared_ptr<Entry> Entries::make() {
  if (spare_.empty()) return make_pooled<Entry>();
  std::shared_ptr<Entry> entry = std::move(spare_.back());
  spare_.pop_back();
  if (spare_.size() > 2) {
    prefetch_entry(spare_[spare_.size() - 2]);
    prefetch_vectors(*spare_.back());
  }
  entry->reset();
  return entry;
}

void Entries::recycle(std::shared_ptr<Entry> entry) {
  if (entry.use_count() == 1 && entry->holds_objects) entry->reset();
  if (is_spare(entry)) spare_.push_back(std::move(entry));
}

void Entries::add(const std::shared_ptr<Entry>& entry) {
  entry->id = next_id_++;
  entry->generation = generation_;
  bytes_ += entry->bytes;
  batch_number_ = std::max(batch_number_, entry->batch_number);
  has_borrowed_ = has_borrowed_ || entry->holds_borrowed;
  latest_[entry->id % kIndexed] = entry.get();
  entries_.push_back(entry);
}

Entry* Entries::search(EntryId id, std::size_t end) const {
  const auto entries = std::span(entries_).first(end);
  if (entries.empty() || id < entries.front()->id || id > entries.back()->id) return nullptr;
  // Ids go up by at least one, which bounds the position from both ends. With no gaps, that finds it at once.
  const auto first = entries.end() - std::min<EntryId>(std::ssize(entries), entries.back()->id - id + 1);
  if ((*first)->id == id) return first->get();
  const auto last = entries.begin() + std::min<EntryId>(std::ssize(entries), id - entries.front()->id + 1);
  const auto at = std::ranges::lower_bound(first, last, id, {}, [](const auto& entry) { return entry->id; });
  return at != last && (*at)->id == id ? at->get() : nullptr;
}

EntryId Entries::last_write(std::int64_t storage) const {
  const auto at = writes_.find(storage);
  return at == writes_.end() ? -1 : at->second;
}

std::shared_ptr<BorrowedTensor> Entries::borrow(PyObject* tensor) {
  std::shared_ptr<BorrowedTensor> known = borrowed_[tensor].lock();
  if (known && known->refers_to(tensor)) return known;
  known = BorrowedTensor::of(tensor);
  borrowed_[tensor] = known;
  return known;
}

std::vector<std::pair<int, nb::object>> Entries::live_outputs(EntryId id) {
  std::vector<std::pair<int, nb::object>> outputs;
  slots_.filter([&](PyObject* tensor, const Slot& slot) {
    if (slot.producer == id) outputs.emplace_back(slot.output, nb::borrow(tensor));
    return true;
  });
  return outputs;
}

bool Entries::is_near_batch(const Entry& entry, std::int64_t step) const {
  // A program that prefetches works on two batches at a time.
  return entry.batch_number >= 0 && entry.batch_number + 1 >= batch_number_ && entry.depth <= kDeepestFromBatch &&
         step - entry.step <= kGenerationsKept;
}

void Entries::begin_generation() {
  ++generation_;
  generation_start_ = next_id_;
  settled_ = 0;
}

void Entries::trim(std::int64_t step) {
  const bool was_settled = is_settled();
  sweep(generation_, step, std::nullopt);
  // Each sweep passes over the calls that last, so the more there are of those, the rarer it is.
  const auto lasting = std::ranges::lower_bound(entries_, generation_start_, {}, &Entry::id) - entries_.begin();
  begin_generation();
  limit_ = bytes_ + std::max(kBudget, bytes_ / 2);
  most_calls_ = std::max(kUsualCalls, 2 * lasting);
  most_settled_ = was_settled ? std::max(kLong, 2 * lasting) : most_calls_;
}

void Entries::updated(std::int64_t step, bool had_backward) {
  begin_generation();
  if (std::exchange(has_borrowed_, false)) {
    for (const auto& entry : std::vector(entries_)) {
      if (!entry->holds_borrowed) continue;
      entry->make_constant();
      if (entry->kind == Kind::compound) entry->callable = nb::none();
    }
  }
  const std::int64_t oldest = generation_ - kGenerationsKept;
  sweep(oldest, step, had_backward && std::ssize(entries_) > kLong ? generation_ - 1 : oldest);
  limit_ = kBudget;
  // A step that is like the last keeps most of its calls to the end, and PyTorch's graph of them is larger than ours.
  most_calls_ = most_settled_ = std::max(kUsualCalls, 4 * std::exchange(consumed_, 0));
}

// It walks the tape backwards, and not the graph, so that entries can be fetched ahead.
void Entries::consume(Entry& root) {
  root.marked = true;
  EntryId consumed = 0;
  for (std::size_t i = entries_.size(), waiting = 1; waiting > 0 && i-- > 0;) {
    prefetch_before(i, true);
    Entry& entry = *entries_[i];
    if (!std::exchange(entry.marked, false)) continue;
    --waiting;
    entry.consumed = true;
    ++consumed;
    for (const Argument& argument : entry.arguments) {
      Entry* producer = argument.needs_grad ? find(argument.producer) : nullptr;
      if (producer != nullptr && !producer->consumed && !std::exchange(producer->marked, true)) ++waiting;
    }
  }
  root.marked = false;
  consumed_ = std::max(consumed_, consumed);
}

void Entries::prefetch_before(std::size_t position, bool arguments) const {
  if (position < kAhead) return;
  prefetch(entries_[position - kAhead].get(), sizeof(EntryFacts) + kCacheLine);
  if (arguments) prefetch(entries_[position - kAhead / 2]->arguments.data(), 2 * kCacheLine);
}

// Freeing a tensor can run the program's code, or let another thread run. So entries are released only once the tape is
// in order again.
void Entries::clear() {
  const auto forgotten = std::exchange(entries_, {}), spare = std::exchange(spare_, {});
  std::ranges::fill(latest_, nullptr);
  held_ = {};
  slots_.clear();
  writes_.clear();
  borrowed_.clear();
  bytes_ = 0;
  limit_ = kBudget;
  most_calls_ = most_settled_ = kUsualCalls;
}

// The batch itself stays, so that its bad rows can be recognised at the end of a chain that is too long to keep.
void Entries::mark_latest_batch(std::int64_t step) {
  std::unordered_set<PyObject*> batch_tensors;
  for (const auto& entry : entries_) {
    if (!is_near_batch(*entry, step)) continue;
    for (const Argument& argument : entry->arguments) {
      if (argument.batch.is_valid() && batch_tensors.insert(argument.batch.ptr()).second) entry->marked = true;
    }
  }
}

void Entries::sweep(std::int64_t oldest, std::int64_t step, std::optional<std::int64_t> whole) {
  const bool after_update = whole.has_value();
  const auto mark = [&](Entry* entry, bool however_old) {
    if (entry != nullptr && (however_old || entry->generation >= oldest || is_near_batch(*entry, step))) {
      entry->marked = true;
    }
  };
  const auto awaits_backward = [&](const Entry* entry) {
    return entry != nullptr && !entry->consumed && step - entry->step < kStepsAwaitingBackward;
  };
  if (!after_update && batch_number_ > 0) mark_latest_batch(step);
  slots_.filter([&](PyObject* /*tensor*/, const Slot& slot) {
    Entry* producer = find(slot.producer);
    mark(producer, slot.needs_grad && awaits_backward(producer));
    return producer != nullptr;
  });
  for (const auto& [storage, id] : writes_) mark(find(id), false);

  // A call comes after those that it reads, so one pass from the end marks every ancestor.
  std::vector<std::shared_ptr<Entry>> holding;
  bytes_ = 0;
  for (std::size_t i = entries_.size(); i-- > 0;) {
    prefetch_before(i, !after_update);
    Entry& entry = *entries_[i];
    entry.pinned = entry.pinned && !after_update;
    const bool is_recent =
        whole ? entry.generation >= *whole : entry.generation >= oldest && i + kRecent >= entries_.size();
    if (!std::exchange(entry.marked, false) && !entry.pinned && !is_recent) {
      if (Entry*& indexed = latest_[entry.id % kIndexed]; indexed == &entry) indexed = nullptr;
      (is_spare(entries_[i]) ? spare_ : holding).push_back(std::move(entries_[i]));
      continue;
    }
    bytes_ += entry.bytes;
    if (whole && entry.oldest_read >= *whole) continue;
    for (const Argument& argument : entry.arguments) {
      Entry* producer = find_before(argument.producer, i);
      mark(producer, !argument.value.is_valid() || (argument.needs_grad && awaits_backward(producer)));
      mark(find_before(argument.after, i), true);
    }
    for (const EntryId neighbour : entry.neighbours) mark(find_before(neighbour, i), false);
  }
  std::erase(entries_, nullptr);
  held_ = {};
  std::erase_if(writes_, [&](const auto& item) { return find(item.second) == nullptr; });
  for (std::shared_ptr<Entry>& entry : holding) recycle(std::move(entry));
  std::erase_if(borrowed_, [](const auto& item) { return item.second.expired(); });
}

}  // namespace firstfault::python
