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
  return tape == nullptr ? PyObject_Call(run, args, kwargs) : tape->call({kind, run, subject, args, kwargs});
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

PyObject* handle_function(PyObject* /*unused*/, PyObject* const* arguments, Py_ssize_t count) {
  // (mode, function, types, args, kwargs): PyTorch leaves out the last one or two when they are empty.
  const nb::object args = count > 3 ? nb::steal(PySequence_Tuple(arguments[3])) : nb::tuple();
  if (!args.is_valid()) return nullptr;
  PyObject* kwargs = count > 4 && PyDict_Check(arguments[4]) ? arguments[4] : nullptr;
  return run_taped(Kind::function, arguments[1], arguments[1], args.ptr(), kwargs);
}

// Takes (function, relevant arguments, *args, **kwargs), as `original` does, which costs ten times as much.
PyObject* dispatch_function(PyObject* original, PyObject* args, PyObject* kwargs) try {
  Tape* tape = PyTuple_GET_SIZE(args) < 2 ? nullptr : Tape::outermost();
  if (tape != nullptr) {
    const nb::object rest = checked(PyTuple_GetSlice(args, 2, PyTuple_GET_SIZE(args)));
    if (auto result = tape->call_from_python(PyTuple_GET_ITEM(args, 0), rest.ptr(), kwargs))
      return result->release().ptr();
  }
  return PyObject_Call(original, args, kwargs);
} catch (nb::python_error& error) {
  error.restore();
  return nullptr;
}

template <class Function>
PyMethodDef method(const char* name, Function* function, int flags) noexcept {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)), flags, nullptr};
}

PyMethodDef module_method = method("_call_impl", call_module, METH_VARARGS | METH_KEYWORDS);
PyMethodDef apply_method = method("apply", call_function_class, METH_VARARGS | METH_KEYWORDS);
PyMethodDef dispatch_method = method("handle_torch_function", dispatch_function, METH_VARARGS | METH_KEYWORDS);
PyMethodDef handler_method = method("__torch_function__", handle_function, METH_FASTCALL);

PyObject* gate_get(PyObject* self, PyObject* instance, PyObject* type) {
  const auto* gate = reinterpret_cast<Gate*>(self);
  if (gate->kind == Kind::module) {
    if (instance == nullptr || Tape::outermost() == nullptr) return Py_NewRef(gate->original);
    return PyCFunction_New(&module_method, instance);
  }
  nb::object bound = nb::steal(Py_TYPE(gate->original)->tp_descr_get(gate->original, instance, type));
  if (!bound.is_valid() || !PyCFunction_Check(bound.ptr()) || Tape::outermost() == nullptr)
    return bound.release().ptr();
  return PyCFunction_New(&apply_method, bound.ptr());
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

nb::object make_function_dispatcher(nb::handle original) {
  return checked(PyCFunction_New(&dispatch_method, original.ptr()));
}

nb::object make_function_handler() { return checked(PyCFunction_New(&handler_method, nullptr)); }

}  // namespace firstfault::python
