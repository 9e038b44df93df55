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

// It leaves out the subclasses of float, which only a walk through the type's bases would find.
bool is_plain_atom(PyObject* object) {
  return object == Py_None || PyLong_Check(object) || PySlice_Check(object) || PyUnicode_Check(object) ||
         PyFloat_CheckExact(object);
}

bool is_atom(PyObject* object) { return is_plain_atom(object) || PyFloat_Check(object); }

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

}  // namespace

class FrozenArguments::Freezer {
 public:
  Freezer(const Torch& torch, PooledVector<Item>& items, Extracted& extracted)
      : torch_(torch), items_(items), extracted_(extracted) {}

  // `inside` an object that was taken apart, tensors count as enclosed.
  void add(PyObject* object, int depth, bool inside) {
    if (is_plain_atom(object)) return keep(nb::borrow(object));
    if (PyTuple_Check(object) || !torch_.is_tensor(object)) return add_other(object, depth, inside);
    mark(inside ? Tag::enclosed : Tag::hole, extracted_.enclosed.size());
    (inside ? extracted_.enclosed : extracted_.holes).push_back(nb::borrow(object));
  }

  // Copying an array lets other threads run, so a container may change while it is read.
  void add_values(PyObject* dictionary, int depth, bool inside) {
    const std::size_t header = mark(Tag::dict);
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dictionary, &at, &key, &value) != 0; ++items_[header].size) {
      keep(nb::borrow(key));
      add(nb::borrow(value).ptr(), depth + 1, inside);
    }
  }

  std::size_t mark(Tag tag, std::size_t size = 0) {
    items_.emplace_back(nb::object(), tag, static_cast<std::uint32_t>(size));
    return items_.size() - 1;
  }

 private:
  void keep(nb::object object) { items_.emplace_back(std::move(object), Tag::object, 0); }

  void add_other(PyObject* object, int depth, bool inside) {
    const bool is_exact_sequence = PyTuple_CheckExact(object) || PyList_CheckExact(object);
    if (is_exact_sequence && depth < kDeepest && !is_plain_data(object)) return add_items(object, depth, inside);
    if (PyDict_CheckExact(object) && depth < kDeepest) return add_values(object, depth, inside);
    if (is_atom(object)) return keep(nb::borrow(object));
    extracted_.has_objects = true;
    if (is_exact_sequence || depth >= kDeepest) return keep(nb::borrow(object));
    if (is_array(object)) return keep(array_to_keep(object));
    std::vector<nb::object> tensors;
    Collector collector(torch_, tensors);
    collector.visit(object, 0);
    if (collector.found_borrowed_memory()) {
      if (PyObject* base = plain_base_of(object)) return take_apart(object, base, depth);
    }
    extracted_.enclosed.insert(extracted_.enclosed.end(), tensors.begin(), tensors.end());
    keep(nb::borrow(object));
  }

  void add_items(PyObject* sequence, int depth, bool inside) {
    const std::size_t header = mark(PyList_Check(sequence) ? Tag::list : Tag::tuple);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(sequence); ++i, ++items_[header].size) {
      add(nb::borrow(PySequence_Fast_GET_ITEM(sequence, i)).ptr(), depth + 1, inside);
    }
  }

  // Even a weak reference to an array keeps it from being resized.
  nb::object array_to_keep(PyObject* object) {
    nb::object array = nb::borrow(object);
    extracted_.has_arrays = true;
    if (!extracted_.copies_arrays) return array;
    try {
      const auto bytes = nb::cast<std::int64_t>(array.attr("nbytes"));
      if (extracted_.copied_bytes + bytes > kLargestCopy) {
        extracted_.uncopied_bytes += bytes;
        return array;
      }
      extracted_.copied_bytes += bytes;
      if (!PyMemoryView_Check(object)) return array.attr("copy")("K");
      const nb::object copy = checked(PyMemoryView_FromObject(checked(PyByteArray_FromObject(object)).ptr()));
      return copy.attr("cast")(array.attr("format"), array.attr("shape"));
    } catch (const nb::python_error& error) {  // a view that was released, or whose format cannot be cast to
      if (!error.matches(PyExc_Exception)) throw;
      return array;
    }
  }

  void take_apart(PyObject* object, PyObject* base, int depth) {
    mark(Tag::parts);
    keep(nb::borrow(nb::handle(object).type()));
    keep(nb::borrow(base));
    if (is_sequence(object)) {
      add_items(object, depth, true);
    } else if (PyDict_Check(object)) {
      const nb::dict plain;
      for (const nb::handle pair : nb::handle(base).attr("items")(nb::handle(object))) plain[pair[0]] = pair[1];
      add_values(plain.ptr(), depth, true);
    } else {
      keep(nb::none());
    }
    const nb::object own = attributes_of(torch_, object);
    add_values((own.is_valid() ? own : nb::dict()).ptr(), depth, true);
  }

  const Torch& torch_;
  PooledVector<Item>& items_;
  Extracted& extracted_;
};

void collect_tensors(const Torch& torch, PyObject* object, std::vector<nb::object>& found) {
  if (torch.is_plain(object)) return found.push_back(nb::borrow(object));
  if (is_plain_atom(object)) return;
  Collector(torch, found).visit(object, 0);
}

bool holds_borrowed_memory(const Torch& torch, PyObject* object) {
  std::vector<nb::object> tensors;
  Collector collector(torch, tensors);
  collector.visit(object, 0);
  return collector.found_borrowed_memory();
}

void FrozenArguments::freeze(const Torch& torch, const Invocation& call, Extracted& extracted) {
  constexpr std::size_t kUsual = 4;
  items_.reserve(kUsual);
  Freezer freezer(torch, items_, extracted);
  freezer.mark(Tag::tuple, call.size());
  if (call.self != nullptr) freezer.add(call.self, 1, false);
  for (PyObject* argument : call.args) freezer.add(argument, 1, false);
  if (call.kwargs != nullptr) freezer.add_values(call.kwargs, 0, false);
}

std::pair<nb::object, nb::object> FrozenArguments::rebuild(const Placeholders& placeholders) const {
  const Item* next = items_.data();
  const auto take = [&] { return next == items_.data() + items_.size() ? nb::none() : rebuild(next, placeholders); };
  return {take(), take()};
}

nb::object FrozenArguments::rebuild(const Item*& next, const Placeholders& placeholders) {
  const Item& item = *next++;
  if (item.tag == Tag::object) return item.object;
  if (item.tag == Tag::hole) return placeholders.hole;
  if (item.tag == Tag::enclosed) return placeholders.enclosed(item.size);
  const std::uint32_t count = item.tag == Tag::parts ? 4 : item.tag == Tag::dict ? 2 * item.size : item.size;
  nb::list contents;
  for (std::uint32_t i = 0; i < count; ++i) contents.append(rebuild(next, placeholders));
  if (item.tag == Tag::list) return contents;
  if (item.tag == Tag::tuple) return nb::tuple(contents);
  if (item.tag == Tag::parts) return placeholders.parts(*contents);
  nb::dict values;
  for (std::uint32_t i = 0; i < count; i += 2) values[nb::object(contents[i])] = nb::object(contents[i + 1]);
  return values;
}

}  // namespace firstfault::python
