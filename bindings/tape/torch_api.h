// Calls PyTorch through its Python objects, so that nothing links against libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>

namespace firstfault::python {

namespace nb = nanobind;

// Owns a new reference, or throws the Python error that came in its place.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::object intern(const char* text) { return checked(PyUnicode_InternFromString(text)); }

// Returns the referent, or None once it is gone.
inline nb::object referent(nb::handle weak) { return checked(PyObject_CallNoArgs(weak.ptr())); }

// Holds the PyTorch functions and attribute names that the tape uses.
class Torch {
 public:
  // Never destroyed, as it must outlive the interpreter. PyTorch must have been imported.
  static const Torch& shared();

  [[nodiscard]] bool is_tensor(PyObject* object) const { return is_a(object, tensor_type_); }
  [[nodiscard]] bool is_parameter(PyObject* object) const { return is_a(object, parameter_type_); }
  [[nodiscard]] bool is_module(PyObject* object) const { return is_a(object, module_type_); }
  [[nodiscard]] bool is_subclass(PyObject* tensor) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    return type != tensor_type_.ptr() && type != parameter_type_.ptr();
  }
  [[nodiscard]] bool is_light(PyObject* module) const;  // it has no parameters and no children

  [[nodiscard]] bool grad_enabled() const { return ask(grad_enabled_); }
  [[nodiscard]] bool autocast_enabled() const { return ask(autocast_enabled_); }
  [[nodiscard]] bool transforming() const { return ask(transforming_); }
  [[nodiscard]] unsigned threads() const { return nb::cast<unsigned>(threads_()); }
  [[nodiscard]] long modes() const { return PyLong_AsLong(checked(PyObject_CallNoArgs(mode_count_.ptr())).ptr()); }

  [[nodiscard]] bool requires_grad(PyObject* tensor) const { return get(tensor, requires_grad_).is(Py_True); }
  [[nodiscard]] bool is_leaf(PyObject* tensor) const;
  [[nodiscard]] bool is_view(PyObject* tensor) const { return !get(tensor, base_).is_none(); }
  [[nodiscard]] bool training(PyObject* module) const;
  [[nodiscard]] nb::object grad(PyObject* tensor) const { return get(tensor, grad_); }
  [[nodiscard]] std::int64_t version(PyObject* tensor, bool trains = false) const;  // -1 where PyTorch keeps none
  [[nodiscard]] std::int64_t bytes(PyObject* tensor) const;
  [[nodiscard]] std::int64_t storage(PyObject* tensor) const;  // 0 where there is none
  // Returns whether the memory belongs to something else, as after from_numpy, frombuffer or from_dlpack.
  [[nodiscard]] bool borrows_memory(PyObject* tensor) const;

  // Takes `mode` off this thread's stack of function modes, wherever it is, and gives its position.
  [[nodiscard]] std::optional<int> remove_mode(nb::handle mode) const;
  void insert_mode(nb::handle mode, int position) const;
  [[nodiscard]] nb::object pop_mode() const { return checked(PyObject_CallNoArgs(pop_mode_.ptr())); }
  void push_mode(nb::handle mode) const { checked(PyObject_CallOneArg(push_mode_.ptr(), mode.ptr())); }

  // Hides our calls from the program's own modes and tensor subclasses, while it lives.
  class Unobserved {
   public:
    explicit Unobserved(const Torch& torch, bool needed = true);
    ~Unobserved();
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;

   private:
    const Torch& torch_;
    nb::object guard_;
  };

 private:
  explicit Torch(nb::handle torch);

  void find_borrowing_deleter(nb::handle torch);

  static bool is_a(PyObject* object, nb::handle type) {
    return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0;
  }
  static bool ask(nb::handle function) { return checked(PyObject_CallNoArgs(function.ptr())).is(Py_True); }
  static nb::object get(PyObject* object, nb::handle name) { return checked(PyObject_GetAttr(object, name.ptr())); }

  nb::object tensor_type_, parameter_type_, module_type_;
  nb::object grad_enabled_, autocast_enabled_, transforming_, threads_, is_inference_, storage_address_;
  nb::object mode_count_, pop_mode_, push_mode_, disable_overrides_;
  nb::object requires_grad_ = intern("requires_grad"), is_leaf_ = intern("is_leaf"), grad_ = intern("grad");
  nb::object version_ = intern("_version"), nbytes_ = intern("nbytes"), training_ = intern("training");
  nb::object base_ = intern("_base"), parameters_ = intern("_parameters"), modules_ = intern("_modules");
  nb::object enter_ = intern("__enter__"), exit_ = intern("__exit__");
  std::size_t deleter_at_ = 0;  // in a StorageImpl; 0 if it was not found
  std::uintptr_t borrowing_deleter_ = 0;
  bool default_device_sinks_ = false;  // its mode insists on the bottom of the stack, as it does after PyTorch 2.4
};

}  // namespace firstfault::python
