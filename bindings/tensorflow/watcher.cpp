// Cuts the hooks' events into steps, and puts them on tapes. checks.cpp has the rest of the Watcher.
#include "tensorflow/watcher.h"

#include <frameobject.h>

#include <algorithm>
#include <array>

namespace firstfault::python::tensorflow {
namespace {

// A tape is dropped once so many entries, or values from outside, have gathered since a parameter was written.
constexpr std::size_t kMostEntries = 50'000, kMostAfterUpdate = 5'000;
constexpr std::int64_t kMostValues = 64 << 20;

// Gives the items of a list or a tuple, or none for None.
class Items {
 public:
  explicit Items(nb::handle sequence) {
    if (sequence.is_none()) return;
    owner_ = nb::steal(PySequence_Fast(sequence.ptr(), "expected a sequence of tensors"));
    if (!owner_.is_valid()) throw nb::python_error();
    items_ = {PySequence_Fast_ITEMS(owner_.ptr()), static_cast<std::size_t>(PySequence_Fast_GET_SIZE(owner_.ptr()))};
  }
  [[nodiscard]] Tensors get() const { return items_; }

 private:
  nb::object owner_;
  Tensors items_;
};

Thread& thread_in(nb::handle object) { return *nb::inst_ptr<Thread>(object); }
Tape& tape_in(nb::handle object) { return *nb::inst_ptr<Tape>(object); }

// Returns whether a variable's handle is being asked for by a method of its own that only reads.
bool is_asked_by_reader() {
  PyFrameObject* frame = PyEval_GetFrame();
  if (frame == nullptr) return false;
  const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  PyObject* name = reinterpret_cast<PyCodeObject*>(code.ptr())->co_name;
  return std::ranges::any_of(std::array{"sparse_read", "gather_nd", "device", "read_and_set_handle"},
                             [&](const char* reader) { return PyUnicode_CompareWithASCIIString(name, reader) == 0; });
}

Loss loss_in(nb::handle tensor, std::shared_ptr<const std::vector<VariableRef>> sources) {
  const Stats stats = Tensor::of(tensor).stats();
  return {id_of(tensor), stats.count == 1 ? stats.max : Loss().value, stats.bad(), std::move(sources)};
}

// Recovers a call's loss from the running mean that it has added to, as Keras returns only that.
std::optional<Loss> tracked_loss(Tape& tape, const State& state, std::span<const Write> writes) {
  const auto written = [&](const VariableRef& variable) {
    const auto found =
        std::ranges::find(writes, variable.get(), [](const Write& write) { return write.variable.get(); });
    return found != writes.end() && tape.has_kept(variable.get()) ? found->stats : std::nullopt;
  };
  const std::optional<Stats> total = written(state.total), count = written(state.count);
  if (!total || !count) return std::nullopt;
  Value& total_before = *tape.use(state.total).before;
  const double added = count->max - tape.use(state.count).before->tensor().number();
  if (!(added > 0) || total_before.stats().bad()) return std::nullopt;
  return Loss{std::nullopt, (total->max - total_before.tensor().number()) / added, total->bad(), state.sources};
}

bool fits(const State& state, Tensors args) {
  return std::ranges::all_of(state.resources, [&](const auto& resource) {
    return resource.first < args.size() && id_of(args[resource.first]) == resource.second;
  });
}

void note_call(Tape& tape, const Call& call, const State& state) {
  tape.function = call.function;
  tape.has_norm |= state.has_norm;
  tape.is_guarded |= state.is_guarded;
}

}  // namespace

Watcher::Watcher(Helpers helpers)
    : helpers_(std::move(helpers)), local_(nb::module_::import_("threading").attr("local")()) {}

nb::object Watcher::thread() {
  static PyObject* const name = PyUnicode_InternFromString("thread");
  if (PyObject* found = PyObject_GetAttr(local_.ptr(), name)) return nb::steal(found);
  PyErr_Clear();
  nb::object made = nb::cast(Thread());
  nb::setattr(local_, name, made);
  return made;
}

void Watcher::fail(nb::handle error) { self().attr("_guard").attr("fail")(error); }

VariableRef Watcher::variable_of(nb::handle handle) const {
  if (!is_resource(handle)) return {};
  PyObject* found = PyDict_GetItem(helpers_.known.ptr(), nb::int_(id_of(handle)).ptr());
  return found == nullptr ? VariableRef() : VariableRef(found);
}

void Watcher::forget_among(Tensors tensors) const {
  for (const nb::handle tensor : tensors) {
    if (const VariableRef variable = variable_of(tensor)) variable->forget();
  }
}

void Watcher::forget_all() const {
  for (const nb::handle variable : nb::borrow<nb::dict>(helpers_.known).values()) VariableRef(variable)->forget();
}

bool Watcher::no_tape_is_open() const { return helpers_.no_tape_is_open().is(Py_True); }

void Watcher::add_entry(Tape& tape, nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs,
                        nb::handle scope) {
  tape.add(kind, inputs, attrs, outputs, scope, Stack::capture(helpers_.loop_variables),
           own.is_none() ? nb::handle() : own);
}

nb::object Watcher::new_tape() {
  nb::object tape = helpers_.tape_type(FIRSTFAULT_ATTR(diagnoser(), "steps"));
  tape_in(tape).notes = FIRSTFAULT_ATTR(helpers_.notes, "current");
  return tape;
}

void Watcher::insist() {
  const nb::object session = FIRSTFAULT_ATTR(self(), "session");
  if (nb::bool_(FIRSTFAULT_ATTR(session, "stopped"))) session.attr("stop_again")();
}

void Watcher::begin(Thread& thread) {
  if (thread.is_paused) return;
  insist();
  if (!thread.tape.is_none()) {
    const Tape& tape = tape_in(thread.tape);
    const bool is_over = tape.has_update || tape.entries.size() > kMostEntries || tape.held > kMostValues;
    if (!is_over || !no_tape_is_open()) return;
    close_open_tape(thread);
  }
  thread.tape = new_tape();
  thread.is_listening = true;
  FIRSTFAULT_ATTR(self(), "_listen")(nb::find(thread));
}

void Watcher::close_open_tape(Thread& thread) {
  if (const nb::object tape = std::exchange(thread.tape, nb::none()); !tape.is_none()) close(tape, nullptr);
}

void Watcher::release(Thread& thread) {
  thread.tape = nb::none();
  if (std::exchange(thread.is_listening, false)) self().attr("_stop_listening")();
}

void Watcher::end_step(Thread& thread) {
  close_open_tape(thread);
  release(thread);
}

// Ends a tape that has grown long with no update. Training may be over, and nothing else would end it.
void Watcher::bound(Thread& thread, const Tape& tape) {
  const std::size_t most = tape.has_update ? kMostAfterUpdate : 4 * kMostEntries;
  const bool is_long = tape.entries.size() - tape.entries_at_progress > most;
  if ((is_long || tape.held - tape.held_at_progress > 4 * kMostValues) && no_tape_is_open()) end_step(thread);
}

// Every write to a variable asks for its handle first, so this is when its value is kept.
void Watcher::on_handle(nb::handle variable, nb::handle handle) {
  if (is_off || !is_tensor(handle)) return;
  VariableRef found = variable_of(handle);
  bool is_taped = false;
  try {
    if (!found) found = VariableRef(self().attr("_notice")(variable));
    if (!found) return;
    const nb::object current = thread();
    const nb::object tape = thread_in(current).tape;
    const bool is_large = !found->table_shape.empty();
    if (!tape.is_none() && (is_large || !tape_in(tape).has_kept(found.get())) && is_eager()) {
      tape_in(tape).keep({&found, 1});
      is_taped = !thread_in(current).busy;
    }
    // A table is too dear to read again, and the tape hears of any write that follows.
    if (is_large && (is_taped ? found->is_table || found->copy : is_asked_by_reader())) return;
  } catch (const nb::python_error& error) {  // it is still being made
    if (!error.matches(PyExc_Exception)) throw;
    self().attr("_log_unreadable")(error.value());
  } catch (const std::runtime_error& error) {  // it has no value yet
    self().attr("_log_unreadable")(nb::handle(PyExc_RuntimeError)(error.what()));
  }
  if (found) found->forget();
}

void Watcher::on_gradient_tape() {
  const nb::object current = thread();
  guarded(thread_in(current), [&] {
    if (is_eager()) begin(thread_in(current));
  });
}

void Watcher::before_gradient(nb::handle targets, nb::handle sources) {
  const nb::object current = thread(), taped = thread_in(current).tape;
  if (taped.is_none()) return;
  guarded(thread_in(current), [&] {
    const auto variables = std::make_shared<std::vector<VariableRef>>();
    for (const nb::handle source : sources) {
      if (VariableRef variable = variable_of(source)) variables->push_back(std::move(variable));
    }
    if (variables->empty()) return;
    for (const VariableRef& variable : *variables) variable->is_parameter = true;
    Tape& tape = tape_in(taped);
    tape.add_sources(*variables);
    for (const nb::handle target : targets) {
      if (is_tensor(target)) tape.losses.push_back(loss_in(target, variables));
    }
    if (tape.has_update) tape.note_progress();
    tape.keep(*variables);
  });
}

void Watcher::on_operation(nb::handle kind, nb::handle inputs, nb::handle attrs, nb::handle outputs) {
  const nb::object current = thread();
  Thread& thread = thread_in(current);
  if (thread.tape.is_none()) return;
  guarded(thread, [&] { operation(thread, kind, Items(inputs).get(), attrs, Items(outputs).get()); });
}

void Watcher::operation(Thread& thread, nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs) {
  nb::handle traits = PyDict_GetItem(effects_.ptr(), kind.ptr());
  if (!traits.is_valid()) {
    const nb::tuple classified(helpers_.classify(kind));
    effects_[kind] = classified;
    traits = classified;
  }
  const auto effect = static_cast<Effect>(PyLong_AsLong(PyTuple_GET_ITEM(traits.ptr(), 0)));
  if (effect == Effect::foreign) return forget_among(inputs);
  const nb::object taped = thread.tape;
  Tape& tape = tape_in(taped);
  const bool writes = effect == Effect::writes || effect == Effect::assigns;
  if (writes || effect == Effect::reads || effect == Effect::gathers) {
    for (const nb::handle input : inputs) {
      if (!is_resource(input)) continue;
      const VariableRef variable = variable_of(input);
      if (!tape.has_kept(variable.get())) return writes ? forget_among(inputs) : void();
      variable->is_table |= effect == Effect::gathers && !variable->table_shape.empty();
    }
  }
  add_entry(tape, kind, inputs, attrs, outputs, FIRSTFAULT_ATTR(thread_context(), "scope_name"));
  if (writes) {
    eager_write(taped, inputs, effect == Effect::assigns, PyTuple_GET_ITEM(traits.ptr(), 1));
  } else if (effect == Effect::root && !tape.sources.empty() && count_of(outputs[0]) == 1) {
    tape.overflowed |= Tensor::of(inputs[0]).stats().inf > 0;
  }
  bound(thread, tape);
}

void Watcher::eager_write(nb::handle taped, Tensors inputs, bool assigns, nb::handle rows_at) {
  Tape& tape = tape_in(taped);
  std::vector<Write> writes;
  for (const nb::handle input : inputs) {
    const VariableRef variable = variable_of(input);
    if (!variable) continue;
    variable->begin_write();
    Write& write = writes.emplace_back(variable, variable->version);
    if (rows_at.is_none() || variable->table_shape.empty()) continue;
    variable->is_table = true;
    write.rows = rows_in(*variable.get(), nb::make_tuple(nb::handle(inputs[nb::cast<std::size_t>(rows_at)])));
  }
  if (writes.empty()) return;
  const Use& first = tape.use(writes[0].variable);
  const bool is_loaded = assigns && tape.is_from_outside(id_of(inputs[1]));
  if (first.variable->is_parameter && is_loaded && (first.is_written || !first.is_source)) return forget_among(inputs);
  measure(writes, Reading::checked);
  check(taped, writes);
}

// Returns the tape that a call is to be on, or None.
nb::object Watcher::tape_for(Thread& thread, const State& state) {
  if (thread.is_paused) return nb::none();
  if (state.trains && !state.sources->empty() && no_tape_is_open()) {
    if (std::ranges::any_of(state.written, [](const VariableRef& variable) { return variable->is_parameter; })) {
      insist();
      end_step(thread);
      return new_tape();
    }
    begin(thread);
  }
  return thread.tape;
}

std::optional<Call> Watcher::before_call(nb::handle function, const nb::tuple& args) {
  const nb::object current = thread();
  const Items given(args);
  std::optional<Call> begun;
  bool is_followed = false;
  guarded(thread_in(current), [&] {
    if (function.is_none()) return;
    nb::object found = FIRSTFAULT_ATTR(function, "state");
    if (found.is_none() || !fits(*nb::inst_ptr<State>(found), given.get())) found = function.attr("bind")(args);
    const State& state = nb::cast<const State&>(found);
    Call call{current, nb::borrow(function), found, tape_for(thread_in(current), state), {}};
    if (!call.tape.is_none()) tape_in(call.tape).keep(state.kept);
    if (state.has_alias) forget_all();
    call.writes.reserve(state.written.size());
    for (const VariableRef& variable : state.written) {
      variable->begin_write();
      call.writes.emplace_back(variable, variable->version);
    }
    if (!call.tape.is_none() || !call.writes.empty()) begun = std::move(call);
    is_followed = true;
  });
  if (!is_followed) forget_among(given.get());
  return begun;
}

void Watcher::after_call(Call& call, nb::handle graph, const nb::tuple& args, nb::handle outputs) {
  Thread& thread = thread_in(call.thread);
  guarded(thread, [&] {
    const State& state = *nb::inst_ptr<State>(call.state);
    if (state.tables > 0) {
      const nb::object indices = state.rows(args);
      for (std::size_t at = 0; at < state.tables; ++at) {
        call.writes[at].rows = rows_in(*state.written[at].get(), nb::object(indices[at]));
      }
    }
    if (call.tape.is_none()) return measure(call.writes, Reading::tables);
    Tape& tape = tape_in(call.tape);
    const bool is_step = !call.tape.is(thread.tape);
    const Items results(outputs);
    add_entry(tape, graph, Items(args).get(), nb::none(), results.get(), nb::str(""));
    note_call(tape, call, state);
    measure(call.writes, is_step && state.is_roomy ? Reading::all : Reading::checked);
    if (state.trains) tape.add_sources(*state.sources);
    if (state.trains && !state.sources->empty()) {
      if (state.loss) {
        tape.losses.push_back(loss_in(outputs[*state.loss], state.sources));
      } else if (auto loss = tracked_loss(tape, state, call.writes)) {
        tape.losses.push_back(std::move(*loss));
      }
    }
    check(call.tape, call.writes);
    is_step ? close(call.tape, &state) : bound(thread, tape);
  });
}

// Puts a call that has raised on the tape, in case nothing catches the exception.
void Watcher::failed_call(Call& call, nb::handle graph, const nb::tuple& args, nb::handle error) {
  for (const Write& write : call.writes) write.variable->forget();
  if (call.tape.is_none() || PyErr_GivenExceptionMatches(error.ptr(), PyExc_Exception) == 0) return;
  guarded(thread_in(call.thread), [&] {
    add_entry(tape_in(call.tape), graph, Items(args).get(), nb::none(), {}, nb::str(""));
    note_call(tape_in(call.tape), call, *nb::inst_ptr<State>(call.state));
    diagnoser().attr("raised")(call.tape, error);
  });
}

}  // namespace firstfault::python::tensorflow
