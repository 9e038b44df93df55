// Binds TensorFlow's per-operation and per-step path. `_integrations/tensorflow` subclasses most of these.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "tensorflow/watcher.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace tensorflow {
namespace {

std::vector<VariableRef> variables_in(nb::handle owners) {
  std::vector<VariableRef> variables;
  for (const nb::handle owner : owners) variables.emplace_back(owner);
  return variables;
}

nb::list owners_of(const std::vector<VariableRef>& variables) {
  nb::list owners;
  for (const VariableRef& variable : variables) owners.append(variable.owner());
  return owners;
}

template <class Test>
nb::list used_if(const Tape& tape, Test test) {
  nb::list owners;
  for (const Use* use : tape.uses) {
    if (test(*use)) owners.append(use->variable.owner());
  }
  return owners;
}

void bind_variable(nb::module_& module) {
  nb::class_<Value>(module, "TfValue", "A variable's value at one time.")
      .def("tensor", &Value::to_python, nb::sig("def tensor(self) -> Any"))
      .def(
          "is_unchanged", [](const Value& self, const Variable& table) { return self.is_unchanged(table.copy.get()); },
          "Return whether a table has had this value ever since, or None if its rows cannot tell.");
  nb::class_<Variable>(module, "TfVariable")
      .def(nb::init<>())
      .def_rw("key", &Variable::key)
      .def_rw("handle", &Variable::handle, nb::for_getter(nb::sig("def handle(self, /) -> Callable[[], Any]")))
      .def_rw("enum", &Variable::dtype)
      .def_rw("device_number", &Variable::device)
      .def_rw("table_shape", &Variable::table_shape)
      .def_rw("is_scalar", &Variable::is_scalar)
      .def_rw("is_float", &Variable::is_float)
      .def_rw("is_counter", &Variable::is_counter)
      .def_rw("is_loss_scale", &Variable::is_loss_scale)
      .def_rw("squares", &Variable::squares)
      .def_rw("is_parameter", &Variable::is_parameter)
      .def_prop_ro("is_followed", [](const Variable& self) { return self.copy != nullptr; })
      .def("forget", &Variable::forget, "Drop what is known of its values, as it is written unseen.")
      .def(
          "keep_table",
          [](const Variable& self) { return self.copy ? std::optional(self.copy->keep()) : std::nullopt; },
          "Return its present value if it is followed by rows, which costs nothing. That value is not unusual.");
}

void bind_tape(nb::module_& module) {
  nb::class_<Loss>(module, "TfLoss")
      .def_ro("tensor", &Loss::tensor)
      .def_ro("is_bad", &Loss::is_bad)
      .def_prop_ro("sources", [](const Loss& self) { return owners_of(*self.sources); });
  nb::class_<Tape>(module, "TfTape")
      .def(nb::init<std::int64_t>(), "number"_a)
      .def_ro("number", &Tape::number)
      .def_ro("notes", &Tape::notes, nb::sig("def notes(self, /) -> dict[str, Any]"))
      .def_ro("function", &Tape::function, nb::sig("def function(self, /) -> Any"))
      .def_ro("updates", &Tape::updates)
      .def_ro("has_update", &Tape::has_update)
      .def_ro("has_norm", &Tape::has_norm)
      .def_ro("has_loss_scale", &Tape::has_loss_scale)
      .def_rw("overflowed", &Tape::overflowed)
      .def_rw("suspects", &Tape::suspects)
      .def_rw("dropped_at", &Tape::dropped_at)
      .def_prop_ro("length", [](const Tape& self) { return self.entries.size(); })
      .def_prop_ro(
          "losses", [](const Tape& self) { return self.losses; }, nb::rv_policy::move)
      .def_prop_ro("sources", [](const Tape& self) { return owners_of(self.sources); })
      .def("clear_losses", [](Tape& self) { self.losses.clear(); })
      .def("changed_nothing", &Tape::changed_nothing)
      .def("standing_still", &Tape::standing_still)
      .def("note_progress", &Tape::note_progress)
      .def("note_written", [](Tape& self, nb::handle variable) { self.use(VariableRef(variable)).is_written = true; })
      .def("list_outside", [](const Tape& self) { return self.outside; })
      .def("list_written",
           [](const Tape& self) { return used_if(self, [](const Use& use) { return use.is_written; }); })
      .def("list_kept",
           [](const Tape& self) { return used_if(self, [](const Use& use) { return use.before != nullptr; }); })
      .def("has_kept", &Tape::has_kept, "variable"_a.none())
      .def(
          "value_before",
          [](const Tape& self, const Variable* variable) {
            if (!self.has_kept(variable)) throw nb::key_error();
            return self.find(variable)->before->to_python();
          },
          "variable"_a)
      .def(
          "stats_after",
          [](const Tape& self, const Variable* variable) {
            const Use* use = self.find(variable);
            return use == nullptr ? std::nullopt : use->after;
          },
          "variable"_a.none())
      .def(
          "entry_at",
          [](const Tape& self, std::size_t position) {
            const Entry& entry = self.entries.at(position);
            const auto first = self.ids.begin() + static_cast<std::ptrdiff_t>(entry.first_id);
            const auto middle = first + static_cast<std::ptrdiff_t>(entry.inputs);
            return nb::make_tuple(entry.kind, std::vector(first, middle), entry.attrs,
                                  std::vector(middle, middle + static_cast<std::ptrdiff_t>(entry.outputs)),
                                  Stack(entry.stack), entry.scope);
          },
          "position"_a)
      .def(
          "add_call",
          [](Tape& self, nb::handle graph, const nb::tuple& args, const Stack& stack) {
            self.add(graph, {PySequence_Fast_ITEMS(args.ptr()), args.size()}, nb::none(), {}, nb::str(""), stack, {});
          },
          "graph"_a, "args"_a, "stack"_a);
}

void bind_state(nb::module_& module) {
  nb::class_<State>(module, "TfState")
      .def(
          "__init__",
          [](State* self, std::vector<std::pair<std::size_t, std::int64_t>> resources, nb::handle kept,
             nb::handle written, nb::handle sources, std::size_t tables, nb::object rows, nb::handle rate,
             nb::handle loss_scale, nb::handle total, nb::handle count, std::optional<std::size_t> loss, bool trains,
             bool has_norm, bool is_guarded, bool is_roomy, bool has_alias) {
            if (tables > nb::len(written)) throw nb::value_error("the tables must be among the written variables");
            new (self) State{std::move(resources),
                             variables_in(kept),
                             variables_in(written),
                             std::make_shared<std::vector<VariableRef>>(variables_in(sources)),
                             tables,
                             std::move(rows),
                             VariableRef(rate),
                             VariableRef(loss_scale),
                             VariableRef(total),
                             VariableRef(count),
                             loss,
                             trains,
                             has_norm,
                             is_guarded,
                             is_roomy,
                             has_alias};
          },
          nb::kw_only(), "resources"_a, "kept"_a, "written"_a, "sources"_a, "tables"_a, "rows"_a, "rate"_a.none(),
          "loss_scale"_a.none(), "total"_a.none(), "count"_a.none(), "loss"_a.none(), "trains"_a, "has_norm"_a,
          "is_guarded"_a, "is_roomy"_a, "has_alias"_a);
  // The operations of a call that is on a tape are not taped again.
  nb::class_<Call>(module, "TfCall")
      .def("__enter__", [](const Call& self) { nb::inst_ptr<Thread>(self.thread)->busy = !self.tape.is_none(); })
      .def("__exit__", [](const Call& self, const nb::args&) { nb::inst_ptr<Thread>(self.thread)->busy = false; });
}

void bind_watcher(nb::module_& module) {
  nb::enum_<Effect>(module, "TfEffect", nb::is_arithmetic())
      .value("NONE", Effect::none)
      .value("ROOT", Effect::root)
      .value("READS", Effect::reads)
      .value("GATHERS", Effect::gathers)
      .value("WRITES", Effect::writes)
      .value("ASSIGNS", Effect::assigns)
      .value("FOREIGN", Effect::foreign);
  nb::class_<Thread>(module, "TfThread", nb::is_weak_referenceable())
      .def_ro("tape", &Thread::tape, nb::sig("def tape(self, /) -> Any"))
      .def_rw("is_paused", &Thread::is_paused);
  nb::class_<Watcher>(module, "TfWatcher")
      .def(
          "__init__",
          [](Watcher* self, nb::dict known, nb::object tape_type, nb::object classify, nb::object no_tape_is_open,
             nb::object loop_variables, nb::object notes, nb::object fault_type) {
            new (self) Watcher({std::move(known), std::move(tape_type), std::move(classify), std::move(no_tape_is_open),
                                std::move(loop_variables), std::move(notes), std::move(fault_type)});
          },
          "known"_a, "tape_type"_a, "classify"_a, "no_tape_is_open"_a, "loop_variables"_a, "notes"_a, "fault_type"_a)
      .def_prop_ro("thread", &Watcher::thread, nb::sig("def thread(self, /) -> TfThread"))
      .def_rw("is_off", &Watcher::is_off)
      .def_rw("own", &Watcher::own)
      .def_rw("on_close", &Watcher::on_close)
      .def(
          "guarded",
          [](Watcher& self, nb::handle action, const nb::args& args) {
            const nb::object thread = self.thread();
            nb::object result = nb::none();
            self.guarded(nb::cast<Thread&>(thread), [&] { result = action(*args); });
            return result;
          },
          nb::sig("def guarded(self, action: Callable[..., Any], /, *args: Any) -> Any"),
          "Call one of our functions for a hook, unless this thread is in one already. Return None if it fails.")
      .def(
          "on_operation",
          [](Watcher& self, nb::handle kind, nb::handle inputs, nb::handle attrs, nb::handle outputs, nb::handle,
             nb::handle graph) {
            if (!graph.is_none()) return nb::borrow(outputs);
            self.on_operation(kind, inputs, attrs, outputs);
            return nb::borrow(Py_None);
          },
          "kind"_a, "inputs"_a, "attrs"_a.none(), "outputs"_a.none(), "op_name"_a = nb::none(), "graph"_a = nb::none())
      .def("on_gradient_tape", &Watcher::on_gradient_tape)
      .def("before_gradient", &Watcher::before_gradient)
      .def("before_call", &Watcher::before_call, "function"_a.none(), "args"_a)
      .def("after_call", &Watcher::after_call, "call"_a, "graph"_a, "args"_a, "outputs"_a.none())
      .def("failed_call", &Watcher::failed_call)
      .def("close", [](Watcher& self, nb::pointer_and_handle<Tape> tape) { self.close(tape.h, nullptr); })
      .def("end_step", &Watcher::end_step)
      .def("release", &Watcher::release)
      .def("forget_all", &Watcher::forget_all);
}

}  // namespace
}  // namespace tensorflow

void bind_tensorflow(nanobind::module_& module) {
  using namespace tensorflow;
  module.def("load_tensorflow", load_api, "library"_a, "context"_a, "tensors"_a);
  module.def("has_tensorflow_api", has_api, "Return whether tensors are read through TensorFlow's C API.");
  module.def(
      "handle_of_tf_variable",
      [](nb::handle integration, nb::handle variable) {
        nb::object handle = FIRSTFAULT_ATTR(variable, "_handle");
        const nb::object watcher = FIRSTFAULT_ATTR(integration, "watcher");
        if (!watcher.is_none()) nb::cast<Watcher&>(watcher).on_handle(variable, handle);
        return handle;
      },
      "Return a variable's handle, and tell the integration's watcher that the variable may be about to be written.");
  bind_variable(module);
  tensorflow::bind_tape(module);
  tensorflow::bind_state(module);
  bind_watcher(module);
}

}  // namespace firstfault::python
