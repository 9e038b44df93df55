// Stores recent calls and which live tensor came from which, and decides when each is forgotten.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "pool.h"
#include "tape/borrowed.h"
#include "tape/invocation.h"
#include "tape/random_state.h"
#include "tape/slots.h"
#include "tape/stack.h"
#include "tape/structure.h"
#include "tape/torch_api.h"

namespace firstfault::python {

// Says what a value descends from. Outputs inherit these from arguments.
enum Lineage : std::uint8_t {
  kFromBatch = 1,
  kFromModel = 2,
  kFromGradient = 4,
  kIsParameter = 8,  // it shares a parameter's memory
  kIsGradient = 16,  // it shares a gradient's memory
  kStalled = 32,     // it was computed from gradients that an overflow had scaled to zero
};

// Says where one tensor argument of a call came from.
struct Argument {
  EntryId producer = -1;
  EntryId after = -1;  // a write, through another view, that must be replayed first
  nb::object value;    // held only if the producer cannot be relied on; a weak reference for a parameter
  std::shared_ptr<BorrowedTensor> borrowed;  // in place of the value, which is then None
  nb::object before;                         // a copy from before this call wrote to it: see copies.h
  nb::object batch;                          // (Batch, position), for a tensor that a DataLoader gave
  std::int64_t version = -1;
  int output = 0;
  std::uint8_t lineage = 0;
  bool weak = false;
  bool needs_grad = false;
  bool written = false;
  bool foreign = false;  // it has a history that the tape did not see, such as a loss that a module stored on itself
};

// Holds the numbers and flags of an entry.
struct EntryFacts {
  EntryId id = -1;
  std::int64_t step = 0;
  std::int64_t generation = 0;
  std::int64_t oldest_read = std::numeric_limits<std::int64_t>::max();  // the generation, of the calls that it reads
  std::int64_t batch_number = -1;                                       // of the latest batch that it descends from
  std::int64_t bytes = 0;
  std::int64_t bytes_behind = 0;  // with those of the calls that it cannot do without, and that need no gradient
  std::uintptr_t error = 0;       // the address of the exception that it raised
  std::uint32_t holes = 0;
  unsigned traits = 0;
  int until_backward = 0;  // if not 0, the call ends at this backward pass of its own, and its result is the loss
  int depth = 1;           // the length of the longest chain of calls that ends here
  Kind kind = Kind::function;
  std::uint8_t lineage = 0;
  bool weak = false;
  bool grad_enabled = false;
  bool training = false;
  bool constant = false;        // only its place is kept, and whoever reads its output holds the value
  bool consumed = false;        // a backward pass has been through it
  bool pinned = false;          // kept until the update, although no tensor refers to it
  bool cleared = false;         // a backward pass, after which gradients were zeroed
  bool holds_borrowed = false;  // in a closure, or in an array too large to copy: it lasts until the update
  bool holds_objects = false;   // other than numbers, text and weak references
  bool marked = false;          // during a pass over the tape
};

// Holds enough of one call to run it again.
struct Entry : EntryFacts {
  nb::object callable;               // a weak reference if `weak`
  PooledVector<Argument> arguments;  // the holes of `frozen` in order, then the enclosed tensors
  FrozenArguments frozen;
  Stack stack;
  nb::object autocast, notes;
  RandomState::Shared rng;
  PooledVector<EntryId> neighbours;  // module calls that may have made a foreign argument

  void make_constant();
  // Empties it for another call, and keeps its vectors' memory.
  void reset();
};

// Stores the entries of one tape, within a budget of memory.
class Entries {
 public:
  // Tensors that only the tape keeps alive may come to about this much before older calls are forgotten.
  static constexpr std::int64_t kBudget = 8 << 20;

  // Returns an empty entry, which is one that was forgotten if there is any.
  [[nodiscard]] std::shared_ptr<Entry> make();
  // Takes back an entry that the tape does not list, to use it again unless something else refers to it. One that holds
  // nothing of the program's is emptied only then, when it has to be brought into the cache anyway.
  void recycle(std::shared_ptr<Entry> entry);
  void add(const std::shared_ptr<Entry>& entry);
  [[nodiscard]] Entry* find(EntryId id) const { return find_before(id, entries_.size()); }
  [[nodiscard]] const std::vector<std::shared_ptr<Entry>>& all() const { return entries_; }

