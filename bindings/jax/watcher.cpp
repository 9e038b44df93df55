#include "jax/watcher.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <exception>

#include "history.h"

namespace firstfault::python::jax {
namespace {

// What a call that is kept takes, apart from its arrays' values.
constexpr std::size_t kBytesPerCall = 1024, kBytesPerArray = 384;

struct Names {
  nb::object stopped = intern("stopped"), disabled = intern("disabled"), damage = intern("damage"),
             open = intern("open"), muted = intern("muted"), begin_training = intern("begin_training");
};

const Names& names() {
  static const Names& shared = *new Names;
  return shared;
}

struct Dispatch {
  int depth = 0;  // of watched calls
  std::uint64_t misses = 0;
  bool is_borrowing = false;
};

thread_local Dispatch dispatch;

// Does some work, and keeps the exception that it raises, if any.
template <class Work>
void attempt(std::optional<nb::python_error>& failure, Work work) {
  try {
    work();
  } catch (nb::python_error& error) {
    failure.emplace(std::move(error));
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    failure.emplace();
  }
}

bool stops_the_run(const nb::python_error& error) {
  return !error.matches(PyExc_Exception) || error.matches(PyExc_SystemExit) ||
         error.matches(nb::module_::import_("firstfault._base.errors").attr("Fault"));
}

// Returns once no other thread is checking this queue. A thread that is busy goes on, as the other is waiting for it.
void wait_for_return(nb::handle thread) {
  const Queue* queue = nb::inst_ptr<Queue>(thread);
  while (queue->is_lent && !queue->is_busy) thread.attr("wait_for_return")();
}

nb::object weak_reference(PyObject* array) { return checked(PyWeakref_NewRef(array, nullptr)); }

void measure(Form& form, const Call& call) {
  const Jax& jax = Jax::shared();
  form.argument_bytes.resize(call.given.size());
  for (std::size_t at = 0; at < call.given.size(); ++at) {
    form.argument_bytes[at] = std::max(form.argument_bytes[at], jax.bytes_of(item(call.arguments, at)));
  }
  std::vector<bool> is_state(call.made.size());
  for (const auto& result : call.step->replaced_by) {
    if (result) is_state[*result] = true;
  }
  std::size_t bytes = 0;
  for (std::size_t at = 0; at < call.made.size(); ++at) bytes += is_state[at] ? 0 : jax.bytes_of(call.made[at]);
  form.result_bytes = std::max(form.result_bytes, bytes);
}

// Returns the memory that a call keeps alive, and that the program or an earlier call would not.
std::size_t bytes_kept(const Form& form, const Call& call) {
  std::size_t bytes = kBytesPerCall + kBytesPerArray * call.made.size() + form.result_bytes;
  auto donated = call.donated.begin();
  for (std::size_t at = 0; at < call.given.size(); ++at) {
    const bool is_donated = donated != call.donated.end() && *donated == at;
    donated += is_donated ? 1 : 0;
    const bool is_copied = item(call.arguments, at) != call.given[at];
    const bool is_constant = !call.step->replaced_by[at] && call.step->constants[at] == call.given[at];
    if (!is_donated && !is_copied && !is_constant) bytes += form.argument_bytes[at];
  }
  return bytes;
}

}  // namespace

bool Watcher::note_miss() {
  ++dispatch.misses;
  return dispatch.depth > 0;
}

bool Watcher::is_borrowing() { return dispatch.is_borrowing; }

void Watcher::set_borrowing(bool value) { dispatch.is_borrowing = value; }

bool Watcher::Visit::matters() const {
  const Step* step = form->known_step();
  return !form->step.is_valid() || (step != nullptr && !form->is_refused && (step->has_backward || follows_gradients));
}

void Watcher::Visit::enter(nb::object state) {
  wait_for_return(state);
  thread = std::move(state);
  queue = nb::inst_ptr<Queue>(thread);
  queue->is_busy = true;
}

Watcher::Visit::~Visit() {
  if (queue != nullptr) queue->is_busy = false;
}

nb::object Watcher::this_thread() const {
  return nb::borrow(PyDict_GetItem(threads.ptr(), checked(PyLong_FromUnsignedLong(PyThread_get_thread_ident())).ptr()));
}

bool Watcher::is_check_due() const {
  const nb::object own = this_thread();
  if (is_borrowing() || (own.is_valid() && nb::inst_ptr<Queue>(own)->is_busy)) return false;
  for (const auto [ident, thread] : nb::borrow<nb::dict>(threads)) {
    const Queue* queue = nb::inst_ptr<Queue>(thread);
    if (!queue->is_empty() || !queue->is_calm || queue->is_busy || queue->is_lent) return true;
  }
  return false;
}

PyObject* Watcher::call(nb::handle self, nb::handle function, Forms& forms, PyObject* args, PyObject* kwargs) {
  if (!Jax::shared().runs_compiled() || is_borrowing()) return PyObject_Call(function.ptr(), args, kwargs);
  nb::object thread = this_thread();
  if (thread.is_valid() && nb::inst_ptr<Queue>(thread)->is_lent) {
    wait_for_return(thread);
    thread = this_thread();
  }
  const bool has_stopped = is_true(attribute(session_, names().stopped));
  if (has_stopped) session_.attr("stop_again")();
  const bool is_passed = is_off || has_stopped || (thread.is_valid() && nb::inst_ptr<Queue>(thread)->is_busy);
  Visit visit{self, function, args, kwargs, forms, {}, nullptr, {}, {}};
  if (!is_passed && thread.is_valid()) visit.enter(std::move(thread));

  std::optional<nb::python_error> failure;
  if (!is_passed) attempt(failure, [&] { before(visit); });
  if (failure && stops_the_run(*failure)) throw std::move(*failure);
  Dispatch& state = dispatch;
  const std::uint64_t misses = state.misses;
  ++state.depth;
  nb::object result = nb::steal(PyObject_Call(function.ptr(), args, kwargs));
  --state.depth;
  // If JAX has raised too, the arguments are most likely wrong, and the failure before it was none of ours.
  if (!result.is_valid() || is_passed) return result.release().ptr();
  if (!failure) attempt(failure, [&] { after(visit, result, state.misses != misses); });
  if (failure && stops_the_run(*failure)) throw std::move(*failure);
  if (failure) self.attr("guard").attr("fail")(failure->value());
  return result.release().ptr();
}

// Returns whether an ordinary call may be cleared here, with no Python.
bool Watcher::is_calm(const Visit& visit) const {
  const Queue* queue = visit.queue;
  if (queue == nullptr || !queue->is_calm || visit.is_troubled) return false;
  const nb::object damage = attribute(session_, names().damage);
  const nb::object open = attribute(damage, names().open);
  if ((!open.is(queue->known_damage) && is_true(open)) || is_true(attribute(damage, names().muted))) return false;
  const auto is_suspect = [&](PyObject* array) { return queue->suspects.contains(array); };
  return queue->suspects.empty() || !visit.call || std::ranges::none_of(visit.call->given, is_suspect);
}

void Watcher::before(Visit& visit) {
  Queue* queue = visit.queue;
  Forms& forms = visit.forms;
  const bool needs_form = forms.donates() || forms.may_train();
  const bool may_follow = queue != nullptr && queue->last;
  if (needs_form || may_follow) {
    visit.call = forms.take_apart(visit.function, visit.args, visit.kwargs);
    visit.follows_gradients = may_follow && queue->last->hands_gradients_to(*visit.call);
  }
  if (needs_form || visit.follows_gradients) {
    visit.form = forms.sole(*visit.call);
    if (!visit.form) visit.form = forms.find(*visit.call);
    for (const std::size_t at : visit.form->donated) {
      if (Jax::shared().is_array(visit.call->given[at])) visit.call->donated.push_back(at);
    }
  }
  const bool matters = visit.form && visit.matters();
  if (visit.form && !visit.call->donated.empty() && !is_true(attribute(handler_, names().disabled))) {
    return before_donation(visit);
  }
  if (queue == nullptr || (queue->is_calm && queue->is_empty())) return;
  if (is_calm(visit)) {
    visit.is_troubled = !(matters ? queue->make_room() : queue->clear_if_done());
    note_cleared(visit.self, *queue);
  }
  if (!matters && !is_calm(visit)) visit.self.attr("between_steps")(visit.thread);
}

void Watcher::before_donation(Visit& visit) {
  Call& call = *visit.call;
  const bool matters = visit.matters();
  if (visit.queue == nullptr && !matters) return;
  if (visit.queue == nullptr) visit.enter(visit.self.attr("own_thread")(visit.call));
  Queue* queue = visit.queue;
  if (Step* step = visit.form->known_step(); is_calm(visit) && (!matters || (step != nullptr && step->is_calm))) {
    if (matters) call.step = step;
    const bool is_ready =
        matters ? Jax::shared().is_on_host(call.given[step->first.argument]) && queue->before_donating_step(call)
                : queue->before_donation(call);
    note_cleared(visit.self, *queue);
    if (is_ready) return;
  }
  visit.is_troubled = true;
  visit.self.attr("before_donation")(visit.thread, visit.call, visit.form->step_or_none(), matters);
}

// Returns the step that a call has made, if it is to be watched. Python learns it at the first call of its form.
Step* Watcher::step_of(Visit& visit, nb::handle results) {
  Form& form = *visit.form;
  const Step* step = form.known_step();
  const bool is_known =
      step != nullptr && step->is_watched && step->result_count == nb::len(results) && !referent(step->jaxpr).is_none();
  if (is_known) return form.known_step();
  const nb::object kwargs = visit.kwargs.is_valid() ? nb::borrow(visit.kwargs) : nb::dict();
  const CallPointer gradients = visit.follows_gradients ? visit.queue->last : nullptr;
  form.step =
      visit.self.attr("learn")(form.step_or_none(), visit.call, nb::make_tuple(visit.args, kwargs), results, gradients);
  Step* learnt = form.known_step();
  form.is_due = form.is_refused = false;
  if (!visit.matters()) return nullptr;
  form.is_refused = !learnt->is_watched;
  return form.is_refused ? nullptr : learnt;
}

void Watcher::after(Visit& visit, nb::object& result, bool has_missed) {
  const bool has_changed = visit.forms.has_changed(visit.function, has_missed);
  if (has_changed) {
    if (!visit.call) visit.call = visit.forms.take_apart(visit.function, visit.args, visit.kwargs);
    visit.form = visit.forms.find(*visit.call);
  }
  if (!visit.form || !(visit.matters() || visit.form->is_due)) return;
  auto [results, structure] = Jax::shared().flatten(result);
  Step* step = step_of(visit, results);
  if (step == nullptr || is_off) return;
  if (visit.queue == nullptr) visit.enter(visit.self.attr("own_thread")(visit.call));

  Queue& queue = *visit.queue;
  Call& call = *visit.call;
  Form& form = *visit.form;
  if (visit.follows_gradients) queue.last->step->is_applied = true;
  if (call.step != step) call.samples.clear();
  call.owner = form.step;
  call.step = step;
  call.jaxpr = referent(step->jaxpr);
  call.set_results(std::move(results));
  count(queue, visit.call);
  if (has_changed || form.argument_bytes.empty()) measure(form, call);
  call.keep();
  if (is_true(attribute(handler_, names().disabled))) {
    queue.reset();
    return begin_training(queue, call);
  }
  call.bytes += bytes_kept(form, call);
  step->constants = call.given;
  queue.push(visit.call);
  if (is_calm(visit) && step->is_calm && Jax::shared().is_on_host(call.made[step->first.result])) {
    const bool is_ordinary = queue.advance();
    note_cleared(visit.self, queue);
    if (is_ordinary) return;
  }
  if (is_true(visit.self.attr("after_step")(visit.thread))) {
    result = visit.self.attr("undone")(visit.call, structure);
  }
}

// Numbers the call, and logs its step. Gradients alone count once the weights are seen to have changed.
void Watcher::count(Queue& queue, const CallPointer& call) {
  Step& step = *call->step;
  const CallPointer last = std::exchange(queue.last, step.updates ? nullptr : call);
  const bool is_repeat = last && last->step == &step && last->shares_weights_with(*call);
  has_updated |= step.updates;
  call->ordinal = ++step.calls;
  if (!step.has_backward) {
    call->number = std::max<std::int64_t>(steps - 1, 0);
  } else {
    call->number = is_repeat ? last->number : steps++;  // gradients that are accumulated make one update
  }
  if ((step.updates || (last && !is_repeat)) && steps > logged) {
    if (!log_.is_valid() || log_.is_none()) log_ = session_.attr("record")("jax");
    if (!log_.is_none()) nb::inst_ptr<EventLogWriter>(log_)->counters().steps += steps - std::exchange(logged, steps);
  }
  if (step.updates) {
    call->is_new = queue.newest.is_valid() && !call->takes(referent(queue.newest).ptr());
    // The first steps of another model are checked one by one, so that a fault is met where the program then is.
    if (call->is_new && !(step.newest.is_valid() && call->takes(referent(step.newest).ptr()))) queue.run = 0;
    step.newest = queue.newest = weak_reference(call->made[step.first.result]);
  }
  call->newest = queue.newest;
}

void Watcher::begin_training(Queue& queue, const Call& call) {
  if (!call.is_new && queue.training) return;
  const nb::object damage = attribute(session_, names().damage);
  queue.training = nb::cast<std::int64_t>(attribute(damage, names().begin_training)(Stack(call.stack)));
}

void Watcher::note_cleared(nb::handle self, Queue& queue) {
  if (queue.cleared.empty()) return;
  for (const CallPointer& call : std::exchange(queue.cleared, {})) {
    begin_training(queue, *call);
    auto& history = *nb::inst_ptr<StepHistory>(call->step->history);
    if (call->loss && history.add({.step = call->number, .loss = *call->loss}, {})) self.attr("blow_up")(call);
    if (call == queue.last) call->release_unused_weights();
  }
}

bool Watcher::clear(nb::handle self, Queue& queue, std::size_t count, nb::handle substitutes) {
  const auto is_calm = [](const CallPointer& call) { return call->step->is_calm; };
  count = std::min(count, queue.size());
  const auto oldest = queue.calls().begin();
  if (!std::all_of(oldest, oldest + static_cast<std::ptrdiff_t>(count), is_calm)) return false;
  const bool is_ordinary = queue.clear(count, substitutes);
  note_cleared(self, queue);
  return is_ordinary;
}

}  // namespace firstfault::python::jax
