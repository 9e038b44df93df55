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
#include "tape/context.h"
#include "tape/entries.h"
#include "tape/snapshot.h"

namespace firstfault::python {

// Describes one call that the tape is to run.
struct Invocation {
  Kind kind;
  PyObject* run;      // what to call
  PyObject* subject;  // what to remember: the module, the function or the autograd class
  PyObject* args;
  PyObject* kwargs;                   // may be null
  std::optional<bool> other_modes{};  // whether the program has function modes of its own, if the caller knows
  PyObject* models = nullptr;         // for a compiled function, a list of the modules that it is known to use
  bool holds_borrowed = false;        // the subject keeps borrowed memory alive
};

// Runs, remembers and checks the outermost calls of one thread.
class Tape {
 public:
  Tape(Context& context, nb::object mode) : context_(context), mode_(std::move(mode)) {}

  // Returns the calling thread's tape, made on first use. Null inside a taped call, and wherever taping is off.
  static Tape* outermost();
  static void set_context(Context* context);
  static Context* context();

  // Runs and tapes a call. Returns a new reference, or null with the Python error set. Our own failures never stop it.
  PyObject* call(const Invocation& call);

  // Turn taping and the function mode off, and on again: for modules, optimizers and loaders.
  void pause();
  void resume();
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

  // Does the work of torch.overrides.handle_torch_function if the tape's mode is on top, and otherwise returns nothing.
  std::optional<nb::object> call_from_python(PyObject* function, PyObject* args, PyObject* kwargs);

  // An optimizer's state can overflow slowly, as a sum, so every so many steps are left to the hooks.
  static constexpr std::int64_t kStatePeriod = 256;
  // Runs and checks an optimizer's step. `args` begins with the optimizer.
  nb::object step(nb::handle run, const nb::tuple& args, const nb::dict& kwargs);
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
  struct Pending {
    std::shared_ptr<Entry> entry;
    std::vector<nb::object> inputs;
    std::vector<nb::object> outputs;
    nb::object watcher;      // (Buffers, what the hooks know them by), or None
    bool observable = true;  // by the program's own modes or tensor subclasses
    std::int64_t held = 0;
    bool updates_parameter = false;
    std::vector<nb::object> watchers;  // of a compiled function's models
    int backward_passes = 0;           // that it has made
    bool put_off = false;              // the check of what it writes
  };

  template <class Body>
  bool safely(Body body);
  void turn_off(nb::handle error);

  static Tape* of_this_thread();
  void begin_compiled(const Invocation& call, Pending& pending);

  // capture.cpp
  void capture(const Invocation& call, Pending& pending);
  Argument describe(PyObject* tensor, bool enclosed, Pending& pending);
  void commit(Pending& pending);
  void assign_outputs(Pending& pending, PyObject* result);

  std::optional<std::vector<nb::object>> begin_ordinary_step(PyObject* optimizer);

  // checks.cpp
  [[nodiscard]] bool reads_finite_number(const Invocation& call, unsigned traits) const;
  void check_before(const Invocation& call, Pending& pending);
  void check_after(const Invocation& call, Pending& pending, PyObject* result);
  void before_write(Pending& pending);
  void before_backward(Pending& pending);
  void before_module(const Invocation& call, Pending& pending);
  nb::object keep_buffers(PyObject* module, bool training);
  static void check_buffers(nb::handle watcher, const Pending& pending);
  void after_backward(Pending& pending);
  void after_reading(Pending& pending, PyObject* result);
  void after_exposure(Pending& pending);
  void note_origins(const Pending& pending, PyObject* result);
  bool any_bad(const std::vector<nb::object>& tensors, bool allow_negative_infinity);

  // overflows.cpp
  void before_gradient_arithmetic(const Invocation& call, Pending& pending);
  void after_gradient_arithmetic(Pending& pending);
  void note_hook(const Invocation& call);
  void check_hooked_gradients();

  Context& context_;
  nb::object mode_;
  Entries entries_;
  WeakMap watchers_;  // module -> what checks its buffers, or None
  int depth_ = 0;
  Pending* compiled_ = nullptr;           // the outermost call, if it is a compiled function's
  std::optional<int> mode_position_ = 0;  // where the mode goes back into the stack; nothing if it was not there
  bool mode_on_ = false;
  int backward_passes_ = 0;            // since the last update
  std::int64_t unreleased_bytes_ = 0;  // what the calls behind those passes may be holding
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
