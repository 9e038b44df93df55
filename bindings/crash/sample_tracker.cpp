// Notes each sample of a batch in the crash log, as a watched DataLoader fetches it.
#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>
#include <optional>

#include "firstfault/crash.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

using crash::RecordScope;

constexpr std::size_t kBatchNote = 1;

// Only types whose __index__ is known to run none of the program's code.
std::int64_t index_of(PyObject* key) {
  if (!PyLong_Check(key) && !std::string_view(Py_TYPE(key)->tp_name).starts_with("numpy.int")) {
    return RecordScope::kNoIndex;
  }
  const std::int64_t index = PyLong_AsLongLong(key);
  if (index != -1 || PyErr_Occurred() == nullptr) return index;
  PyErr_Clear();
  return RecordScope::kNoIndex;
}

// Iterates over the batch's keys, and so knows which sample the fetcher has come to.
class SampleTracker {
 public:
  explicit SampleTracker(nb::object keys) : keys_(std::move(keys)) {}

  // Notes a list of indices as 64-bit integers. False if there is something else in it.
  [[nodiscard]] bool note_indices() const {
    if (!PyList_CheckExact(keys_.ptr())) return false;
    std::array<std::int64_t, crash::kNoteBytes / sizeof(std::int64_t)> indices;
    const std::size_t count = std::min<std::size_t>(PyList_GET_SIZE(keys_.ptr()), indices.size() - 1);
    indices[0] = 0;  // which no pickle starts with
    for (std::size_t position = 0; position < count; ++position) {
      indices[position + 1] = index_of(PyList_GET_ITEM(keys_.ptr(), position));
      if (indices[position + 1] == RecordScope::kNoIndex) return false;
    }
    crash::write_note(kBatchNote, {reinterpret_cast<const char*>(indices.data()), (count + 1) * sizeof(std::int64_t)});
    return true;
  }

  bool begin(const nb::bytes& loader) {
    loader_ = loader;
    const std::int64_t index = index_of(keys_.ptr());
    scope_.emplace(index, name());
    return index != RecordScope::kNoIndex || note_indices();
  }

  void end() { scope_.reset(); }

  static PyObject* next(PyObject* object) {
    SampleTracker& self = *nb::inst_ptr<SampleTracker>(object);
    PyObject* keys = self.keys_.ptr();
    const bool more = PyList_CheckExact(keys) && self.position_ < PyList_GET_SIZE(keys);
    PyObject* key = more ? Py_NewRef(PyList_GET_ITEM(keys, self.position_++)) : nullptr;
    if (self.scope_) self.scope_->move_to(more ? index_of(key) : RecordScope::kNoIndex, self.name());
    return key;
  }

 private:
  [[nodiscard]] std::string_view name() const { return {loader_.c_str(), loader_.size()}; }

  nb::object keys_;
  nb::bytes loader_;
  Py_ssize_t position_ = 0;
  std::optional<RecordScope> scope_;
};

}  // namespace

void bind_sample_tracker(nb::module_& module) {
  static std::array<PyType_Slot, 3> slots{{{Py_tp_iter, reinterpret_cast<void*>(PyObject_SelfIter)},
                                           {Py_tp_iternext, reinterpret_cast<void*>(SampleTracker::next)},
                                           {0, nullptr}}};
  nb::class_<SampleTracker>(module, "SampleTracker", nb::type_slots(slots.data()))
      .def(nb::init<nb::object>(), nb::arg().none())
      .def("begin", &SampleTracker::begin)
      .def("end", &SampleTracker::end);
}

}  // namespace firstfault::python
