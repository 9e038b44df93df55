// Follows TensorFlow's steps. A traced function that trains is a step by itself; eager operations are put on a tape.
// An ordinary step ends here, and the Python `Diagnoser` is called only when something is out of the ordinary.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tensorflow/tape.h"

namespace firstfault::python::tensorflow {

// Says how an operation is to be taped and replayed.
enum class Effect : std::uint8_t {
  none,
  root,     // none, but a norm ends in it
  reads,    // a variable
  gathers,  // reads some rows of one
  writes,
  assigns,  // replaces a variable's value by its operand
  foreign,  // running it again would change the program, or give other results
};

// Holds one thread's open tape.
struct Thread {
  nb::object tape = nb::none();  // while eager operations are taped
  bool busy = false;             // it is running code of ours, or a function that is being taped
  bool is_paused = false;        // another integration watches what this thread does
  bool is_listening = false;     // TensorFlow tells of each of its operations
};

// Describes a traced function, and sorts the variables among its arguments by their roles.
struct State {
  std::vector<std::pair<std::size_t, std::int64_t>> resources;  // the position and the id of each handle
  std::vector<VariableRef> kept, written;
  std::shared_ptr<const std::vector<VariableRef>> sources;
  std::size_t tables = 0;  // so many of the first of `written` are written by rows, which `rows(args)` lists
  nb::object rows;
  VariableRef rate, loss_scale, total, count;  // the last two keep the mean loss
  std::optional<std::size_t> loss;             // among the results
  bool trains = false, has_norm = false, is_guarded = false;
  bool is_roomy = true;    // there is room for a copy of what it writes
  bool has_alias = false;  // it may write a variable through a handle that is not the variable's own
};

// Describes a call of a traced function that is under way.
struct Call {
  nb::object thread, function, state, tape;  // the tape is None if the call is not on one
  std::vector<Write> writes;
};

// Lists what the watcher needs from Python.
struct Helpers {
  nb::object known;      // maps the id of a handle to its Variable
  nb::object tape_type;  // the Python class of a Tape
  nb::object classify;   // gives an operation's Effect, and the position of its rows' indices or None
  nb::object no_tape_is_open;
  nb::object loop_variables, notes, fault_type;
};

// Receives the hooks' events, cuts them into steps, and checks each write. The Python subclass has `session`,
// `diagnoser`, and methods for what is rare.
class Watcher {
 public:
  explicit Watcher(Helpers helpers);

  // Returns the calling thread's state, as a Python object.
  nb::object thread();

  // Calls `action`, unless the thread is in code of ours already. If it fails, the watching ends.
  template <class Action>
  void guarded(Thread& thread, Action&& action) {
    if (thread.busy || is_off) return;
    thread.busy = true;
    const std::unique_ptr<Thread, decltype([](Thread* left) { left->busy = false; })> leaving(&thread);
    try {
      std::forward<Action>(action)();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception) || error.matches(helpers_.fault_type)) throw;
      fail(error.value());
    } catch (const std::exception& error) {
      fail(nb::handle(PyExc_RuntimeError)(error.what()));
    }
  }

  // Each of these is a hook's, and guards itself.
  void on_handle(nb::handle variable, nb::handle handle);
  void on_operation(nb::handle kind, nb::handle inputs, nb::handle attrs, nb::handle outputs);
  void on_gradient_tape();
  void before_gradient(nb::handle targets, nb::handle sources);
  std::optional<Call> before_call(nb::handle function, const nb::tuple& args);
  void after_call(Call& call, nb::handle graph, const nb::tuple& args, nb::handle outputs);
  void failed_call(Call& call, nb::handle graph, const nb::tuple& args, nb::handle error);

  void add_entry(Tape& tape, nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs, nb::handle scope);
  // Counts a finished step, and adds its losses to the history. It has a `state` if it was one call.
  void close(nb::handle taped, const State* state);
  // Closes the thread's tape, and stops taping its operations.
  void end_step(Thread& thread);
  void release(Thread& thread);
  void forget_all() const;

  bool is_off = false;
  nb::object own = nb::none();       // copies a tensor if it borrows its memory, once any does
  nb::object on_close = nb::none();  // is given each finished tape, which is then neither counted nor recorded

 private:
  nb::object self() { return nb::find(this); }
  nb::object diagnoser() { return FIRSTFAULT_ATTR(self(), "diagnoser"); }
  void fail(nb::handle error);
  [[nodiscard]] VariableRef variable_of(nb::handle handle) const;
  void forget_among(Tensors tensors) const;
  [[nodiscard]] bool no_tape_is_open() const;
  nb::object progress_of(const VariableRef& first);

  nb::object new_tape();
  void insist();
  void begin(Thread& thread);
  void close_open_tape(Thread& thread);
  void bound(Thread& thread, const Tape& tape);
  nb::object tape_for(Thread& thread, const State& state);
  void operation(Thread& thread, nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs);
  void eager_write(nb::handle taped, Tensors inputs, bool assigns, nb::handle rows_at);
  void check(nb::handle taped, std::span<const Write> writes);
  bool has_stillness_changed(const Tape& tape);
  void record_losses(nb::handle taped, const State* state);

  Helpers helpers_;
  nb::object local_, log_ = nb::none();
  nb::dict effects_;
};

}  // namespace firstfault::python::tensorflow
