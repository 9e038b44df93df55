#include "tape/borrowed.h"

#include <nanobind/stl/vector.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>

namespace firstfault::python {
namespace {

using Numbers = std::vector<std::int64_t>;
using Handle = std::weak_ptr<BorrowedTensor>;

// Reading across a gap of so many bytes costs less than starting another piece.
constexpr std::int64_t kSmallGap = 64;
// Anything larger is a whole dataset, and a mapped one may not fit into memory.
constexpr std::int64_t kLargestCopy = 256 << 20;

iovec piece_at(std::uintptr_t address, std::int64_t bytes) {
  return {reinterpret_cast<void*>(address), static_cast<std::size_t>(bytes)};
}

// For a sandbox that forbids process_vm_readv.
bool read_if_mapped(std::span<const iovec> pieces, char* out) {
  static const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const iovec& piece : pieces) {
    const auto address = reinterpret_cast<std::uintptr_t>(piece.iov_base);
    if (msync(reinterpret_cast<void*>(address - address % page), piece.iov_len + address % page, MS_ASYNC) != 0) {
      return false;
    }
    std::memcpy(out, piece.iov_base, piece.iov_len);
    out += piece.iov_len;
  }
  return true;
}

// A program may close a mapping, or truncate its file, while a tensor still points there. The kernel then reports an
// error where `memcpy` would crash.
bool read_memory(std::span<iovec> pieces, char* out) {
  while (!pieces.empty()) {
    const std::span<iovec> part = pieces.first(std::min<std::size_t>(pieces.size(), IOV_MAX));
    std::size_t bytes = 0;
    for (const iovec& piece : part) bytes += piece.iov_len;
    const iovec target{out, bytes};
    const ssize_t got = process_vm_readv(getpid(), &target, 1, part.data(), part.size(), 0);
    if (got < 0 && (errno == EPERM || errno == ENOSYS)) return read_if_mapped(pieces, out);
    if (got <= 0) return false;
    out += got;
    auto left = static_cast<std::size_t>(got);
    for (; !pieces.empty() && left >= pieces.front().iov_len; pieces = pieces.subspan(1)) {
      left -= pieces.front().iov_len;
    }
    if (left == 0) continue;
    pieces.front() = {static_cast<char*>(pieces.front().iov_base) + left, pieces.front().iov_len - left};
  }
  return true;
}

nb::object call_method(nb::handle object, nb::handle name) {
  return checked(PyObject_CallMethodNoArgs(object.ptr(), name.ptr()));
}

struct Names {
  nb::object storage = intern("untyped_storage"), data = intern("data_ptr"), stride = intern("stride");
  nb::object shape = intern("shape"), dtype = intern("dtype"), item_size = intern("element_size");
};

const Names& names() {
  static const Names& all = *new Names;  // it must outlive the interpreter
  return all;
}

}  // namespace

std::shared_ptr<BorrowedTensor> BorrowedTensor::of(PyObject* tensor) {
  static PyMethodDef method{"copy_borrowed_values", on_release, METH_O, nullptr};
  auto made = std::make_shared<BorrowedTensor>();
  made->tensor_ = checked(PyWeakref_NewRef(tensor, nullptr));
  made->dtype_ = nb::getattr(tensor, names().dtype);
  made->shape_ = nb::getattr(tensor, names().shape);
  made->strides_ = call_method(tensor, names().stride);
  made->data_ = nb::cast<std::uintptr_t>(call_method(tensor, names().data));
  made->item_size_ = nb::cast<std::int64_t>(call_method(tensor, names().item_size));
  made->needs_grad_ = Torch::shared().requires_grad(tensor);
  const nb::capsule handle(new Handle(made), [](void* pointer) noexcept { delete static_cast<Handle*>(pointer); });
  const nb::object callback = checked(PyCFunction_New(&method, handle.ptr()));
  made->storage_ = checked(PyWeakref_NewRef(call_method(tensor, names().storage).ptr(), callback.ptr()));
  return made;
}

bool BorrowedTensor::refers_to(PyObject* tensor) const {
  return referent(tensor_).is(tensor) && shape_.equal(nb::getattr(tensor, names().shape)) &&
         strides_.equal(call_method(tensor, names().stride)) &&
         data_ == nb::cast<std::uintptr_t>(call_method(tensor, names().data));
}

