// A model's buffers, copied before a step and read after each call. Python hears only of those that need it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <string>
#include <vector>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/tape.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

bool is_contiguous(const ArrayView& view) {
  auto stride = static_cast<std::int64_t>(info(view.dtype).size);
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return false;
    stride *= view.shape[axis];
  }
  return true;
}

class Buffers {
 public:
  // Batch normalization writes its statistics without touching their version, so small buffers are read every time.
  // A larger one is read only when its version changes, and is copied only if `copy_all`.
  static constexpr std::int64_t kSmall = 1 << 14;

  explicit Buffers(bool copy_all) : copy_all_(copy_all) {}

  void add(nb::handle module, nb::object key, bool is_variance) {
    Slot& slot = slots_.emplace_back();
    slot.module = checked(PyWeakref_NewRef(module.ptr(), nullptr));
    slot.key = std::move(key);
    slot.is_variance = is_variance;
  }

  [[nodiscard]] nb::object get(std::size_t position) const {
    const Slot& slot = slots_.at(position);
    const nb::object module = referent(slot.module);
    if (module.is_none()) return nb::none();
    const nb::object buffers = nb::getattr(module, buffers_);
    if (!PyDict_Check(buffers.ptr())) return nb::none();
    PyObject* buffer = PyDict_GetItem(buffers.ptr(), slot.key.ptr());
    return nb::borrow(buffer == nullptr ? Py_None : buffer);
  }

  // Gives the positions of those that the engine cannot copy.
  std::vector<std::size_t> keep() {
    std::vector<std::size_t> left;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = slots_[i];
      const nb::object buffer = get(i);
      const std::optional<ArrayView> view = buffer.is_none() ? std::nullopt : view_tensor(buffer.ptr());
      if (!view || !is_contiguous(*view)) {
        slot.copy.clear();
        if (!buffer.is_none()) left.push_back(i);
      } else if (view->count() <= kSmall || (copy_all_ && changed(buffer, slot.copied))) {
        slot.copy.assign(static_cast<const char*>(view->data), view->count() * info(view->dtype).size);
      } else if (!copy_all_) {
        slot.copy.clear();
      }
    }
    return left;
  }

  [[nodiscard]] nb::bytearray copy(std::size_t position) const {
    const std::string& copy = slots_.at(position).copy;
    return nb::bytearray(copy.data(), copy.size());
  }

  // Gives the positions of those that may be invalid, or that the engine cannot read.
  std::vector<std::size_t> check() {
    std::vector<std::size_t> doubtful;
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = slots_[i];
      const nb::object buffer = get(i);
      if (buffer.is_none()) continue;
      const std::optional<ArrayView> view = view_tensor(buffer.ptr());
      if (!view) {
        doubtful.push_back(i);
      } else if (is_float(view->dtype) && (view->count() <= kSmall || slot.is_variance || changed(buffer, slot.read))) {
        const Stats stats = scan(*view);
        const bool doubt = stats.bad() || (slot.is_variance && stats.min < 0);
        if (doubt || slot.doubted) doubtful.push_back(i);
        slot.doubted = doubt;
      }
    }
    return doubtful;
  }

 private:
  using Stamp = std::pair<PyObject*, std::int64_t>;

  struct Slot {
    nb::object module, key;
    std::string copy;
    Stamp copied{}, read{};
    bool is_variance = false;
    bool doubted = true;  // so that Python hears when it is valid, once
  };

  static bool changed(const nb::object& buffer, Stamp& stamp) {
    const Torch& torch = Tape::context()->torch;
    const Torch::Unobserved unobserved(torch);
    const Stamp now{buffer.ptr(), torch.version(buffer.ptr())};
    return std::exchange(stamp, now) != now;
  }

  std::vector<Slot> slots_;
  nb::object buffers_ = intern("_buffers");
  bool copy_all_;
};

}  // namespace

void bind_buffers(nb::module_& module) {
  nb::class_<Buffers>(module, "Buffers")
      .def(nb::init<bool>(), "copy_all"_a)
      .def_ro_static("SMALL", &Buffers::kSmall)
      .def("add", &Buffers::add)
      .def("get", &Buffers::get)
      .def("keep", &Buffers::keep)
      .def("copy", &Buffers::copy)
      .def("check", &Buffers::check);
}

}  // namespace firstfault::python
