// Tells whether an object was freed by an exception that left a loop or a function. Python code cannot see that,
// because the interpreter sets the exception aside before it runs a finalizer or a weak reference's callback.
#include <nanobind/nanobind.h>

#include <array>
#include <utility>

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

class OnUnwind {
 public:
  explicit OnUnwind(nb::object callback) : callback_(std::move(callback)) {}
  OnUnwind(const OnUnwind&) = delete;
  OnUnwind(OnUnwind&&) = delete;
  OnUnwind& operator=(const OnUnwind&) = delete;
  OnUnwind& operator=(OnUnwind&&) = delete;

  ~OnUnwind() {
    if (!callback_.is_valid() || PyErr_Occurred() == nullptr) return;
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0 || PyErr_ExceptionMatches(PyExc_StopIteration) != 0) return;
    const nb::error_scope in_flight;  // puts the exception back, in place of any that the callback raises
    Py_XDECREF(PyObject_CallNoArgs(callback_.ptr()));
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<OnUnwind>(self)->callback_.ptr());
    return 0;
  }

  static int clear(PyObject* self) {
    if (nb::inst_ready(self)) nb::inst_ptr<OnUnwind>(self)->callback_.reset();
    return 0;
  }

 private:
  nb::object callback_;
};

}  // namespace

void bind_unwinding(nb::module_& module) {
  static const std::array<PyType_Slot, 3> slots{{{Py_tp_traverse, reinterpret_cast<void*>(&OnUnwind::traverse)},
                                                 {Py_tp_clear, reinterpret_cast<void*>(&OnUnwind::clear)},
                                                 {0, nullptr}}};
  nb::class_<OnUnwind>(module, "OnUnwind", nb::type_slots(slots.data())).def(nb::init<nb::object>(), "callback"_a);
}

}  // namespace firstfault::python
