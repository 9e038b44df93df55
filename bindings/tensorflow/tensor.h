// Reads TensorFlow's eager tensors and runs its kernels through its C API, unseen by any gradient tape or callback.
// Nothing links against TensorFlow: the functions are looked up in the libraries that the program has loaded.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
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

// Finds the C API behind the extension module at this path. Throws if a function is missing. `context` is TensorFlow's
// module of that name, and `tensors` is ours, which scans what is not a plain array on the host.
void load_api(const char* library, nb::object context, nb::object tensors);

// Returns this thread's part of TensorFlow's context, which has `is_eager` and `scope_name`.
nb::object thread_context();
bool is_eager();

// Describe an EagerTensor.
bool is_tensor(nb::handle object);
bool is_resource(nb::handle tensor);
std::int64_t id_of(nb::handle tensor);
std::int64_t count_of(nb::handle tensor);

// Holds a reference to a tensor, with no Python object.
class Tensor {
 public:
  Tensor() = default;
  static Tensor of(nb::handle tensor);
  static Tensor copy_of(int dtype, std::span<const std::int64_t> shape, std::span<const std::byte> values);

  // Reads variables of one device. Nothing is copied until one is written, and then the value read stays intact. The
  // exception is a variable that has been gathered from or scattered to, which TensorFlow copies at each read.
  static std::vector<Tensor> read(std::span<const nb::object> handles, std::span<const int> dtypes, bool on_host);
  // Reads some rows of a variable on the host.
  static Tensor gather(nb::handle handle, int dtype, std::span<const std::int64_t> rows);

  explicit operator bool() const { return handle_ != nullptr; }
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

  std::unique_ptr<void, Release> handle_;
};

Stats stats_of(const ArrayView& view);
// Scans the float tensors of one accelerator. Their values leave it only if they are not finite.
std::vector<Stats> stats_on_device(std::span<const Tensor> tensors);

}  // namespace firstfault::python::tensorflow
