// Defines one thread's tape: it runs each outermost call, remembers enough to run it again, and makes the cheap checks.
// Whatever a check finds goes to the integration's `hooks`, which decide whether it is a fault.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "history.h"
#include "tape/buffers.h"
#include "tape/conditions.h"
#include "tape/context.h"
#include "tape/entries.h"
#include "tape/snapshot.h"

namespace firstfault::python {

// Runs, remembers and checks the outermost calls of one thread.
class Tape {
 public:
  // Makes the tape of the calling thread.
  explicit Tape(Context& context)
      : context_(context), conditions_(context.torch, context.integration.attr("conditions")) {
    ++listening_;
  }
  ~Tape() { listening_ -= depth_ == 0 ? 1 : 0; }
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Returns false if every thread's tape is inside a call. It costs less than finding this thread's.
  static bool is_any_listening() { return listening_ > 0; }

  // Returns the calling thread's tape, made on first use. Null inside a taped call, and wherever taping is off.
  static Tape* outermost();
  // Does the same, but makes no tape.
  static Tape* attached() {
    Tape* tape = thread_tape_;
    return tape != nullptr && tape->depth_ == 0 && tape->context_.enabled ? tape : nullptr;
  }
  // Does the same for a call of a function. A function mode of the program's goes first, and calls the function again.
  static Tape* for_function() {
    Tape* tape = attached();
    return tape == nullptr || tape->context_.torch.is_unobserved() || tape->context_.torch.has_function_mode() ? nullptr
                                                                                                               : tape;
  }
  static void set_context(Context* context);
  static Context* context();

  // Tapes a call, which `run()` makes. Both return a new reference, or null with the Python error set. Our own failures
  // never stop the call.
  template <class Run>
  PyObject* call(const Invocation& call, const Run& run) {
    Pending pending(*this);
    return end(call, pending, begin(call, pending) ? run() : nullptr);
  }
  // Does the same for a Python callable. It fills in the invocation's arguments.
  PyObject* call(Invocation call, PyObject* run, PyObject* args, PyObject* kwargs);

  // Turn taping off, and on again: for modules, optimizers and loaders.
  void pause() { listening_ -= depth_++ == 0 ? 1 : 0; }
  void resume() { listening_ += --depth_ == 0 ? 1 : 0; }
  // Forgets every call.
  void clear();
  void close();
  // Gives up the entry of the module that is running, and tapes the calls that it makes from here on: a module that
  // trains inside its own `forward` is a program. Returns null if the calling thread is not directly inside a module's
  // call.
  static Tape* surface();

  // Returns the tape if the calling thread is directly inside a compiled function, and otherwise null.
  static Tape* in_compiled_call();
  // Tapes a backward pass that it makes. `args` begins with the losses, and `run` takes the place of `function`.
  nb::object backward_inside(nb::handle run, nb::handle function, const nb::tuple& args, const nb::dict& kwargs);

  // Notes that the thread's outermost call has computed gradients with torch.func, and may return them.
  static void note_differentiation();

  // Runs and checks an optimizer's step. `args` begins with the optimizer.
  nb::object step(nb::handle run, const nb::tuple& args, const nb::dict& kwargs);
  // Runs and checks PyTorch's `clip_grad_norm_`, while the tape is paused. `args` are those after the parameters.
  nb::object clip(nb::handle run, const nb::list& parameters, const nb::tuple& args, const nb::dict& kwargs);
  // Adds the step to the history, and returns whether the run is blowing up.
  bool remember_step(StepHistory& history, std::span<const double> norms, nb::handle groups);
  // Ends a step: the weights have been updated, or the step was dropped.
  void updated(bool counts);
  void finish_manual_update();
  [[nodiscard]] bool updating_by_hand() const { return manual_update_; }
  void gradients_zeroed();
  void release_backward_passes();
  Entries& entries() { return entries_; }

  // Takes a snapshot, for checks that are read late.
  [[nodiscard]] TapeSnapshot snapshot() const;
  // Puts the tape back to a snapshot, for reading only. A second call returns it to the present.
  void exchange(TapeSnapshot& snapshot);
  // Supplies the numbers that the tape could not read when it met them.
  void observe(std::optional<double> loss, std::optional<double> input_scale);
  // Takes back an update that was counted, and has turned out not to have been made.
  void take_back_step(std::int64_t step);

  nb::object hooks;
  bool alert = false;       // the hooks have a suspicion, and want to hear of the next backward pass or write
  bool following = false;   // the hooks are following a bad evaluation output through every call
  bool behind = false;      // the hooks have put off checks of values on a device
  bool holding = false;     // they hold unchecked outputs, and want to hear of every call
  bool skipping = false;    // the hooks may have to undo a step
  std::int64_t resets = 0;  // times that the program has zeroed gradients
  bool gradients_written = false;
  bool stalled = false;  // since the last backward pass, an overflow has scaled gradients to zero
  bool stepping = false;
  bool scaled = false;  // the losses are a GradScaler's
  bool inputs_noted = false;
  bool fused_scaling = false;  // and it has left the optimizer to unscale the gradients, or to skip
  std::vector<double> unclipped_norms;

 private:
  // Holds a call from its beginning to its end. It borrows the tape's vectors, to save their allocation.
  struct Pending {
    explicit Pending(Tape& tape) : inputs(std::move(tape.spare_inputs_)), outputs(std::move(tape.spare_outputs_)) {}

