#include "tape/buffers.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <ctime>
#include <utility>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/values.h"

using namespace nanobind::literals;

namespace firstfault::python {
namespace {

using Change = TrackedTensor::Change;

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

Worst worst_in(const ArrayView& view) { return is_finite(view) ? Worst::finite : worst_of(scan(view)); }

}  // namespace

// Decides how much of a buffer to read now, when it is not known what was written. That is all of it if the program has
// worked for long enough since the last time, or if the call's outputs are bad.
class Buffers::Allowance {
 public:
  Allowance(std::optional<double> since, std::int64_t total_blocks, std::span<const nb::object> outputs)
      : since_(since), total_blocks_(total_blocks), outputs_(outputs) {}

  std::int64_t blocks_of(std::int64_t size) {
    asked_blocks += size;
    if (!share_) share_ = share();
    return static_cast<std::int64_t>(std::ceil(*share_ * static_cast<double>(size)));
  }

  std::int64_t asked_blocks = 0;

 private:
  [[nodiscard]] double share() const {
    constexpr double kBlocksEachSecond = 1e6;  // reading them takes about 2% of that second
    constexpr double kFewestBlocks = 2048;
    const auto is_bad = [](const nb::object& output) {
      const std::optional<ArrayView> view = view_on_host(output.ptr());
      return view && is_float(view->dtype) && worst_in(*view) > Worst::negative_inf;
    };
    if (!since_) return 1;
    const double blocks = std::max(kFewestBlocks, (thread_seconds() - *since_) * kBlocksEachSecond);
    const double share = blocks / static_cast<double>(total_blocks_);
    return share >= 1 || std::ranges::any_of(outputs_, is_bad) ? 1 : share;
  }

  std::optional<double> since_;
  std::int64_t total_blocks_;
  std::span<const nb::object> outputs_;
  std::optional<double> share_;
};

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
    const bool is_large = view && view->count() > TrackedTensor::kSmall;
    if (is_large && copy_all_ && is_contiguous(*view)) {
      refresh_copy(slot, buffer, *view);
      continue;
    }
    slot.copied.reset();
    if (view && !is_large && is_contiguous(*view)) {
      slot.copy.assign(static_cast<const char*>(view->data), view->count() * info(view->dtype).size);
    } else {
      slot.copy.clear();
      if (!buffer.is_none() && (copy_all_ || !is_large)) left.push_back(i);
    }
  }
  return left;
}

void Buffers::refresh_copy(Slot& slot, const nb::object& buffer, const ArrayView& view) {
  if (!slot.copied) slot.copied = std::make_unique<TrackedTensor>();
  WrittenBlocks& written = slot.copied->written;
  if (slot.copied->follow(buffer.ptr(), view) == Change::unseen) written.add_all();
  if (written.all()) slot.copy.assign(static_cast<const char*>(view.data), written.memory().size());
  for (const WrittenBlocks::Range range : written.ranges()) {
    const std::span<const std::byte> part = written.memory(range);
    std::memcpy(&slot.copy[part.data() - written.memory().data()], part.data(), part.size());
  }
  written.clear();
}

nb::bytearray Buffers::copy(std::size_t position) const {
  const std::string& copy = slots_.at(position).copy;
  return nb::bytearray(copy.data(), copy.size());
}

void Buffers::tolerate(std::size_t position, Worst worst) {
  Slot& slot = slots_.at(position);
  slot.tolerated = worst;
  // Anything worse is about to be undone, or is gone already, by a write that may not be seen.
  if (slot.large && slot.large->norms.worst() > worst) slot.large->tracked.written.add_all();
}

bool Buffers::is_late(std::size_t position) const {
  const Slot& slot = slots_.at(position);
  return slot.large && slot.large->is_late;
}

std::vector<std::size_t> Buffers::check(std::span<const nb::object> outputs) {
  // A step can be undone only if it is the one that wrote the value.
  Allowance allowance(copy_all_ ? std::nullopt : last_sweep_, swept_blocks_, outputs);
  std::vector<std::size_t> doubtful = check(allowance, false);
  if (allowance.asked_blocks > 0) {
    last_sweep_ = thread_seconds();
    swept_blocks_ = allowance.asked_blocks;
  }
  return doubtful;
}

