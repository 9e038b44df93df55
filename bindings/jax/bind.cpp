// Binds the watching of JAX, and defines the two ways into it: a call of a jitted function, and a file that is written.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <string_view>

#include "history.h"
#include "jax/watcher.h"
#include "text.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

using namespace jax;

// Returns the session's watcher, or None.
nb::object current_watcher() {
  static const nb::handle name = intern("watcher").release();
  return attribute(Jax::shared().integration, name);
}

// Is the base of what `jax.jit` returns. It adds no frame to a traceback.
struct Jitted {
  nb::object function, forms;
};

PyObject* call_jitted(PyObject* self, PyObject* args, PyObject* kwargs) try {
  const Jitted jitted = *nb::inst_ptr<Jitted>(self);
  if (!jitted.function.is_valid()) throw nb::type_error("this function has been collected");
  const nb::object watcher = current_watcher();
  if (watcher.is_none()) return PyObject_Call(jitted.function.ptr(), args, kwargs);
  return nb::inst_ptr<Watcher>(watcher)->call(watcher, jitted.function, *nb::inst_ptr<Forms>(jitted.forms), args,
                                              kwargs);
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
} catch (const std::exception& error) {
  PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

int traverse_jitted(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Py_VISIT(nb::inst_ptr<Jitted>(self)->function.ptr());
  Py_VISIT(nb::inst_ptr<Jitted>(self)->forms.ptr());
  return 0;
}

int clear_jitted(PyObject* self) {
  if (nb::inst_ready(self)) std::exchange(*nb::inst_ptr<Jitted>(self), {});
  return 0;
}

int traverse_forms(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  return nb::inst_ready(self) ? nb::inst_ptr<Forms>(self)->traverse(visit, arg) : 0;
}

int clear_forms(PyObject* self) {
  if (nb::inst_ready(self)) nb::inst_ptr<Forms>(self)->clear();
  return 0;
}

// Appending leaves what the file holds. Text counts like any other file, as weights may be saved as JSON or CSV.
bool may_overwrite(nb::handle open_flags) {
  long flags = 0;
  if (!nb::try_cast(open_flags, flags) || (flags & (O_WRONLY | O_RDWR)) == 0) return false;
  return (flags & O_APPEND) == 0 || (flags & O_TRUNC) != 0;
}

// Python calls this for every audited event, such as each `id(x)`. The event comes before an older file is emptied.
int audit(const char* event, PyObject* arguments, void* /*unused*/) try {
  if (event[0] != 'o') return 0;
  const bool opens = std::strcmp(event, "open") == 0 && PyTuple_GET_SIZE(arguments) > 2;
  if (!opens && std::strcmp(event, "os.mkdir") != 0) return 0;
  if (opens && !may_overwrite(PyTuple_GET_ITEM(arguments, 2))) return 0;
  if (!nb::is_alive() || PyInterpreterState_Get() != PyInterpreterState_Main()) return 0;
  const nb::object watcher = current_watcher();
  if (watcher.is_none() || !nb::inst_ptr<Watcher>(watcher)->is_check_due()) return 0;
  const std::string path(utf8(nb::str(nb::handle(PyTuple_GET_ITEM(arguments, 0)))));
  const bool is_log = opens && path.ends_with(".log");
  if (!is_log && path.find("__pycache__") == std::string::npos) watcher.attr("before_save")();
  return 0;
} catch (nb::python_error& error) {
  error.restore();
  return -1;
}

template <class Function>
PyType_Slot slot(int number, Function* function) {
  return {number, reinterpret_cast<void*>(function)};
}

// Binds a member that holds any object, or none.
template <class Owner, class Bound>
void def_object(Bound& bound, const char* name, nb::object Owner::* member) {
  bound.def_prop_rw(
      name,
      [member](const Owner& self) {
        return nb::borrow<nb::any>((self.*member).is_valid() ? (self.*member).ptr() : Py_None);
      },
      [member](Owner& self, nb::any value) { self.*member = std::move(value); },
      nb::for_setter(nb::arg("value").none()));
}

std::vector<std::uintptr_t> as_ids(const std::vector<PyObject*>& objects) {
  std::vector<std::uintptr_t> ids;
  ids.reserve(objects.size());
  for (PyObject* object : objects) ids.push_back(reinterpret_cast<std::uintptr_t>(object));
  return ids;
}

using Slots = std::vector<std::tuple<std::size_t, std::size_t, bool>>;

std::vector<Slot> as_slots(const Slots& given) {
  std::vector<Slot> slots;
  for (const auto& [result, argument, squares] : given) slots.push_back({result, argument, squares});
  return slots;
}

void bind_step(nb::module_& module) {
  nb::class_<Step> step(module, "JitStep", "Holds what each call needs to know of a jitted function that trains.");
  step.def(nb::init<>())
      .def_rw("result_count", &Step::result_count)
      .def_rw("has_backward", &Step::has_backward)
      .def_rw("updates", &Step::updates)
      .def_rw("is_applied", &Step::is_applied)
      .def_ro("is_watched", &Step::is_watched)
      .def_rw("is_repeatable", &Step::is_repeatable)
      .def_rw("clips_per_tensor", &Step::clips_per_tensor)
      .def_rw("loss", &Step::loss)
      .def_ro("is_calm", &Step::is_calm)
      .def(
          "watch",
          [](Step& self, const Slots& trained, const Slots& gradients, const Slots& lasting, const Slots& transient,
             std::vector<std::optional<std::size_t>> replaced_by) {
            self.trained = as_slots(trained);
            self.gradients = as_slots(gradients);
            self.lasting = as_slots(lasting);
            self.transient = as_slots(transient);
            self.replaced_by = std::move(replaced_by);
            self.constants.resize(self.replaced_by.size());
            self.first = self.trained.at(0);
            self.is_watched = true;
          },
          "trained"_a, "gradients"_a, "lasting"_a, "transient"_a, "replaced_by"_a)
      .def(
          "calm_down",
          [](Step& self, nb::pointer_and_handle<StepHistory> history, const Slots& clipped, const Slots& guarded) {
            self.history = nb::borrow(history.h);
            self.clipped = as_slots(clipped);
            self.guarded = as_slots(guarded);
            self.is_calm = true;
          },
          "history"_a, "clipped"_a, "guarded"_a,
          "Have the next calls checked in C++, for as long as they are ordinary.")
      .def("alert", [](Step& self) { self.is_calm = false; }, "Have the next calls checked in Python.");
  def_object(step, "jaxpr", &Step::jaxpr);
}

void bind_call(nb::module_& module) {
  nb::class_<Call> call(module, "JitCall", "Holds the leaves of one call of a jitted function.");
  call.def_ro("donated", &Call::donated)
      .def_prop_ro("given", [](const Call& self) { return as_ids(self.given); })
      .def_prop_ro("made", [](const Call& self) { return as_ids(self.made); })
      .def_prop_ro("stack", [](const Call& self) { return self.stack; })
      .def_ro("number", &Call::number)
      .def_prop_ro("dropped_before", [](const Call& self) { return self.few_dropped().value_or(0); })
      .def("note_update", &Call::note_update)
      .def_rw("is_new", &Call::is_new)
      .def_rw("is_whole", &Call::is_whole)
      .def("shares_weights_with", &Call::shares_weights_with, "later"_a);
  def_object(call, "function", &Call::function);
  def_object(call, "static", &Call::statics);
  def_object(call, "structure", &Call::structure);
  def_object(call, "arguments", &Call::arguments);
  def_object(call, "results", &Call::results);
  def_object(call, "originals", &Call::originals);
  def_object(call, "step", &Call::owner);
  def_object(call, "jaxpr", &Call::jaxpr);
  def_object(call, "notes", &Call::notes);
  def_object(call, "newest", &Call::newest);
}

void bind_queue(nb::module_& module) {
  nb::class_<Queue> queue(module, "JitQueue", "Holds one thread's steps until they have been checked.");
  queue.def(nb::init<>())
      .def_prop_ro("calls", [](const Queue& self) { return std::vector(self.calls().begin(), self.calls().end()); })
      .def_prop_ro("length", &Queue::size)
      .def("push", &Queue::push, "call"_a)
      .def("reset", &Queue::reset)
      .def_rw("is_busy", &Queue::is_busy)
      .def_rw("is_lent", &Queue::is_lent)
      .def_rw("is_calm", &Queue::is_calm)
      .def_rw("is_shared", &Queue::is_shared)
      .def_rw("training", &Queue::training)
      .def(
          "set_suspects",
          [](Queue& self, const std::vector<std::uintptr_t>& ids) {
            self.suspects.clear();
            for (const std::uintptr_t id : ids) self.suspects.insert(reinterpret_cast<PyObject*>(id));
          },
          "ids"_a);
  def_object(queue, "copies", &Queue::copies);
  def_object(queue, "newest", &Queue::newest);
  def_object(queue, "known_damage", &Queue::known_damage);
}

}  // namespace