    std::shared_ptr<Entry> entry;
    std::vector<nb::object> inputs;
    std::vector<nb::object> outputs;
    nb::object tape;     // keeps it alive, should the call end the session
    nb::object watcher;  // (Buffers, what the hooks know them by), or None
    std::int64_t held = 0;
    std::int64_t epoch = 0;            // the context's, when the call began
    std::vector<nb::object> watchers;  // of a compiled function's models
    int backward_passes = 0;           // that it has made
    bool may_run = false;              // the checks before it have not stopped the program
    bool is_ready = false;             // and they have not failed
    bool has_keywords = false;
    bool writes_few_finite = false;  // it puts a few finite values into a large tensor
    bool updates_parameter = false;
    bool put_off = false;          // the check of what it writes
    bool reads_rewritten = false;  // it is given a tensor that is written to in parts, of which no copies are kept
  };

  bool begin(const Invocation& call, Pending& pending);
  PyObject* end(const Invocation& call, Pending& pending, PyObject* result);
  void release(Pending& pending);

  template <class Body>
  bool safely(Body body);
  void turn_off(nb::handle error);

  void begin_compiled(const Invocation& call, Pending& pending);

  // capture.cpp
  void capture(const Invocation& call, Pending& pending);
  void mark_written(const Invocation& call, Pending& pending);
  void describe(PyObject* tensor, Argument& argument, bool enclosed, Pending& pending);
  void hold(PyObject* tensor, Argument& argument, Pending& pending);
  void hold_small_results(Pending& pending);
  void commit(Pending& pending);
  void assign_outputs(Pending& pending, PyObject* result);

  friend class Step;  // steps.cpp

  // checks.cpp
  [[nodiscard]] bool reads_finite_number(const Invocation& call) const;
  void check_before(const Invocation& call, Pending& pending);
  void check_after(const Invocation& call, Pending& pending, PyObject* result);
  void before_assert(const Invocation& call, Pending& pending);
  void before_backward(Pending& pending);
  void before_module(const Invocation& call, Pending& pending);
  nb::object keep_buffers(PyObject* module, bool training);
  static void check_buffers(nb::handle watcher, const Pending& pending);
  void after_backward(Pending& pending);
  void after_reading(Pending& pending, PyObject* result);
  void after_exposure(Pending& pending);
  void note_origins(const Pending& pending, PyObject* result);
  bool any_bad(const std::vector<nb::object>& tensors, bool allow_negative_infinity);

  // writes.cpp
  void before_write(const Invocation& call, Pending& pending);
  void keep_overwritten(Pending& pending, std::size_t position);
  [[nodiscard]] bool is_worth_copying(const Pending& pending, PyObject* target);
  void before_update(Pending& pending, bool declared);
  void after_update(const Invocation& call, Pending& pending);
  void begin_manual_update(bool replaces);
  bool begin_ordinary_manual_update(bool replaces);
  [[nodiscard]] std::vector<nb::object> gradients_of_leaves(std::size_t count) const;

  // overflows.cpp
  void before_gradient_arithmetic(const Invocation& call, Pending& pending);
  void after_gradient_arithmetic(Pending& pending);
  void note_hook(const Invocation& call);
  void check_hooked_gradients();

  // The reference is given up by `close`, and never by a destructor that would run without the GIL.
  static inline thread_local constinit Tape* thread_tape_ = nullptr;
  static inline constinit int listening_ = 0;
  PyObject* object_ = nullptr;

  Context& context_;
  Conditions conditions_;
  std::vector<nb::object> spare_inputs_, spare_outputs_;
  Entries entries_;
  WeakMap watchers_;  // module -> what checks its buffers, or None
  int depth_ = 0;
  Pending* compiled_ = nullptr;        // the outermost call, if it is a compiled function's
  int backward_passes_ = 0;            // since the last update
  std::int64_t unreleased_bytes_ = 0;  // what the calls behind those passes may be holding
  std::int64_t copy_allowance_ =
      2 * Entries::kBudget;         // the bytes of large tensors that may be copied for the sake of small writes
  nb::object manual_progress_;      // what the hooks know of the updates by hand, while those are ordinary
  std::int64_t replacements_ = 0;   // such updates in a row that have made new parameters
  std::vector<EntryId> uncleared_;  // the backward passes since gradients were last zeroed
  bool manual_update_ = false;
  bool manual_update_counts_ = false;
  double loss_ = Observation::kUnknown;
  double input_scale_ = Observation::kUnknown;
  InputShape input_shape_;
  bool input_measured_ = false;
  bool overflowed_ = false;      // since the last backward pass, a number computed from gradients came out infinite
  bool differentiated_ = false;  // inside the outermost call
  bool in_module_ = false;       // the outermost call is a module's, and is still running
};

// Runs our own code. Returns false, with the Python error set, only for what must reach the program: a stop or Ctrl-C.
template <class Body>
bool Tape::safely(Body body) {
  try {
    body();
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception) || error.matches(context_.fault_type)) {
      error.restore();
      return false;
    }
    // The program ran out of stack, in our frames as it happens: it will find that out for itself.
    if (!error.matches(PyExc_RecursionError)) turn_off(error.value());
  } catch (const std::exception& error) {
    turn_off(nb::handle(PyExc_RuntimeError)(error.what()));
  }
  return true;
}

}  // namespace firstfault::python
