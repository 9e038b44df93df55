// Makes the checks around taped calls. Each is a few comparisons, or one pass over values that are in cache.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "arrays.h"
#include "firstfault/scan.h"
#include "tape/tape.h"
#include "tape/values.h"
#include "tape/written.h"

namespace firstfault::python {
namespace {

constexpr int kMostBackwardPasses = 32;
constexpr std::int64_t kMostMeasured = 1 << 18;
// Copying so much takes about a hundredth of the time of the smallest such call.
constexpr std::int64_t kCopyBytesPerFunction = 128, kCopyBytesPerOtherCall = 2048;

Buffers& buffers_of(nb::handle watcher) { return nb::cast<Buffers&>(nb::handle(PyTuple_GET_ITEM(watcher.ptr(), 0))); }

}  // namespace

bool Tape::any_bad(const std::vector<nb::object>& tensors, bool allow_negative_infinity) {
  std::vector<nb::object> elsewhere;
  for (const nb::object& tensor : tensors) {
    if (context_.torch.is_plainly_below(tensor.ptr())) continue;
    std::optional<ArrayView> view = view_on_host(tensor.ptr());
    if (!view) view = view_sparse_values(tensor.ptr());
    if (!view) {
      elsewhere.push_back(tensor);
    } else if (!is_finite(*view)) {
      const Stats stats = scan(*view);
      if (!allow_negative_infinity || stats.nan > 0 || stats.inf > stats.negative_inf) return true;
    }
  }
  return !elsewhere.empty() && hooks.attr("any_bad")(as_list(elsewhere), allow_negative_infinity).is(Py_True);
}

bool Tape::reads_finite_number(const Invocation& call) const {
  if ((call.traits & kReadsOut) == 0 || following || behind || call.size() == 0) return false;
  const Torch& torch = context_.torch;
  if (torch.is_plain(call[0]) && torch.count(call[0]) == 1 && torch.is_plainly_below(call[0])) return true;
  const std::optional<ArrayView> view = view_on_host(call[0]);
  return view && (!is_float(view->dtype) || (view->count() == 1 && std::isfinite(view->at(0))));
}

void Tape::check_before(const Invocation& call, Pending& pending) {
  const Entry& entry = *pending.entry;
  if (entry.kind == Kind::module) before_module(call, pending);
  if (entry.kind == Kind::backward) before_backward(pending);
  if (entry.kind == Kind::function && backward_passes_ > 0 && (entry.lineage & kFromGradient) != 0) {
    before_gradient_arithmetic(call, pending);
  }
  if ((entry.kind == Kind::module && !entry.weak) || (entry.traits & kRefusesNan) != 0) before_assert(call, pending);
  copy_allowance_ += entry.kind == Kind::function ? kCopyBytesPerFunction : kCopyBytesPerOtherCall;
  if ((entry.traits & (kWrites | kMarks)) != 0) before_write(call, pending);
}

// A module without weights, such as a loss, has the traits of its class.
void Tape::before_assert(const Invocation& call, Pending& pending) {
  if (pending.inputs.empty() || !is_elsewhere(pending.inputs.front())) return;
  if (call.kind == Kind::module && (context_.traits_of(nb::handle(call.subject).type().ptr()) & kRefusesNan) == 0)
    return;
  commit(pending);
  hooks.attr("before_assert")(pending.entry, pending.inputs.front());
}

// Gives what watches the module's buffers, or None.
nb::object Tape::keep_buffers(PyObject* module, bool training) {
  nb::object watcher = watchers_.get(module);
  if (!watcher.is_valid()) {
    watcher = hooks.attr("first_call")(nb::handle(module));
    watchers_.set(module, watcher);
  }
  if (training && !watcher.is_none()) {
    Buffers& buffers = buffers_of(watcher);
    if (std::exchange(buffers.kept_in, context_.epoch) != context_.epoch) {
      if (const auto left = buffers.keep(); !left.empty()) watcher[1].attr("keep")(left);
    }
  }
  return watcher;
}

void Tape::check_buffers(nb::handle watcher, const Pending& pending) {
  const std::vector<std::size_t> doubtful = buffers_of(watcher).check(pending.outputs);
  if (!doubtful.empty()) watcher[1].attr("check")(doubtful, pending.entry, as_list(pending.outputs));
}

void Tape::before_module(const Invocation& call, Pending& pending) {
  const Entry& entry = *pending.entry;
  context_.count_call();
  pending.watcher = keep_buffers(call.subject, entry.training);

  if (input_measured_ || !entry.grad_enabled || !entry.weak || pending.inputs.empty()) return;
  input_measured_ = true;
  if (!std::exchange(inputs_noted, true)) hooks.attr("first_inputs")(as_list(pending.inputs));
  std::optional<ArrayView> view = view_on_host(pending.inputs.front().ptr());
  input_scale_ = Observation::kUnknown;
  if (!view) {
    input_shape_ =
        InputShape::of(nb::cast<std::vector<std::int64_t>>(hooks.attr("input_elsewhere")(pending.inputs[0])));
    return;
  }
  input_shape_ = InputShape::of(std::span(view->shape).first(view->rank));
  if (!is_float(view->dtype) || view->count() == 0) return;
  if (view->count() > kMostMeasured) {
    view->shape[0] = std::max<std::int64_t>(1, view->shape[0] * kMostMeasured / view->count());
  }
  input_scale_ = norm_of(*view) / std::sqrt(static_cast<double>(view->count()));
}

void Tape::before_backward(Pending& pending) {
  context_.has_backward = true;
  if (alert) hooks.attr("before_backward")();
  // Accumulation would pin every micro-batch. Once the gradients so far are seen to be finite, none is needed.
  if (backward_passes_ > 0 && (unreleased_bytes_ > Entries::kBudget || backward_passes_ % kMostBackwardPasses == 0)) {
    hooks.attr("accumulated")();
  }
  ++backward_passes_;
  overflowed_ = stalled = false;
  pending.entry->pinned = true;
  commit(pending);
  if (uncleared_.size() % kMostBackwardPasses == 0) {
    std::erase_if(uncleared_, [&](EntryId id) { return entries_.find(id) == nullptr; });
  }
  uncleared_.push_back(pending.entry->id);
}

void Tape::check_after(const Invocation& call, Pending& pending, PyObject* result) {
  Entry& entry = *pending.entry;
  if (entry.kind == Kind::backward) return after_backward(pending);
  if ((entry.traits & kExposes) != 0) return after_exposure(pending);
  if (pending.updates_parameter) return after_update(call, pending);

  assign_outputs(pending, result);
  if (call.kind == Kind::function) note_origins(pending, result);
  if ((entry.traits & kDifferentiates) != 0) {
    context_.has_backward = true;
    backward_passes_ = std::max(backward_passes_, 1);
    if (call.kind == Kind::function && !pending.inputs.empty()) {
      loss_ = number_in(pending.inputs.front().ptr()).value_or(loss_);
    }
  }
  if (holding) {
    hooks.attr("hold")(pending.entry, as_list(pending.inputs), as_list(pending.outputs));
  } else if (following) {
    hooks.attr("follow")(pending.entry, as_list(pending.inputs), as_list(pending.outputs));
  }
  if ((entry.traits & (kReadsOut | kInspects)) != 0) after_reading(pending, result);
  if ((entry.lineage & kFromGradient) != 0) after_gradient_arithmetic(pending);
  if (pending.watcher.is_valid() && !pending.watcher.is_none()) check_buffers(pending.watcher, pending);
  if (pending.backward_passes == 0) {
    for (const nb::object& watcher : pending.watchers) check_buffers(watcher, pending);
  }

  const bool evaluates = (call.kind == Kind::module || (entry.traits & kLoss) != 0) && !entry.grad_enabled &&
                         (entry.lineage & kFromModel) != 0;
  if (!evaluates) return;
  if (std::ranges::any_of(pending.outputs, is_elsewhere) &&
      hooks.attr("puts_off_output")(pending.entry, as_list(pending.inputs), as_list(pending.outputs)).is(Py_True)) {
    return;
  }
  if (any_bad(pending.outputs, call.kind == Kind::module)) {
    hooks.attr("bad_output")(pending.entry, as_list(pending.inputs), as_list(pending.outputs));
  } else if (pending.held > Entries::kBudget) {
    entry.make_constant();
  } else if (call.kind == Kind::module) {
    entries_.settle();
  }
}

// The arithmetic of a training step is left to that step's own checks, and costs nothing here.
void Tape::note_origins(const Pending& pending, PyObject* result) {
  const Entry& entry = *pending.entry;
  if ((entry.traits & kReadsOut) != 0 && !pending.inputs.empty() && !PyUnicode_Check(result) &&
      context_.origins.of_bad(pending.inputs.front().ptr()).is_valid() && any_bad({pending.inputs.front()}, false)) {
    hooks.attr("bad_value_leaves")(pending.inputs.front(), nb::handle(result));
  }
  if (pending.outputs.empty() || (entry.traits & (kMarks | kSetsGradient | kDifferentiates)) != 0) return;
  if ((entry.lineage & (kFromBatch | kFromModel)) == kFromBatch) return;
  if (backward_passes_ > 0 && (entry.lineage & kFromGradient) != 0) return;
  if (entry.grad_enabled && std::ranges::any_of(entry.arguments, &Argument::needs_grad)) return;
  if (pending.writes_few_finite) {  // which can only have removed the last bad value
    PyObject* target = pending.inputs.front().ptr();
    if (!context_.origins.of_bad(target).is_valid() || context_.origins.is_still_bad(target)) return entries_.settle();
  }
  if (context_.origins.note(entry, pending.inputs, pending.outputs)) entries_.settle();
}

void Tape::after_backward(Pending& pending) {
  entries_.consume(*pending.entry);
  if (!context_.hooked.empty()) check_hooked_gradients();
  if (pending.inputs.empty()) return;
  const nb::object& root = pending.inputs.front();
  const std::optional<double> value = number_in(root.ptr());
  loss_ = value.value_or(Observation::kUnknown);
  if (!value || !std::isfinite(*value) || skipping) hooks.attr("after_backward")(pending.entry, root);
}

void Tape::after_reading(Pending& pending, PyObject* result) {
  if ((pending.entry->lineage & kFromModel) == 0 || pending.inputs.empty()) return;
  std::optional<double> number =
      PyFloat_Check(result) ? PyFloat_AS_DOUBLE(result) : number_in(pending.inputs.front().ptr());
  if (behind || (!number && is_elsewhere(pending.inputs.front()))) {
    commit(pending);
    const nb::object found = hooks.attr("read_elsewhere")(pending.entry, pending.inputs.front(), number.has_value());
    if (!found.is_none()) number = nb::cast<double>(found);
  }
  const bool only_evaluates = !context_.has_backward && !context_.has_optimizer;
  if (number ? std::isfinite(*number) : !only_evaluates || !any_bad({pending.inputs.front()}, true)) return;
  commit(pending);
  hooks.attr("bad_reading")(pending.entry, pending.inputs.front());
}

void Tape::after_exposure(Pending& pending) {
  commit(pending);
  if (!pending.entry->constant || pending.inputs.empty()) return;
  PyObject* tensor = pending.inputs.front().ptr();
  const Slot* known = entries_.slot(tensor);
  if (known == nullptr) return;
  Slot slot = *known;
  slot.producer = pending.entry->id;
  entries_.assign(tensor, slot);
}

}  // namespace firstfault::python
