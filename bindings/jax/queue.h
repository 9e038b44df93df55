// Holds one thread's steps until they have been checked, so that the thread need not wait for each.
#pragma once

#include <chrono>
#include <deque>
#include <unordered_set>

#include "jax/call.h"

namespace firstfault::python::jax {

// Lists the calls that have not been cleared, oldest first. Python's `ThreadState` derives from it.
//
// A call that donates its state destroys the results of the one before. From such a call on, the queue is a window: it
// holds one copy of the state, from which its calls can be run again, and they are cleared all together.
//
// A check may give up the GIL, and the thread that ends the session may then empty the queue.
class Queue {
 public:
  [[nodiscard]] bool is_empty() const { return calls_.empty(); }
  [[nodiscard]] std::size_t size() const { return calls_.size(); }
  [[nodiscard]] const std::deque<CallPointer>& calls() const { return calls_; }
  // Returns the latest call of this step, if it is a recent one.
  [[nodiscard]] CallPointer latest(const Step* step) const;

  void push(CallPointer call);
  // Lets go of everything, and checks the next steps one by one.
  void reset();

  // These return false if a call is out of the ordinary. It and all the others then stay in the queue.
  // Clears the oldest calls, and moves them to `cleared`.
  [[nodiscard]] bool clear(std::size_t count, nb::handle substitutes);
  [[nodiscard]] bool clear_all() { return clear(size(), copies); }
  // Reads the calls before the newest that are ready. It waits only if the program is too far ahead.
  [[nodiscard]] bool advance();
  // Clears the calls that would take too much memory during the next one, or the window if it has lasted long enough.
  [[nodiscard]] bool make_room();
  // Clears the calls if that needs no wait, as training may be over and the program may need the memory.
  [[nodiscard]] bool clear_if_done();
  // Gets ready for a call that donates arrays, and that is a step or is not.
  [[nodiscard]] bool before_donating_step(Call& call);
  [[nodiscard]] bool before_donation(const Call& call);

  std::vector<CallPointer> cleared;  // for the watcher to take
  nb::object copies = nb::dict();    // the window's copies of donated arrays, by the identities of those
  std::size_t run = 0;               // the ordinary calls in a row, of models that were already being trained
  bool is_shared = false;            // another thread trains too, and may take over these weights

  // The watcher's.
  bool is_busy = false;                    // it is in a check, or another integration watches the thread
  bool is_lent = false;                    // another thread is checking it, or will once it is not busy
  bool is_calm = false;                    // Python holds no step of this thread, and no recent suspect
  CallPointer last;                        // the latest step, if that returned only gradients
  nb::object newest;                       // as in `Call`
  std::optional<std::int64_t> training;    // the number, in the session's `DamageLog`, of the present run of steps
  nb::object known_damage;                 // the log's open damage, as it was when Python last saw a sound step
  std::unordered_set<PyObject*> suspects;  // a call that takes one of these arrays is for Python

 private:
  using Clock = std::chrono::steady_clock;

  CallPointer pop();
  void close_window();
  [[nodiscard]] std::size_t most_behind() const;
  [[nodiscard]] bool is_window_over() const;

  std::deque<CallPointer> calls_;
  std::uint64_t serial_ = 0;
  std::size_t read_ = 0;   // so many of the oldest calls have been read
  std::size_t bytes_ = 0;  // that the calls take
  bool is_window_ = false;
  std::vector<nb::object> copied_;  // lists of the originals, so that their identities stay theirs
  std::size_t copied_bytes_ = 0;
  Clock::time_point window_end_, next_scan_;
  bool program_deletes_ = false;          // it deletes arguments itself, which a diagnosis would need
  std::unordered_set<PyObject*> arrays_;  // of the first `indexed_` calls
  std::size_t indexed_ = 0;
};

}  // namespace firstfault::python::jax