void bind_jax(nb::module_& module) {
  bind_step(module);
  bind_call(module);
  bind_queue(module);

  static const std::array forms_slots{slot(Py_tp_traverse, traverse_forms), slot(Py_tp_clear, clear_forms),
                                      PyType_Slot{}};
  nb::class_<Forms>(module, "JitForms", "Remembers the ways in which a jitted function has been called.",
                    nb::type_slots(forms_slots.data()))
      .def(nb::init<nb::handle>(), "jit_info"_a)
      .def("take_apart", &Forms::take_apart, "function"_a, "args"_a, "kwargs"_a)
      .def("clear", &Forms::clear);

  static const std::array jitted_slots{slot(Py_tp_call, call_jitted), slot(Py_tp_traverse, traverse_jitted),
                                       slot(Py_tp_clear, clear_jitted), PyType_Slot{}};
  nb::class_<Jitted>(module, "JitProxy", "Passes the calls of a jitted function through the watcher.",
                     nb::type_slots(jitted_slots.data()))
      .def(
          "__init__",
          [](Jitted* self, nb::object function, nb::pointer_and_handle<Forms> forms) {
            Jax::shared();
            forms.p->renew();
            new (self) Jitted{std::move(function), nb::borrow(forms.h)};
          },
          "function"_a, "forms"_a)
      .def_ro("_firstfault_function", &Jitted::function)
      .def_ro("_firstfault_forms", &Jitted::forms);

  nb::class_<Watcher> watcher(module, "JitWatcher", "Counts and checks the ordinary steps of jitted functions.");
  watcher.def(nb::init<nb::object, nb::object>(), "session"_a, "handler"_a)
      .def_rw("steps", &Watcher::steps)
      .def_rw("logged", &Watcher::logged)
      .def_ro("has_updated", &Watcher::has_updated)
      .def_rw("is_off", &Watcher::is_off)
      .def_prop_rw(
          "is_borrowing", [](const Watcher&) { return Watcher::is_borrowing(); },
          [](Watcher&, bool value) { Watcher::set_borrowing(value); },
          "Whether this thread is checking the steps of another.")
      .def(
          "clear",
          [](nb::pointer_and_handle<Watcher> self, Queue& queue, std::size_t count, const nb::dict& substitutes) {
            return self.p->clear(self.h, queue, count, substitutes);
          },
          "queue"_a, "count"_a, "substitutes"_a, "Take a queue's oldest calls out of it, if they are all ordinary.");
  def_object(watcher, "threads", &Watcher::threads);

  module.def("note_jit_miss", &Watcher::note_miss,
             "Note that JAX has no compiled code for a call. Return whether that call is watched.");
  module.def("note_jax_borrower", &note_borrower, "array"_a);
  module.def("note_jax_borrowers", &note_borrowers, "made"_a.none(), "given"_a.none());
  module.def("check_jax_before_saves", [] {
    if (PySys_AddAuditHook(audit, nullptr) != 0) throw nb::python_error();
  });
}

}  // namespace firstfault::python
