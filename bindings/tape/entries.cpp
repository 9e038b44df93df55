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

}  // namespace

void Entry::make_constant() {
  constant = true;
  arguments.clear();
  holes = 0;
  args = kwargs = rng = nb::object();
}

void Entries::add(const std::shared_ptr<Entry>& entry) {
  entry->id = next_id_++;
  entry->generation = generation_;
  bytes_ += entry->bytes;
  batch_number_ = std::max(batch_number_, entry->batch_number);
  entries_.push_back(entry);
}

Entry* Entries::find(EntryId id) const {
  if (id < 0) return nullptr;
  const auto at = std::ranges::lower_bound(entries_, id, {}, [](const auto& entry) { return entry->id; });
  return at != entries_.end() && (*at)->id == id ? at->get() : nullptr;
}

const Slot* Entries::slot(PyObject* tensor) const {
  const auto at = slots_.find(tensor);
  return at != slots_.end() && referent(at->second.tensor).is(tensor) ? &at->second : nullptr;
}

void Entries::assign(PyObject* tensor, Slot slot) {
  slot.tensor = checked(PyWeakref_NewRef(tensor, nullptr));
  slots_[tensor] = std::move(slot);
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

std::vector<std::pair<int, nb::object>> Entries::live_outputs(EntryId id) const {
  std::vector<std::pair<int, nb::object>> outputs;
  for (const auto& [address, slot] : slots_) {
    if (slot.producer != id) continue;
    if (nb::object tensor = referent(slot.tensor); !tensor.is_none()) outputs.emplace_back(slot.output, tensor);
  }
  return outputs;
}

bool Entries::is_near_batch(const Entry& entry, std::int64_t step) const {
  // A program that prefetches works on two batches at a time.
  return entry.batch_number >= 0 && entry.batch_number + 1 >= batch_number_ && entry.depth <= kDeepestFromBatch &&
         step - entry.step <= kGenerationsKept;
}

void Entries::relieve(std::int64_t step) {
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
  std::vector<EntryId> waiting{root};
  while (!waiting.empty()) {
    Entry* entry = find(waiting.back());
    waiting.pop_back();
    if (entry == nullptr || entry->consumed) continue;
    entry->consumed = true;
    for (const Argument& argument : entry->arguments) {
      if (argument.needs_grad) waiting.push_back(argument.producer);
    }
  }
}

void Entries::clear() {
  entries_.clear();
  slots_.clear();
  writes_.clear();
  borrowed_.clear();
  bytes_ = 0;
  limit_ = kBudget;
}

void Entries::sweep(std::int64_t oldest, std::int64_t step, bool only_reachable) {
  std::erase_if(slots_, [](const auto& item) { return referent(item.second.tensor).is_none(); });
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
  const auto mark = [&](EntryId id, bool however_old) {
    Entry* entry = find(id);
    if (entry != nullptr && (however_old || entry->generation >= oldest || is_near_batch(*entry, step)))
      entry->marked = true;
  };
  for (const auto& [tensor, slot] : slots_) {
    const Entry* entry = find(slot.producer);
    if (entry == nullptr) continue;
    mark(entry->id, slot.needs_grad && !entry->consumed && step - entry->step < kStepsAwaitingBackward);
  }
  for (const auto& [storage, id] : writes_) mark(id, false);

  // A call comes after those that it reads, so one pass from the end marks every ancestor.
  for (auto entry = entries_.rbegin(); entry != entries_.rend(); ++entry) {
    if (!(*entry)->marked) continue;
    for (const Argument& argument : (*entry)->arguments) {
      const Entry* producer = find(argument.producer);
      const bool awaits_backward = producer != nullptr && argument.needs_grad && !producer->consumed &&
                                   step - producer->step < kStepsAwaitingBackward;
      mark(argument.producer, !argument.value.is_valid() || awaits_backward);
      mark(argument.after, true);
    }
    for (const EntryId neighbour : (*entry)->neighbours) mark(neighbour, false);
  }

  std::erase_if(entries_, [](const auto& entry) { return !entry->marked; });
  std::erase_if(slots_, [&](const auto& item) { return find(item.second.producer) == nullptr; });
  std::erase_if(writes_, [&](const auto& item) { return find(item.second) == nullptr; });
  std::erase_if(borrowed_, [](const auto& item) { return item.second.expired(); });
  bytes_ = 0;
  for (const auto& entry : entries_) bytes_ += entry->bytes;
}

}  // namespace firstfault::python