// Python calls this before the storage releases its owner.
PyObject* BorrowedTensor::on_release(PyObject* capsule, PyObject* /*reference*/) {
  if (const auto self = static_cast<Handle*>(nb::borrow<nb::capsule>(capsule).data())->lock()) {
    try {
      self->copy_values();
    } catch (const std::exception&) {  // out of memory
      self->values_.reset();
    }
  }
  Py_RETURN_NONE;
}

// The axes that lie close together are copied as one piece and keep their strides. The others are packed.
void BorrowedTensor::copy_values() {
  const auto shape = nb::cast<Numbers>(shape_);
  if (std::reduce(shape.begin(), shape.end(), item_size_, std::multiplies()) > kLargestCopy) return;
  auto strides = nb::cast<Numbers>(strides_);
  std::vector<std::size_t> axes(shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](std::size_t axis) { return strides[axis]; });
  std::vector<iovec> pieces{piece_at(data_, item_size_)};
  for (const std::size_t axis : axes) {
    const std::int64_t step = strides[axis] * item_size_;
    const auto length = static_cast<std::int64_t>(pieces.front().iov_len);
    const std::size_t count = pieces.size();
    if (count == 1 && step <= length + kSmallGap) {
      pieces.front().iov_len += (shape[axis] - 1) * step;
      continue;
    }
    strides[axis] = static_cast<std::int64_t>(count) * length / item_size_;
    for (std::int64_t index = 1; index < shape[axis]; ++index) {
      for (std::size_t i = 0; i < count; ++i) {
        pieces.push_back(piece_at(reinterpret_cast<std::uintptr_t>(pieces[i].iov_base) + index * step, length));
      }
    }
  }
  const auto bytes = static_cast<Py_ssize_t>(pieces.size() * pieces.front().iov_len);
  nb::object values = checked(PyByteArray_FromStringAndSize(nullptr, bytes));
  if (!read_memory(pieces, PyByteArray_AS_STRING(values.ptr()))) return;
  strides_ = nb::cast(strides);
  values_ = std::move(values);
}

bool BorrowedTensor::is_mapped() const {
  const auto shape = nb::cast<Numbers>(shape_);
  const auto strides = nb::cast<Numbers>(strides_);
  std::uintptr_t last = data_;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) last += (shape[axis] - 1) * strides[axis] * item_size_;
  std::array<iovec, 2> ends{piece_at(data_, 1), piece_at(last, 1)};
  std::array<char, 2> bytes{};
  return read_memory(ends, bytes.data());
}

nb::object BorrowedTensor::tensor() {
  if (values_.is_valid() && !PyByteArray_Check(values_.ptr())) return values_;
  const nb::object storage = referent(storage_);
  if (!values_.is_valid() && (storage.is_none() || !is_mapped())) return nb::none();
  const Torch::Unobserved unobserved(Torch::shared());
  if (const nb::object same = referent(tensor_); !values_.is_valid() && !same.is_none()) {
    if (storage.is(call_method(same, names().storage))) return same;
  }
  const nb::object torch = nb::module_::import_("torch");
  const nb::object made = torch.attr("empty")(0, nb::arg("dtype") = dtype_, nb::arg("device") = "cpu");
  if (values_.is_valid()) {
    const nb::object flat = torch.attr("frombuffer")(values_, nb::arg("dtype") = dtype_).attr("clone")();
    values_ = made.attr("set_")(call_method(flat, names().storage), 0, shape_, strides_);
  } else {
    const auto start = nb::cast<std::uintptr_t>(call_method(storage, names().data));
    made.attr("set_")(storage, (data_ - start) / item_size_, shape_, strides_);
    tensor_ = checked(PyWeakref_NewRef(made.ptr(), nullptr));
  }
  return made.attr("requires_grad_")(needs_grad_);
}

nb::object with_own_memory(const nb::object& tensor) {
  const Torch::Unobserved unobserved(Torch::shared());
  return Torch::shared().borrows_memory(tensor.ptr()) ? tensor.attr("detach")().attr("clone")() : tensor;
}

}  // namespace firstfault::python
