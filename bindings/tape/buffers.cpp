#include "tape/buffers.h"

#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/values.h"

using namespace nanobind::literals;

namespace firstfault::python {
void Buffers::add(nb::handle module, nb::object key, bool is_variance) {
  Slot& slot = slots_.emplace_back();
  slot.module = checked(PyWeakref_NewRef(module.ptr(), nullptr));
  slot.key = std::move(key);
  slot.is_variance = is_variance;
}

nb::object Buffers::get(std::size_t position) const {
  const Slot& slot = slots_.at(position);
  const nb::object module = referent(slot.module);
  if (module.is_none()) return nb::none();
  const nb::object buffers = nb::getattr(module, buffers_);
  if (!PyDict_Check(buffers.ptr())) return nb::none();
  PyObject* buffer = PyDict_GetItem(buffers.ptr(), slot.key.ptr());
  return nb::borrow(buffer == nullptr ? Py_None : buffer);
}

std::vector<std::size_t> Buffers::keep() {
  std::vector<std::size_t> left;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const nb::object buffer = get(i);
    const std::optional<ArrayView> view = buffer.is_none() ? std::nullopt : view_on_host(buffer.ptr());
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

nb::bytearray Buffers::copy(std::size_t position) const {
  const std::string& copy = slots_.at(position).copy;
  return nb::bytearray(copy.data(), copy.size());
}

std::vector<std::size_t> Buffers::check() {
  std::vector<std::size_t> doubtful;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    const nb::object buffer = get(i);
    if (buffer.is_none()) continue;
    const std::optional<ArrayView> view = view_on_host(buffer.ptr());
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

bool Buffers::changed(const nb::object& buffer, Stamp& stamp) {
  const Torch& torch = Torch::shared();
  const Torch::Unobserved unobserved(torch);
  const Stamp now{buffer.ptr(), torch.version(buffer.ptr())};
  return std::exchange(stamp, now) != now;
}

void bind_buffers(nb::module_& module) {
  nb::class_<Buffers>(module, "Buffers")
      .def(nb::init<bool>(), "copy_all"_a)
      .def_ro_static("SMALL", &Buffers::kSmall)
      .def("add", &Buffers::add)
      .def("get", &Buffers::get, nb::sig("def get(self, position: int, /) -> Any"))
      .def_ro("kept_in", &Buffers::kept_in)
      .def("copy", &Buffers::copy);
}

}  // namespace firstfault::python
