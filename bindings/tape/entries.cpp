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
  static_cast<EntryFacts&>(*this) = {};
}

std::shared_ptr<Entry> Entries::make() {
  if (spare_.empty()) return std::make_shared<Entry>();
  std::shared_ptr<Entry> entry = std::move(spare_.back());
  spare_.pop_back();
  return entry;
}

void Entries::recycle(std::shared_ptr<Entry> entry) {
  if (entry.use_count() != 1 || entry->arguments.capacity() > kMostRecycledArguments) return;
  entry->reset();
  if (spare_.size() < kIndexed) spare_.push_back(std::move(entry));
}

void Entries::add(const std::shared_ptr<Entry>& entry) {
  entry->id = next_id_++;
  entry->generation = generation_;
  bytes_ += entry->bytes;
  batch_number_ = std::max(batch_number_, entry->batch_number);
  latest_[entry->id % kIndexed] = entry.get();
  entries_.push_back(entry);
}

Entry* Entries::search(EntryId id) const {
  // Ids go up by at least one, which bounds the position from both ends. With no gaps, that finds it at once.
  if (entries_.empty() || id < entries_.front()->id || id > entries_.back()->id) return nullptr;
  const auto count = static_cast<EntryId>(entries_.size());
  const auto first = entries_.begin() + std::max<EntryId>(0, count - 1 - (entries_.back()->id - id));
  if ((*first)->id == id) return first->get();
  const auto last = entries_.begin() + std::min(count, id - entries_.front()->id + 1);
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

void Entries::trim(std::int64_t step) {
  sweep(generation_, step, true);
  ++generation_;
  limit_ = bytes_ + std::max(kBudget, bytes_ / 2);
}

void Entries::updated(std::int64_t step) {
  ++generation_;
  for (const auto& entry : entries_) {
    entry->pinned = false;
    if (!entry->holds_borrowed) continue;
    entry->make_constant();
    if (entry->kind == Kind::compound) entry->callable = nb::none();
  }
  sweep(generation_ - kGenerationsKept, step, false);
  limit_ = kBudget;
}

void Entries::consume(EntryId root) {
  for (waiting_.assign(1, root); !waiting_.empty();) {
    Entry* entry = find(waiting_.back());
    waiting_.pop_back();
    if (entry == nullptr || entry->consumed) continue;
    entry->consumed = true;
    for (const Argument& argument : entry->arguments) {
      if (argument.needs_grad) waiting_.push_back(argument.producer);
    }
  }
}

// Freeing a tensor can run the program's code, or let another thread run. So entries are released only once the tape is
// in order again.
void Entries::clear() {
  const auto forgotten = std::exchange(entries_, {});
  std::ranges::fill(latest_, nullptr);
  held_ = {};
  slots_.clear();
  writes_.clear();
  borrowed_.clear();
  bytes_ = 0;
  limit_ = kBudget;
}

void Entries::mark_needed(std::int64_t oldest, std::int64_t step, bool only_reachable) {
  std::unordered_set<PyObject*> batch_tensors;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = *entries_[i];
    entry.marked = entry.pinned || (entry.generation >= oldest && (!only_reachable || i + kRecent >= entries_.size()));
    if (!only_reachable || !is_near_batch(entry, step)) continue;
    // The batch itself stays, so that its bad rows can be recognised at the end of a chain that is too long to keep.
    for (const Argument& argument : entry.arguments) {
      if (argument.batch.is_valid() && batch_tensors.insert(argument.batch.ptr()).second) entry.marked = true;
    }
  }
  const auto mark = [&](Entry* entry, bool however_old) {
    if (entry != nullptr && (however_old || entry->generation >= oldest || is_near_batch(*entry, step))) {
      entry->marked = true;
    }
  };
  const auto awaits_backward = [&](const Entry* entry) {
    return entry != nullptr && !entry->consumed && step - entry->step < kStepsAwaitingBackward;
  };
  slots_.filter([&](PyObject* /*tensor*/, const Slot& slot) {
    Entry* producer = find(slot.producer);
    mark(producer, slot.needs_grad && awaits_backward(producer));
    return producer != nullptr;
  });
  for (const auto& [storage, id] : writes_) mark(find(id), false);

  // A call comes after those that it reads, so one pass from the end marks every ancestor.
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (!(*entry)->marked) continue;
    for (const Argument& argument : (*entry)->arguments) {
      Entry* producer = find(argument.producer);
      mark(producer, !argument.value.is_valid() || (argument.needs_grad && awaits_backward(producer)));
      mark(find(argument.after), true);
    }
    for (const EntryId neighbour : (*entry)->neighbours) mark(find(neighbour), false);
  }
}

void Entries::sweep(std::int64_t oldest, std::int64_t step, bool only_reachable) {
  mark_needed(oldest, step, only_reachable);
  std::vector<std::shared_ptr<Entry>> forgotten;
  forgotten.reserve(entries_.size());
  bytes_ = 0;
  std::erase_if(entries_, [&](std::shared_ptr<Entry>& entry) {
    if (entry->marked) {
      bytes_ += entry->bytes;
      return false;
    }
    if (Entry*& indexed = latest_[entry->id % kIndexed]; indexed == entry.get()) indexed = nullptr;
    forgotten.push_back(std::move(entry));
    return true;
  });
  held_ = {};
  std::erase_if(writes_, [&](const auto& item) { return find(item.second) == nullptr; });
  for (std::shared_ptr<Entry>& entry : forgotten) recycle(std::move(entry));
  std::erase_if(borrowed_, [](const auto& item) { return item.second.expired(); });
}

}  // namespace firstfault::python
