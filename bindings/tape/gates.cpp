#include "tape/gates.h"

#include <array>

#include "tape/tape.h"

namespace firstfault::python {
namespace {

struct Gate {
  PyObject base;
  Kind kind;
  PyObject* original;
};

PyObject* run_taped(Kind kind, PyObject* run, PyObject* subject, PyObject* args, PyObject* kwargs) {
  Tape* tape = Tape::outermost();
  return tape == nullptr ? PyObject_Call(run, args, kwargs) : tape->call({kind, subject}, run, args, kwargs);
}

PyObject* call_module(PyObject* module, PyObject* args, PyObject* kwargs) {
  static PyObject* const name = PyUnicode_InternFromString("_call_impl");
  const nb::object run = nb::steal(PyObject_GetAttr(module, name));
  return run.is_valid() ? run_taped(Kind::module, run.ptr(), module, args, kwargs) : nullptr;
}

// `bound` is PyTorch's own `apply`, already bound to the class.
PyObject* call_function_class(PyObject* bound, PyObject* args, PyObject* kwargs) {
  return run_taped(Kind::compound, bound, PyCFunction_GetSelf(bound), args, kwargs);
}

// `bound` is the `__call__` of an operator or of a TorchScript function.
PyObject* call_object(PyObject* bound, PyObject* args, PyObject* kwargs) {
  return run_taped(Kind::function, bound, PyMethod_GET_SELF(bound), args, kwargs);
}

template <class Function>
PyMethodDef method(const char* name, Function* function, int flags) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags, nullptr};
}

PyMethodDef module_method = method("_call_impl", call_module, METH_VARARGS | METH_KEYWORDS);
PyMethodDef apply_method = method("apply", call_function_class, METH_VARARGS | METH_KEYWORDS);
PyMethodDef call_method = method("__call__", call_object, METH_VARARGS | METH_KEYWORDS);

PyObject* gate_get(PyObject* self, PyObject* instance, PyObject* type) {
  const auto* gate = reinterpret_cast<Gate*>(self);
  if (gate->kind == Kind::module) {
    if (instance == nullptr || Tape::outermost() == nullptr) return Py_NewRef(gate->original);
    return PyCFunction_New(&module_method, instance);
  }
  nb::object bound = nb::steal(Py_TYPE(gate->original)->tp_descr_get(gate->original, instance, type));
  if (!bound.is_valid()) return nullptr;
  if (gate->kind == Kind::function && PyMethod_Check(bound.ptr()) && Tape::for_function() != nullptr) {
    return PyCFunction_New(&call_method, bound.ptr());
  }
  if (gate->kind == Kind::compound && PyCFunction_Check(bound.ptr()) && Tape::outermost() != nullptr) {
    return PyCFunction_New(&apply_method, bound.ptr());
  }
  return bound.release().ptr();
}

}  // namespace

nb::object make_gate(Kind kind, nb::handle original) {
  if (kind != Kind::module && Py_TYPE(original.ptr())->tp_descr_get == nullptr) throw nb::type_error("not a method");
  static std::array<PyType_Slot, 2> slots{{{Py_tp_descr_get, reinterpret_cast<void*>(gate_get)}, {0, nullptr}}};
  static PyType_Spec spec{"firstfault._native.Gate", sizeof(Gate), 0, Py_TPFLAGS_DEFAULT, slots.data()};
  static PyObject* const type = checked(PyType_FromSpec(&spec)).release().ptr();
  nb::object gate = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0));
  reinterpret_cast<Gate*>(gate.ptr())->kind = kind;
  reinterpret_cast<Gate*>(gate.ptr())->original = Py_NewRef(original.ptr());
  return gate;
}

}  // namespace firstfault::python
