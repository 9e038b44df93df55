// Reads TensorFlow's eager tensors and runs its kernels through its C API, unseen by any gradient tape or callback.
// Nothing links against TensorFlow: the functions are looked up in the libraries that the program has loaded. If one is
// missing, or does not agree with Python about a tensor, the same work goes through Python.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "firstfault/array.h"
#include "firstfault/scan.h"

namespace firstfault::python::tensorflow {

namespace nb = nanobind;

// Reads an attribute whose name is interned once. The steps of a small model feel the difference.
#define FIRSTFAULT_ATTR(object, name)                                   \
  ::nanobind::getattr(object, [] {                                      \
    static PyObject* const interned = PyUnicode_InternFromString(name); \
    return ::nanobind::handle(interned);                                \
  }())

// Looks for the C API behind the extension module at this path. `context` is TensorFlow's module of that name, and
// `tensors` is ours, which does in Python what the C API cannot.
void load_api(const char* library, nb::object context, nb::object tensors);
// Returns whether the C API is used. The first call tests it on a tensor, and so must not come before the program has
// made one: TensorFlow's devices and threads cannot be configured after that.
bool has_api();

// Returns this thread's part of TensorFlow's context, which has `is_eager` and `scope_name`.
nb::object thread_context();
bool is_eager();

// Describe an EagerTensor.
bool is_tensor(nb::handle object);
bool is_resource(nb::handle tensor);
std::int64_t id_of(nb::handle tensor);
std::int64_t count_of(nb::handle tensor);

// Holds a reference to a tensor. With the C API it needs no Python object, and without it there are no views.
class Tensor {
 public:
  Tensor() = default;
  static Tensor of(nb::handle tensor);
  static Tensor copy_of(int dtype, std::span<const std::int64_t> shape, std::span<const std::byte> values);

  // Reads variables of one device. Nothing is copied until one is written, and then the value read stays intact. The
  // exception is a variable that has been gathered from or scattered to, which TensorFlow copies at each read.
  static std::vector<Tensor> read(std::span<const nb::object> handles, std::span<const int> dtypes);
  // Reads some rows of a variable on the host.
  static Tensor gather(nb::handle handle, int dtype, std::span<const std::int64_t> rows);

  [[nodiscard]] nb::object to_python() const;
  // Returns the values in one dimension, if they are on the host and of a type that the engine knows.
  [[nodiscard]] std::optional<ArrayView> view() const;
  // The result is empty unless the tensor holds floats.
  [[nodiscard]] Stats stats() const;
  // Returns the one value of a tensor.
  [[nodiscard]] double number() const;

 private:
  struct Release {
    void operator()(void* handle) const;
  };
  explicit Tensor(void* handle) : handle_(handle) {}
  explicit Tensor(nb::object tensor) : python_(std::move(tensor)) {}

  std::unique_ptr<void, Release> handle_;
  nb::object python_;
};

Stats stats_of(const ArrayView& view);
// Scans the float tensors of one accelerator. Their values leave it only if they are not finite.
std::vector<Stats> stats_on_device(std::span<const Tensor> tensors);

}  // namespace firstfault::python::tensorflow