std::vector<std::size_t> Buffers::check_rest(bool whole) {
  for (const Slot& slot : slots_) {
    if (whole && slot.large) slot.large->owed_blocks = slot.large->tracked.written.size();
  }
  Allowance everything(std::nullopt, 0, {});
  return check(everything, true);
}

std::vector<std::size_t> Buffers::check(Allowance& allowance, bool only_owed) {
  std::vector<std::size_t> doubtful;
  for (std::size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (only_owed && (!slot.large || slot.large->owed_blocks == 0)) continue;
    const nb::object buffer = get(i);
    if (buffer.is_none()) continue;
    const std::optional<ArrayView> view = view_on_host(buffer.ptr());
    if (view ? is_float(view->dtype) && is_doubtful(slot, buffer, *view, allowance) : !only_owed) doubtful.push_back(i);
  }
  return doubtful;
}

bool Buffers::is_doubtful(Slot& slot, const nb::object& buffer, const ArrayView& view, Allowance& allowance) {
  const bool is_large = !slot.is_variance && view.count() > TrackedTensor::kSmall;
  if (is_large != (slot.large != nullptr)) slot.large = is_large ? std::make_unique<Large>() : nullptr;
  Worst worst = Worst::finite;
  if (slot.is_variance) {
    const Stats stats = scan(view);
    if (stats.bad() || stats.min < 0) worst = Worst::nan;
  } else if (!is_large) {
    worst = worst_in(view);
  } else {
    Large& large = *slot.large;
    const Change change = large.tracked.follow(buffer.ptr(), view);
    const WrittenBlocks& written = large.tracked.written;
    if (change == Change::listed && written.none() && large.owed_blocks == 0) return false;
    worst = read_large(large, change, view, allowance);
  }
  const bool was_valid = std::exchange(slot.was_valid, worst == Worst::finite);
  return worst == Worst::finite ? !was_valid : worst > slot.tolerated;
}

Worst Buffers::read_large(Large& large, Change change, const ArrayView& view, Allowance& allowance) {
  WrittenBlocks& written = large.tracked.written;
  const std::int64_t size = written.size();
  large.is_late = large.owed_blocks > 0;
  if (size == 0) {
    written.clear();
    large.owed_blocks = 0;
    return worst_in(view);
  }
  if (change == Change::unseen) large.owed_blocks = size;
  if (large.owed_blocks > 0 && !written.all()) {
    const std::int64_t blocks = std::min(allowance.blocks_of(size), large.owed_blocks);
    const std::int64_t end = large.next_block + blocks;
    written.add(WrittenBlocks::Range{large.next_block, end});
    written.add(WrittenBlocks::Range{0, end - size});
    large.next_block = end % size;
    large.owed_blocks -= blocks;
  }
  if (written.all()) large.owed_blocks = large.next_block = 0;
  large.norms.update(written, view.dtype);
  return large.norms.worst();
}

void bind_buffers(nb::module_& module) {
  nb::enum_<Worst>(module, "Worst")
      .value("finite", Worst::finite)
      .value("negative_inf", Worst::negative_inf)
      .value("inf", Worst::inf)
      .value("nan", Worst::nan);
  nb::class_<Buffers>(module, "Buffers")
      .def(nb::init<bool>(), "copy_all"_a)
      .def_ro_static("SMALL", &TrackedTensor::kSmall)
      .def("add", &Buffers::add)
      .def("get", &Buffers::get, nb::sig("def get(self, position: int, /) -> Any"))
      .def_ro("kept_in", &Buffers::kept_in)
      .def("copy", &Buffers::copy)
      .def("check_rest", &Buffers::check_rest)
      .def("tolerate", &Buffers::tolerate)
      .def("is_late", &Buffers::is_late);
}

}  // namespace firstfault::python