  [[nodiscard]] const Slot* slot(PyObject* tensor) const { return slots_.find(tensor); }
  void assign(PyObject* tensor, const Slot& slot) { slots_.assign(tensor, slot); }
  void unassign(PyObject* tensor) { slots_.erase(tensor); }
  // Returns whether no call of this generation is known to hold the tensor, whose memory then counts.
  bool is_newly_held(PyObject* tensor) { return std::exchange(held_at(tensor), tensor) != tensor; }
  void note_write(std::int64_t storage, EntryId entry) { writes_[storage] = entry; }
  [[nodiscard]] EntryId last_write(std::int64_t storage) const;

  // Returns one object for each tensor, so that a replay knows two uses of it to be the same.
  [[nodiscard]] std::shared_ptr<BorrowedTensor> borrow(PyObject* tensor);
  // Returns the outputs of a call that are still alive, by their position.
  [[nodiscard]] std::vector<std::pair<int, nb::object>> live_outputs(EntryId id);
  // Returns whether a call is a short way from the latest batch. Such calls are kept however many others follow, as the
  // search for the sample needs them.
  [[nodiscard]] bool is_near_batch(const Entry& entry, std::int64_t step) const;

  // A call holds the values that it takes from an earlier generation, so no chain of calls grows for ever.
  [[nodiscard]] std::int64_t generation() const { return generation_; }
  [[nodiscard]] bool over_budget() const {
    return bytes_ > limit_ || next_id_ - generation_start_ > (is_settled() ? most_settled_ : most_calls_);
  }
  // Notes that the latest call's results have been checked, so that no replay will have to go through it. A generation
  // of such calls alone is short, and stays in the processor's cache.
  void settle() { ++settled_; }
  // Forgets the calls that no live tensor descends from, and begins a generation.
  void trim(std::int64_t step);
  // `had_backward` says that the update's gradients come from the calls since the one before it.
  void updated(std::int64_t step, bool had_backward);
  // Notes that a backward pass has been through the calls behind it.
  void consume(Entry& root);
  void clear();
  void exchange(std::vector<std::shared_ptr<Entry>>& others) {
    entries_.swap(others);
    exchanged_ = !exchanged_;
  }

 private:
  static constexpr EntryId kIndexed = 1 << 13;
  static constexpr EntryId kUsualCalls = 4096;

  PyObject*& held_at(PyObject* tensor) { return held_[reinterpret_cast<std::uintptr_t>(tensor) % held_.size()]; }
  // Finds an entry that lies before this position, if anywhere.
  [[nodiscard]] Entry* find_before(EntryId id, std::size_t end) const {
    if (id < 0) return nullptr;
    return id + kIndexed >= next_id_ && !exchanged_ ? latest_[static_cast<std::size_t>(id) % kIndexed]
                                                    : search(id, end);
  }
  [[nodiscard]] Entry* search(EntryId id, std::size_t end) const;
  void prefetch_before(std::size_t position, bool arguments) const;
  [[nodiscard]] bool is_settled() const { return settled_ >= next_id_ - generation_start_; }
  void begin_generation();
  void mark_latest_batch(std::int64_t step);
  // Forgets the calls that nothing needs. Live tensors keep theirs from the generation `oldest` on. After an update,
  // all calls from the generation `whole` on are kept.
  void sweep(std::int64_t oldest, std::int64_t step, std::optional<std::int64_t> whole);

  std::vector<std::shared_ptr<Entry>> entries_, spare_;
  std::vector<Entry*> latest_ = std::vector<Entry*>(kIndexed);  // by id; null where it has been forgotten
  bool exchanged_ = false;
  bool has_borrowed_ = false;  // some entry holds borrowed memory
  Slots slots_;
  std::array<PyObject*, 127> held_{};
  std::pmr::unordered_map<std::int64_t, EntryId> writes_{&pool()};
  std::unordered_map<PyObject*, std::weak_ptr<BorrowedTensor>> borrowed_;
  EntryId next_id_ = 0;
  std::int64_t batch_number_ = 0;
  std::int64_t generation_ = 0;
  std::int64_t bytes_ = 0;
  std::int64_t limit_ = kBudget;
  EntryId most_calls_ = kUsualCalls, most_settled_ = kUsualCalls;  // in this generation
  EntryId consumed_ = 0;                                           // by the longest backward pass since the last update
  EntryId generation_start_ = 0;
  EntryId settled_ = 0;  // of this generation's calls
};

}  // namespace firstfault::python
