#include "tape/copies.h"

#include <cstring>
#include <span>

#include "arrays.h"
#include "tape/values.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

constexpr std::int64_t kLargestCopy = 8 << 20;

// `clone` costs more than a small operation, so host memory is copied as bytes: a view of them, then the values.
nb::object copy_as_bytes(const ArrayView& view, std::int64_t bytes) {
  nb::object copy = checked(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(sizeof view) + bytes));
  std::memcpy(PyBytes_AS_STRING(copy.ptr()), &view, sizeof view);
  std::memcpy(PyBytes_AS_STRING(copy.ptr()) + sizeof view, view.data, bytes);
  return copy;
}

}  // namespace

nb::object copy_before_write(const Torch& torch, PyObject* tensor) {
  const std::int64_t bytes = torch.bytes(tensor);
  if (!torch.is_plain(tensor) || torch.storage(tensor) == 0 || bytes > kLargestCopy) return {};
  const std::optional<ArrayView> view = view_on_host(tensor);
  if (view && bytes > 0 && is_contiguous(*view)) return copy_as_bytes(*view, bytes);
  const Torch::Unobserved unobserved(torch);
  if (nb::handle(tensor).attr("is_nested").is(Py_True)) return {};
  return nb::handle(tensor).attr("detach")().attr("clone")();
}

nb::object tensor_from(const nb::object& copy) {
  if (!PyBytes_Check(copy.ptr())) return copy;
  const auto bytes = nb::borrow<nb::bytes>(copy);
  ArrayView view;
  std::memcpy(&view, bytes.c_str(), sizeof view);
  nb::list shape;
  for (const std::int64_t size : std::span(view.shape).first(view.rank)) shape.append(size);
  const Torch::Unobserved unobserved(Torch::shared());
  const nb::object torch = nb::module_::import_("torch");
  const Entered no_inference(torch.attr("_C").attr("_InferenceMode")(false));
  const nb::bytearray values(bytes.c_str() + sizeof view, bytes.size() - sizeof view);
  const nb::object dtype = torch.attr(info(view.dtype).name.data());
  return torch.attr("frombuffer")(values, "dtype"_a = dtype).attr("view")(shape).attr("clone")();
}

}  // namespace firstfault::python
