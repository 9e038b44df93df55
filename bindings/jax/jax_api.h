// Asks JAX about its arrays and the calling thread through its Python objects, so that nothing links against jaxlib.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "firstfault/array.h"
#include "tape/torch_api.h"

namespace firstfault::python::jax {

// Reads an attribute, or calls a method, by an interned name.
inline nb::object attribute(nb::handle object, nb::handle name) {
  return checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}
inline nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}
inline bool is_true(nb::handle object) {
  const int truth = PyObject_IsTrue(object.ptr());
  if (truth < 0) throw nb::python_error();
  return truth != 0;
}
inline PyObject* item(nb::handle list, std::size_t at) { return PyList_GET_ITEM(list.ptr(), at); }

// Holds the parts of JAX, and of the integration, that each call uses.
class Jax {
 public:
  // Never destroyed, as it must outlive the interpreter. The first call imports the integration.
  static Jax& shared();

  // Returns whether a jitted function that is called now runs compiled, on real values.
  [[nodiscard]] bool runs_compiled() const;
  // Returns the list of a pytree's leaves, and its structure.
  [[nodiscard]] std::pair<nb::object, nb::object> flatten(nb::handle tree) const;

  [[nodiscard]] bool is_array(PyObject* object) const;
  [[nodiscard]] bool is_numpy(PyObject* object) const;
  [[nodiscard]] bool is_gone(PyObject* object) const;  // it is an array that has been donated or deleted
  [[nodiscard]] bool is_ready(PyObject* object) const;
  [[nodiscard]] bool is_on_host(PyObject* object);  // it is a plain array, all of it on one CPU device
  [[nodiscard]] std::size_t bytes_of(PyObject* object) const;
  // Waits until an array has been computed. Returns false if that has failed.
  [[nodiscard]] bool wait_for(PyObject* object) const;
  // Views an array of floats that has been computed, in the order of its memory. The view lasts while the GIL is held.
  [[nodiscard]] std::optional<ArrayView> view(PyObject* object);

  nb::object integration, notes, loop_variables;
  nb::object copies;      // copies a list of arrays on their devices, without waiting
  nb::object numpy_copy;  // numpy.array

 private:
  struct Element {
    nb::object numpy_type;
    std::optional<DType> type;
    int parts;  // two for a complex number
  };

  Jax();
  const Element& element_of(nb::object numpy_type);

  nb::object array_type_, any_array_type_, numpy_type_, flatten_, is_on_host_, runs_compiled_;
  std::vector<std::pair<nb::object, nb::object>> usual_settings_;
  std::vector<Element> elements_;
  std::unordered_map<PyObject*, std::pair<nb::object, bool>> shardings_;  // and whether each is on the host

  nb::object value_ = intern("value"), aval_ = intern("aval"), shape_ = intern("shape"), dtype_ = intern("dtype"),
             sharding_ = intern("_sharding"), nbytes_ = intern("nbytes"), is_deleted_ = intern("is_deleted"),
             is_ready_ = intern("is_ready"), block_ = intern("block_until_ready"),
             pointer_ = intern("unsafe_buffer_pointer");
};

}  // namespace firstfault::python::jax
