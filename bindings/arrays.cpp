#include "arrays.h"

#include <nanobind/stl/string.h>

#include <bit>
#include <string>

#include "dlpack.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

static_assert(std::endian::native == std::endian::little);

std::optional<DType> buffer_dtype(const Py_buffer& buffer) {
  std::string_view format = buffer.format != nullptr ? buffer.format : "B";
  if (format.starts_with('@') || format.starts_with('=') || format.starts_with('<')) format.remove_prefix(1);
  if (format.size() != 1) return std::nullopt;
  switch (format[0]) {
    case 'd': return DType::float64;
    case 'f': return DType::float32;
    case 'e': return DType::float16;
    case 'q':
    case 'l':
    case 'i': return buffer.itemsize == 8 ? DType::int64 : DType::int32;
    case 'h': return DType::int16;
    case 'b': return DType::int8;
    case 'B': return DType::uint8;
    case '?': return DType::boolean;
    default: return std::nullopt;
  }
}

std::optional<Borrowed> from_buffer(nb::handle array) {
  if (PyObject_CheckBuffer(array.ptr()) == 0) return std::nullopt;
  nb::object owner = nb::steal(PyMemoryView_FromObject(array.ptr()));
  if (!owner.is_valid()) {
    PyErr_Clear();
    return std::nullopt;
  }
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(owner.ptr());
  const auto dtype = buffer_dtype(buffer);
  if (!dtype || buffer.ndim > ArrayView::kMaxRank || buffer.suboffsets != nullptr) return std::nullopt;
  ArrayView view{.data = buffer.buf, .dtype = *dtype, .rank = buffer.ndim};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = buffer.shape[axis];
    view.strides[axis] = buffer.strides[axis];
  }
  return Borrowed{view, std::move(owner)};
}

// NumPy exports the types of ml_dtypes neither as a buffer nor through DLPack.
std::optional<Borrowed> from_numpy(nb::handle array) {
  const nb::object type = array.attr("dtype");
  const auto dtype = dtype_named(nb::cast<std::string>(type.attr("name")));
  const nb::tuple shape(nb::object(array.attr("shape")));
  const nb::tuple strides(nb::object(array.attr("strides")));
  if (!dtype || !nb::cast<bool>(type.attr("isnative")) || shape.size() > ArrayView::kMaxRank) return std::nullopt;
  const auto data = nb::cast<std::uintptr_t>(array.attr("__array_interface__")["data"][0]);
  ArrayView view{.data = reinterpret_cast<const void*>(data), .dtype = *dtype, .rank = static_cast<int>(shape.size())};
  for (int axis = 0; axis < view.rank; ++axis) {
    view.shape[axis] = nb::cast<std::int64_t>(shape[axis]);
    view.strides[axis] = nb::cast<std::int64_t>(strides[axis]);
  }
  return Borrowed{view, nb::borrow(array)};
}

bool is_ndarray(nb::handle array) {
  const nb::handle numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  return numpy.is_valid() && nb::isinstance(array, numpy.attr("ndarray"));
}

// The capsule is never marked as consumed, so it frees the tensor when it goes.
std::optional<Borrowed> from_dlpack(nb::handle array) try {
  if (nb::cast<int>(nb::int_(nb::object(array.attr("__dlpack_device__")()[0]))) != dlpack::kHost) return std::nullopt;
  Borrowed borrowed{{}, array.attr("__dlpack__")()};
  const auto* tensor = static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(borrowed.owner.ptr(), "dltensor"));
  if (tensor == nullptr) throw nb::python_error();
  if (!dlpack::fill(*tensor, borrowed.view)) return std::nullopt;
  return borrowed;
} catch (const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw;
  return std::nullopt;
}

}  // namespace

std::optional<Borrowed> try_borrow(nb::handle array) {
  if (is_tensor(array.ptr())) {
    const auto view = view_tensor(array.ptr());
    if (!view) return std::nullopt;
    return Borrowed{*view, nb::borrow(array)};
  }
  if (auto borrowed = from_buffer(array)) return borrowed;
  return is_ndarray(array) ? from_numpy(array) : from_dlpack(array);
}

Borrowed borrow(nb::handle array) {
  if (auto borrowed = try_borrow(array)) return std::move(*borrowed);
  std::string what = nb::inst_name(array).c_str();
  const nb::object dtype = nb::getattr(array, "dtype", nb::none());
  if (!dtype.is_none()) what.append(" of ").append(nb::str(dtype).c_str());
  throw nb::type_error(("expected a dense array of real numbers in host memory, and cannot read this " + what).c_str());
}

}  // namespace firstfault::python
