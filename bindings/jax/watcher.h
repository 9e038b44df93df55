// Follows the calls of jitted functions. An ordinary step runs no Python of ours.
#pragma once

#include "firstfault/event_log.h"
#include "jax/forms.h"
#include "jax/queue.h"

namespace firstfault::python::jax {

// Counts the steps and queues them. Python's `Watcher` derives from it, and is called for whatever is not ordinary.
class Watcher {
 public:
  Watcher(nb::object session, nb::object handler) : session_(std::move(session)), handler_(std::move(handler)) {}

  // Calls a jitted function for the program, as `tp_call` does. `self` is the Python object of this watcher.
  PyObject* call(nb::handle self, nb::handle function, Forms& forms, PyObject* args, PyObject* kwargs);
  // Clears the oldest calls of a thread's queue, as `Queue::clear` does, and adds them to their histories.
  bool clear(nb::handle self, Queue& queue, std::size_t count, nb::handle substitutes);
  // Returns whether a file that this thread opens is the program's, and some thread may have unchecked steps.
  [[nodiscard]] bool is_check_due() const;

  // Say whether this thread is checking the steps of another. Its own calls are then not watched.
  static bool is_borrowing();
  static void set_borrowing(bool value);

  // Notes that JAX has found no compiled code for a call. Returns whether that is a watched one.
  static bool note_miss();

  nb::object threads = nb::dict();  // from a thread's identifier to its `Queue`
  std::int64_t steps = 0;
  std::int64_t logged = 0;  // the steps that are in the event log
  bool has_updated = false;
  bool is_off = false;

 private:
  // Holds what is known of one call of a jitted function, from before it until after it.
  struct Visit {
    nb::handle self, function, args, kwargs;
    Forms& forms;
    nb::object thread;  // the owner of `queue`
    Queue* queue = nullptr;
    CallPointer call;
    FormPointer form;
    bool follows_gradients = false;
    bool is_troubled = false;  // a call in the queue is not ordinary

    ~Visit();
    // Marks the thread as busy until the call is over, so that nothing inside it is watched.
    void enter(nb::object state);
    [[nodiscard]] bool matters() const;
  };

  [[nodiscard]] nb::object this_thread() const;
  [[nodiscard]] bool is_calm(const Visit& visit) const;
  void before(Visit& visit);
  void before_donation(Visit& visit);
  void after(Visit& visit, nb::object& result, bool has_missed);
  Step* step_of(Visit& visit, nb::handle results);
  void count(Queue& queue, const CallPointer& call);
  void note_cleared(nb::handle self, Queue& queue);
  void begin_training(Queue& queue, const Call& call);

  nb::object session_, handler_;
  nb::object log_;  // an EventLogWriter, from the first step on
};

}  // namespace firstfault::python::jax
