#include "tape/structure.h"

#include <structmember.h>

#include <algorithm>
#include <string_view>

namespace firstfault::python {
namespace {

constexpr int kDeepest = 6;
constexpr int kMostObjects = 256;
constexpr Py_ssize_t kLongList = 64;
constexpr std::int64_t kLargestCopy = 8 << 20;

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

bool is_ndarray(PyObject* object) {
  if (PyObject_CheckBuffer(object) == 0) return false;
  for (const PyTypeObject* type = Py_TYPE(object); type != nullptr; type = type->tp_base) {
    if (std::string_view(type->tp_name) == "numpy.ndarray") return true;
  }
  return false;
}

bool is_array(PyObject* object) { return PyMemoryView_Check(object) || is_ndarray(object); }

// Returns whether the memory belongs to something other than an array: a mapping, a bytearray or a shared block.
bool views_a_buffer(PyObject* array) {
  nb::object owner = nb::borrow(array);
  while (is_ndarray(owner.ptr())) owner = owner.attr("base");
  return !owner.is_none() && !PyBytes_Check(owner.ptr()) && PyObject_CheckBuffer(owner.ptr()) != 0;
}

// Returns whether a `class` statement made it. All such classes have the same deallocator.
bool is_python_class(const PyTypeObject* type) {
  static const destructor deallocator = [] {
    const nb::object probe = nb::handle(reinterpret_cast<PyObject*>(&PyType_Type))("Probe", nb::tuple(), nb::dict());
    return reinterpret_cast<PyTypeObject*>(probe.ptr())->tp_dealloc;
  }();
  return type->tp_dealloc == deallocator;
}

// Returns an object's own dictionary, or a new one if it has slots. Null if it has neither, or is not a holder of data.
nb::object attributes_of(const Torch& torch, PyObject* object) {
  if (PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object) || torch.is_module(object)) return {};
  nb::object attributes;
  if (Py_TYPE(object)->tp_dictoffset != 0) {
    attributes = nb::steal(PyObject_GenericGetDict(object, nullptr));
    if (!attributes.is_valid()) PyErr_Clear();
  }
  bool is_own = attributes.is_valid();
  for (const PyTypeObject* type = Py_TYPE(object); is_python_class(type); type = type->tp_base) {
    for (const PyMemberDef* slot = type->tp_members; slot != nullptr && slot->name != nullptr; ++slot) {
      if (slot->type != T_OBJECT_EX) continue;
      PyObject* value = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + slot->offset);
      if (value == nullptr) continue;
      if (!attributes.is_valid()) attributes = nb::dict();
      if (std::exchange(is_own, false)) attributes = checked(PyDict_Copy(attributes.ptr()));
      attributes[slot->name] = nb::handle(value);
    }
  }
  return attributes;
}

// Returns the built-in class from which an object like this can be made without running its own code. Null if there is
// none.
PyObject* plain_base_of(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  if (type->tp_finalize != nullptr) return nullptr;  // `__del__` would run for the new object too
  while (is_python_class(type)) type = type->tp_base;
  const bool plain = type == &PyBaseObject_Type || type == &PyTuple_Type || type == &PyList_Type ||
                     type == &PyDict_Type || type == &PyODict_Type ||
                     std::string_view(type->tp_name) == "types.SimpleNamespace";
  return plain ? reinterpret_cast<PyObject*>(type) : nullptr;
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
    } else if (is_array(object)) {
      arrays_.push_back(nb::borrow(object));
    } else if (const nb::object attributes = attributes_of(torch_, object); attributes.is_valid()) {
      visit(attributes.ptr(), depth + 1);
    }
  }

  [[nodiscard]] bool found_borrowed_memory() const {
    return std::ranges::any_of(found_, [&](const nb::object& tensor) { return torch_.borrows_memory(tensor.ptr()); }) ||
           std::ranges::any_of(arrays_, [](const nb::object& array) { return views_a_buffer(array.ptr()); });
  }

 private:
  const Torch& torch_;
  std::vector<nb::object>& found_;
  std::vector<nb::object> arrays_;
  int objects_left_ = kMostObjects;
};

class Freezer {
 public:
  Freezer(const Torch& torch, const Placeholders& placeholders, Frozen& frozen)
      : torch_(torch), placeholders_(placeholders), frozen_(frozen) {}

