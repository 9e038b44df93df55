// Describes a jitted function that trains, and keeps one call of it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "jax/jax_api.h"
#include "tape/stack.h"

namespace firstfault::python::jax {

// Names a result that is checked, and the argument that it replaces or is the gradient of.
struct Slot {
  std::size_t result, argument;
  bool squares;  // it may not be negative
};

// Holds the copy that stands for an argument whose memory is the program's.
struct HostCopy {
  std::uintptr_t source = 0;  // tells one source from another
  nb::object copy;
};

// Holds what each call needs of Python's `Step`, which derives from it and fills it in.
struct Step {
  nb::object jaxpr;  // a weak reference
  std::size_t result_count = 0;
  bool has_backward = false;
  bool updates = false;        // as opposed to only returning gradients
  bool is_applied = false;     // its gradients have been seen to go into an update
  bool is_watched = false;     // its results have their roles
  bool is_calm = false;        // its latest call was ordinary, so the next needs no Python
  bool is_repeatable = false;  // it can be run again with no effect
  bool clips_per_tensor = false;

  std::optional<std::size_t> loss;
  Slot first{};
  std::vector<Slot> trained;  // the weights and the optimizer's state, or the gradients
  std::vector<Slot> gradients;
  std::vector<Slot> lasting;    // a bad value in one of these is still there after any number of steps
  std::vector<Slot> transient;  // these are read after every call
  std::vector<Slot> clipped;    // these show whether a clip has wiped the gradients
  std::vector<Slot> guarded;    // and these whether a guard has dropped the update
  std::vector<std::optional<std::size_t>> replaced_by;  // for each argument, the result that takes its place
  nb::object history;

  std::int64_t calls = 0;
  std::int64_t last_update = 0;  // the ordinal of the latest call that is known not to have dropped its update

  nb::object newest;                 // a weak reference to the first result of its latest call
  std::vector<PyObject*> constants;  // the identities of that call's arguments
  std::vector<HostCopy> host_copies;
};

// A sampler rejects so many proposals in a row in the ordinary way.
inline constexpr std::int64_t kFewDropped = 32;

// Holds a few values of an array, from which most steps show that they have changed it.
struct Sample {
  std::array<double, 8> values;
  DType type;
  bool is_single;
};

// Holds the leaves of a call's arguments and results, and none of the program's containers, which may change.
struct Call {
  // Takes the arguments apart. `statics` maps the position or the name of each static one to its value.
  Call(nb::object function, nb::handle args, nb::handle kwargs, nb::object statics);

  // Copies the arguments whose memory the program may change or close, and notes where the call is made.
  void keep();
  void set_results(nb::object leaves);
  // Lets go of the weights that nothing else refers to. The call has been checked, and is kept only for its identities.
  void release_unused_weights();

  // Notes that no guard has dropped this call's update.
  void note_update() const { step->last_update = std::max(step->last_update, ordinal); }
  // Returns how many calls right before this one have dropped their updates, or nothing if they are not few.
  [[nodiscard]] std::optional<std::int64_t> few_dropped() const {
    const std::int64_t count = std::max<std::int64_t>(ordinal - step->last_update - 1, 0);
    return count <= kFewDropped ? std::optional(count) : std::nullopt;
  }

  [[nodiscard]] bool has_lost_arguments() const;
  [[nodiscard]] bool takes(PyObject* array) const;
  // Returns whether this call's state is all that an earlier call of the same step returned.
  [[nodiscard]] bool continues(const Call& earlier) const;
  // Returns whether a later call was given the same weights. NumPy's never count, as they change in place.
  [[nodiscard]] bool shares_weights_with(const Call& later) const;
  // Returns whether a later call was given some of this one's gradients, and some of their weights.
  [[nodiscard]] bool hands_gradients_to(const Call& later) const;

  nb::object function, statics, structure;
  // Lists, in which a copy or a recomputed array may come to stand for the original.
  nb::object arguments, results;
  std::vector<PyObject*> given, made;  // the originals' identities
  nb::object originals;                // keeps those from being reused, once Python has put other arrays in their place
  std::vector<std::size_t> donated;

  nb::object owner;  // of `step`
  Step* step = nullptr;
  nb::object jaxpr, notes;
  Stack stack;
  std::int64_t ordinal = 0;  // among the calls of its step, from 1
  std::int64_t number = 0;   // of the updates before it
  nb::object newest;         // a weak reference to one of the weights that the latest update made
  bool is_new = false;       // it trains other weights than the thread's latest update made
  bool is_whole = true;      // no argument was lost to donation
  bool is_repeatable = false;

  // The queue's.
  std::uint64_t serial = 0;
  std::uint64_t successor = 0;  // the serial of the call that continues it
  std::size_t bytes = 0;        // that keeping it takes
  bool is_done = false, is_read = false;
  std::optional<double> loss;
  std::vector<Sample> samples;  // of `clipped` and `guarded`, taken before they were donated
};

using CallPointer = std::shared_ptr<Call>;

// Notes the arrays of `jax.device_put` that share the memory of what it was given, or one that borrows in any case.
void note_borrowers(nb::handle made, nb::handle given);
void note_borrower(nb::handle array);

}  // namespace firstfault::python::jax
