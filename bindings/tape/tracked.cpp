#include "tape/tracked.h"

#include <algorithm>
#include <ranges>

#include "arrays.h"
#include "tape/written.h"

namespace firstfault::python {
namespace {

// Tells which tracked tensors a view of PyTorch's reaches.
class Overlap {
 public:
  explicit Overlap(const ArrayView& view) : first_(reinterpret_cast<std::uintptr_t>(view.data)), last_(first_) {
    for (int axis = 0; axis < view.rank; ++axis)
      last_ += std::max<std::int64_t>(view.shape[axis] - 1, 0) * view.strides[axis];
  }

  bool operator()(const TrackedTensor* tracked) const {
    const auto begin = reinterpret_cast<std::uintptr_t>(tracked->written.memory().data());
    return last_ >= begin && first_ < begin + tracked->written.memory().size();
  }

 private:
  std::uintptr_t first_, last_;
};

}  // namespace

TrackedTensor::Change TrackedTensor::follow(PyObject* tensor, const ArrayView& view) {
  const Torch& torch = Torch::shared();
  const std::int64_t version = torch.version(tensor);
  const std::span<const std::byte> memory = memory_of(view);
  Change change = version == explained_ ? Change::listed : Change::unseen;
  if (!storage_.is_valid() || peek(storage_) == nullptr || torch.counter(tensor) != counter_ || view.data != data_ ||
      memory.size() != written.memory().size()) {
    storage_ = checked(PyWeakref_NewRef(torch.storage_object(tensor).ptr(), nullptr));
    written = WrittenBlocks(view);
    change = Change::replaced;
  }
  counter_ = torch.counter(tensor);
  data_ = view.data;
  explained_ = version;
  return change;
}

TrackedWrite::TrackedWrite(const Invocation& call) noexcept : call_(call) {
  static PyObject* const out = PyUnicode_InternFromString("out");
  PyObject* given = call.keyword(out);
  if (given == nullptr && writes_first(call.traits) && call.size() > 0) given = call[0];
  if (given == nullptr) return;
  std::span<PyObject*> tensors(&given, 1);
  if (PyList_Check(given) || PyTuple_Check(given)) {
    tensors = std::span(PySequence_Fast_ITEMS(given), PySequence_Fast_GET_SIZE(given));
  }
  for (PyObject* tensor : tensors) {
    if (!is_tensor(tensor) || Torch::shared().storage(tensor) == 0) continue;
    const std::optional<ArrayView> view = view_on_host(tensor);
    if (view && std::ranges::any_of(TrackedTensor::all, Overlap(*view))) {
      targets_.push_back({nb::borrow(tensor), Torch::shared().version(tensor)});
    }
  }
}

void TrackedWrite::note() noexcept {
  for (const Target& target : targets_) {
    const std::optional<ArrayView> view = view_on_host(target.tensor.ptr());
    if (!view) continue;
    // This may call PyTorch, and so comes before the loop: another thread can change the list meanwhile.
    Part part{*view, {}};
    try {
      part = written_part(call_, *view);
    } catch (const std::exception&) {
      continue;
    }
    const std::int64_t version = Torch::shared().version(target.tensor.ptr());
    const std::uintptr_t counter = Torch::shared().counter(target.tensor.ptr());
    for (TrackedTensor* tracked : TrackedTensor::all | std::views::filter(Overlap(*view))) {
      tracked->written.add(part);
      // A write through `.data` counts on a version of its own, and leaves the tensor's as it was.
      if (counter == tracked->counter_ && target.version == tracked->explained_) tracked->explained_ = version;
    }
  }
}

}  // namespace firstfault::python