  // `inside` an object that was taken apart, tensors count as enclosed.
  nb::object freeze(PyObject* object, int depth, bool inside) {
    if (torch_.is_tensor(object)) {
      (inside ? frozen_.enclosed : frozen_.holes).push_back(nb::borrow(object));
      return inside ? placeholders_.enclosed(frozen_.enclosed.size() - 1) : placeholders_.hole;
    }
    if (is_atom(object) || depth >= kDeepest) return nb::borrow(object);
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      return is_plain_data(object) ? nb::borrow(object) : freeze_items(object, depth, inside);
    }
    if (PyDict_CheckExact(object)) return freeze_values(object, depth, inside);
    if (is_array(object)) return freeze_array(object);
    std::vector<nb::object> tensors;
    Collector collector(torch_, tensors);
    collector.visit(object, 0);
    if (collector.found_borrowed_memory()) {
      if (PyObject* base = plain_base_of(object)) return take_apart(object, base, depth);
    }
    frozen_.enclosed.insert(frozen_.enclosed.end(), tensors.begin(), tensors.end());
    return nb::borrow(object);
  }

 private:
  nb::object freeze_items(PyObject* sequence, int depth, bool inside) {
    const bool is_list = PyList_Check(sequence);
    const nb::object items = is_list ? checked(PyList_AsTuple(sequence)) : nb::borrow(sequence);
    const Py_ssize_t size = PyTuple_GET_SIZE(items.ptr());
    nb::object copy = checked(is_list ? PyList_New(size) : PyTuple_New(size));
    for (Py_ssize_t i = 0; i < size; ++i) {
      nb::object item = freeze(PyTuple_GET_ITEM(items.ptr(), i), depth + 1, inside);
      PySequence_Fast_ITEMS(copy.ptr())[i] = item.release().ptr();
    }
    return copy;
  }

  nb::object freeze_values(PyObject* dictionary, int depth, bool inside) {
    nb::object copy = checked(PyDict_Copy(dictionary));
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(copy.ptr(), &position, &key, &value) != 0;) {
      const nb::object item = freeze(value, depth + 1, inside);
      if (item.ptr() != value && PyDict_SetItem(copy.ptr(), key, item.ptr()) != 0) throw nb::python_error();
    }
    return copy;
  }

  // Even a weak reference to an array keeps it from being resized.
  nb::object freeze_array(PyObject* object) {
    nb::object array = nb::borrow(object);
    frozen_.has_arrays = true;
    if (!frozen_.copies_arrays) return array;
    try {
      const auto bytes = nb::cast<std::int64_t>(array.attr("nbytes"));
      if (frozen_.copied_bytes + bytes > kLargestCopy) {
        frozen_.uncopied_bytes += bytes;
        return array;
      }
      frozen_.copied_bytes += bytes;
      if (!PyMemoryView_Check(object)) return array.attr("copy")("K");
      const nb::object copy = checked(PyMemoryView_FromObject(checked(PyByteArray_FromObject(object)).ptr()));
      return copy.attr("cast")(array.attr("format"), array.attr("shape"));
    } catch (const nb::python_error& error) {  // a view that was released, or whose format cannot be cast to
      if (!error.matches(PyExc_Exception)) throw;
      return array;
    }
  }

  nb::object take_apart(PyObject* object, PyObject* base, int depth) {
    nb::object items = nb::none();
    if (is_sequence(object)) {
      items = freeze_items(object, depth, true);
    } else if (PyDict_Check(object)) {
      const nb::dict plain;
      for (const nb::handle pair : nb::handle(base).attr("items")(nb::handle(object))) plain[pair[0]] = pair[1];
      items = freeze_values(plain.ptr(), depth, true);
    }
    const nb::object own = attributes_of(torch_, object);
    const nb::object attributes = own.is_valid() ? freeze_values(own.ptr(), depth, true) : nb::dict();
    return placeholders_.parts(nb::handle(object).type(), nb::handle(base), items, attributes);
  }

  const Torch& torch_;
  const Placeholders& placeholders_;
  Frozen& frozen_;
};

}  // namespace

void collect_tensors(const Torch& torch, PyObject* object, std::vector<nb::object>& found) {
  Collector(torch, found).visit(object, 0);
}

bool holds_borrowed_memory(const Torch& torch, PyObject* object) {
  std::vector<nb::object> tensors;
  Collector collector(torch, tensors);
  collector.visit(object, 0);
  return collector.found_borrowed_memory();
}

nb::object freeze(const Torch& torch, PyObject* object, const Placeholders& placeholders, Frozen& frozen) {
  return Freezer(torch, placeholders, frozen).freeze(object, 0, false);
}

}  // namespace firstfault::python
