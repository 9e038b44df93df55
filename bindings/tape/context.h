// Holds what the tapes of all threads in a process share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "firstfault/event_log.h"
#include "tape/origins.h"
#include "tape/structure.h"
#include "tape/torch_api.h"
#include "tape/weak_map.h"

namespace firstfault::python {

// Says how the tape treats a PyTorch function. The integration decides, once for each.
enum Trait : std::uint32_t {
  kIgnored = 1,
  kWrites = 2,  // it changes its first argument in place
  kMarks = 4,   // it changes only how autograd treats its first argument
  kRandom = 8,
  kAliases = 16,   // its result shares its first argument's memory
  kReadsOut = 32,  // the value leaves PyTorch
  kInspects = 64,  // the program is looking for NaN itself
  kLoss = 128,
  kBackward = 256,
  kDifferentiates = 512,  // it returns gradients
  kGetsGradient = 1024,
  kSetsGradient = 2048,
  kZeroes = 4096,
  kMoves = 8192,          // it copies or scales its values
  kAllocates = 1 << 14,   // its result is memory to be filled
  kExposes = 1 << 15,     // it gives an address, through which a kernel may read or write
  kHooks = 1 << 16,       // it adds a gradient hook
  kMultiplies = 1 << 17,  // by one of its arguments
  kDivides = 1 << 18,     // by an argument after the first
  kInverts = 1 << 19,     // it divides by its first argument
  kRaises = 1 << 20,      // its first argument to a power
  kWritesPart = 1 << 21,  // of its first argument, at some indices
  kRefusesNan = 1 << 22,  // on a GPU, NaN in its first argument fails a device-side assert
  // These say which part of its first argument an in-place call writes.
  kWritesAtSubscript = 1 << 27,
  kWritesAlongAxis = 1 << 28,    // at the indices after the axis
  kWritesAtPositions = 1 << 29,  // in row-major order
  kAdds = 1 << 30,               // a sparse operand changes only its own elements
};

// Refers to a parameter with a gradient hook, which may be a clip.
struct HookedParameter {
  nb::object parameter;   // a weak reference
  bool was_zero = false;  // its gradient, after the last backward pass
};

// Holds the settings, the counters and the caches of the tapes.
struct Context {
  explicit Context(nb::handle integration_object);

  // Returns the traits of a function that has no thunk to carry them.
  [[nodiscard]] unsigned traits_of(PyObject* function);
  // Copies the generators' state into an entry.
  void keep_random_state(Entry& entry);
  [[nodiscard]] nb::object notes() const { return nb::borrow(PyDict_GetItem(notes_globals_.ptr(), current_.ptr())); }
  void count_call();
  void count_step();

  const Torch& torch = Torch::shared();
  nb::object integration, loop_variables, fault_type;
  Placeholders placeholders;
  std::vector<Region> regions;  // of the generators that can be copied as memory
  nb::list generators;          // the others
  WeakMap batches;              // tensor -> (Batch, position)
  WeakMap histories;            // optimizer -> (StepHistory, WeightNorms)
  Origins origins;
  std::vector<HookedParameter> hooked;
  std::int64_t batch_count = 0;
  std::int64_t steps = 0;
  std::int64_t epoch = 0;  // changes whenever copies of buffers stop being those from before the current step
  bool calm = true;        // the policy and the options leave the hooks nothing to do in a healthy step
  bool enabled = false;
  bool has_optimizer = false;
  bool optimizer_stepped = false;
  bool has_backward = false;

  // Null until this process first trains, and again after a fork.
  nb::object event_log;
  Counters* counters = nullptr;

 private:
  void open_event_log();

  std::unordered_map<PyObject*, std::pair<nb::object, unsigned>> traits_;
  RandomState::Shared random_state_;
  nb::object notes_globals_, current_ = intern("current");
};

}  // namespace firstfault::python
