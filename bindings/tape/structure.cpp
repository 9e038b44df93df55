#include "tape/structure.h"

namespace firstfault::python {
namespace {

constexpr int kDeepest = 6;
constexpr int kMostObjects = 256;
constexpr Py_ssize_t kLongList = 64;

bool is_atom(PyObject* object) {
  return object == Py_None || PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object);
}

bool is_sequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

// A long list that starts with a number or a string is data, and walking it would cost more than the call.
bool is_plain_data(PyObject* sequence) {
  const Py_ssize_t size = PySequence_Fast_GET_SIZE(sequence);
  if (size == 0) return false;
  PyObject* first = PySequence_Fast_GET_ITEM(sequence, 0);
  return size > kLongList && ((is_atom(first) && first != Py_None) || (is_sequence(first) && is_plain_data(first)));
}

class Collector {
 public:
  Collector(const Torch& torch, std::vector<nb::object>& found) : torch_(torch), found_(found) {}

  void visit(PyObject* object, int depth) {
    if (torch_.is_tensor(object)) {
      found_.push_back(nb::borrow(object));
    } else if (is_atom(object) || depth == kDeepest) {
      return;
    } else if (is_sequence(object)) {
      if (is_plain_data(object) || --objects_left_ < 0) return;
      for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
        visit(PySequence_Fast_GET_ITEM(object, i), depth + 1);
      }
    } else if (PyDict_Check(object)) {
      if (--objects_left_ < 0) return;
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(object, &position, nullptr, &value) != 0;) visit(value, depth + 1);
    } else if (has_attributes(object)) {
      const nb::object attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
      if (attributes.is_valid()) {
        visit(attributes.ptr(), depth + 1);
      } else {
        PyErr_Clear();
      }
    }
  }

 private:
  bool has_attributes(PyObject* object) const {
    return Py_TYPE(object)->tp_dictoffset != 0 && !PyType_Check(object) && !PyModule_Check(object) &&
           !PyFunction_Check(object) && !torch_.is_module(object);
  }

  const Torch& torch_;
  std::vector<nb::object>& found_;
  int objects_left_ = kMostObjects;
};

nb::object freeze_at(const Torch& torch, PyObject* object, nb::handle hole, Frozen& frozen, int depth) {
  if (torch.is_tensor(object)) {
    frozen.holes.push_back(nb::borrow(object));
    return nb::borrow(hole);
  }
  if (is_atom(object) || depth == kDeepest) return nb::borrow(object);
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    if (is_plain_data(object)) return nb::borrow(object);
    const nb::object items = checked(PySequence_Tuple(object));
    const Py_ssize_t size = PyTuple_GET_SIZE(items.ptr());
    nb::object copy = checked(PyList_CheckExact(object) ? PyList_New(size) : PyTuple_New(size));
    for (Py_ssize_t i = 0; i < size; ++i) {
      nb::object item = freeze_at(torch, PyTuple_GET_ITEM(items.ptr(), i), hole, frozen, depth + 1);
      PySequence_Fast_ITEMS(copy.ptr())[i] = item.release().ptr();
    }
    return copy;
  }
  if (PyDict_CheckExact(object)) {
    nb::object copy = checked(PyDict_Copy(object));
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(copy.ptr(), &position, &key, &value) != 0;) {
      const nb::object item = freeze_at(torch, value, hole, frozen, depth + 1);
      if (item.ptr() != value && PyDict_SetItem(copy.ptr(), key, item.ptr()) != 0) throw nb::python_error();
    }
    return copy;
  }
  collect_tensors(torch, object, frozen.enclosed);
  return nb::borrow(object);
}

}  // namespace

void collect_tensors(const Torch& torch, PyObject* object, std::vector<nb::object>& found) {
  Collector(torch, found).visit(object, 0);
}

nb::object freeze(const Torch& torch, PyObject* object, nb::handle hole, Frozen& frozen) {
  return freeze_at(torch, object, hole, frozen, 0);
}

}  // namespace firstfault::python
