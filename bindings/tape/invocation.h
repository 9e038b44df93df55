// Describes a call on its way to the tape.
#pragma once

#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace firstfault::python {

enum class Kind : std::uint8_t { function, module, compound, backward };

// Borrows the arguments of one call, in the form in which Python passes them.
struct Invocation {
  Kind kind;
  PyObject* subject;                  // what to remember: the module, the function or the autograd class
  unsigned traits = 0;                // of a function
  PyObject* self = nullptr;           // a method's object, which counts as the first argument
  std::span<PyObject* const> args{};  // the other positional ones
  PyObject* kwargs = nullptr;
  PyObject* models = nullptr;   // for a compiled function, a list of the modules that it is known to use
  bool is_builtin = true;       // the subject is one of PyTorch's own functions, which live for ever
  bool holds_borrowed = false;  // the subject keeps borrowed memory alive

  // Count and return the positional arguments, with `self`.
  [[nodiscard]] std::size_t size() const { return args.size() + (self == nullptr ? 0 : 1); }
  [[nodiscard]] PyObject* operator[](std::size_t position) const {
    return self == nullptr ? args[position] : position == 0 ? self : args[position - 1];
  }
  // Returns a keyword argument, or null if it is missing or None.
  [[nodiscard]] PyObject* keyword(PyObject* name) const {
    PyObject* value = kwargs == nullptr || PyDict_GET_SIZE(kwargs) == 0 ? nullptr : PyDict_GetItem(kwargs, name);
    return value == Py_None ? nullptr : value;
  }
};

// Returns the items of a tuple, which may be null.
inline std::span<PyObject* const> items_of(PyObject* tuple) {
  if (tuple == nullptr) return {};
  return {reinterpret_cast<PyTupleObject*>(tuple)->ob_item, static_cast<std::size_t>(PyTuple_GET_SIZE(tuple))};
}

}  // namespace firstfault::python
