// Finds overflows in hand-written clips and updates. They scale gradients to zero, so the loss and the weights stay
// finite.
#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <cmath>

#include "tape/tape.h"
#include "tape/values.h"

namespace firstfault::python {
namespace {

// Returns whether a plain number among the arguments makes the result zero, as `limit / norm.item()` does.
bool has_zero_factor(const Invocation& call, unsigned traits) {
  const auto is_zero = [](PyObject* value) {
    return value != nullptr && PyFloat_Check(value) && PyFloat_AS_DOUBLE(value) == 0;
  };
  for (const nb::handle value : call.args) {
    if ((traits & kMultiplies) != 0 && is_zero(value.ptr())) return true;
    if ((traits & kDivides) != 0 && PyFloat_Check(value.ptr()) && std::isinf(PyFloat_AS_DOUBLE(value.ptr()))) {
      return true;
    }
  }
  return call.kwargs != nullptr && is_zero(PyDict_GetItemString(call.kwargs, "alpha"));
}

bool divides_by(const Invocation& call, unsigned traits, std::size_t position) {
  if (position > 0) return (traits & kDivides) != 0;
  if ((traits & kRaises) == 0 || call.size() < 2) return (traits & kInverts) != 0;
  PyObject* power = call[1];
  return (PyFloat_Check(power) || PyLong_Check(power)) && nb::cast<double>(nb::handle(power)) < 0;
}

bool is_all_zero(const ArrayView& view) { return view.count() > 0 && view.at(0) == 0 && norm_of(view) == 0; }

}  // namespace

void Tape::before_gradient_arithmetic(const Invocation& call, Pending& pending) {
  Entry& entry = *pending.entry;
  bool stalls = overflowed_ && has_zero_factor(call, entry.traits);
  for (std::size_t i = 0; i < entry.arguments.size() && !stalls; ++i) {
    const bool computed = (entry.arguments[i].lineage & (kFromGradient | kIsGradient | kIsParameter)) == kFromGradient;
    if (!computed || !divides_by(call, entry.traits, i)) continue;
    const std::optional<ArrayView> view = view_on_host(pending.inputs[i].ptr());
    if (!view || is_finite(*view) || scan(*view).nan > 0) continue;
    stalls = true;
    hooks.attr("by_hand").attr("state").attr("infinite_divisor")(pending.entry, i);
  }
  if (!stalls) return;
  stalled = true;
  entry.lineage |= kStalled;
}

void Tape::after_gradient_arithmetic(Pending& pending) {
  if (overflowed_ || backward_passes_ == 0 || pending.outputs.size() != 1) return;
  if (context_.torch.count(pending.outputs.front().ptr()) != 1) return;
  const std::optional<double> number = number_in(pending.outputs.front().ptr());
  if (!number && is_elsewhere(pending.outputs.front())) {
    hooks.attr("number_elsewhere")(pending.entry, pending.outputs.front());
  }
  if (!std::isinf(number.value_or(0))) return;
  overflowed_ = true;
  hooks.attr("overflowed")(pending.entry, pending.outputs.front());
}

void Tape::note_hook(const Invocation& call) {
  PyObject* tensor = call[0];
  if (!context_.torch.is_leaf(tensor)) return;
  nb::object reference = checked(PyWeakref_NewRef(tensor, nullptr));
  const auto is_same = [&](const HookedParameter& known) { return known.parameter.is(reference); };
  if (std::ranges::none_of(context_.hooked, is_same)) context_.hooked.push_back({std::move(reference)});
}

// A clip in a hook runs where nothing is taped. All that it leaves to see is a gradient that has just become zero.
void Tape::check_hooked_gradients() {
  const Torch::Unobserved unobserved(context_.torch);
  const nb::list wiped;
  std::erase_if(context_.hooked, [](const HookedParameter& known) { return referent(known.parameter).is_none(); });
  for (HookedParameter& known : context_.hooked) {
    const nb::object parameter = referent(known.parameter);
    const std::optional<ArrayView> view =
        parameter.is_none() ? std::nullopt : view_on_host(context_.torch.grad(parameter.ptr()).ptr());
    const bool is_zero = view && is_float(view->dtype) && is_all_zero(*view);
    if (!std::exchange(known.was_zero, is_zero) && is_zero) PyList_Append(wiped.ptr(), parameter.ptr());
  }
  if (!wiped.empty()) hooks.attr("clips").attr("zero_after_hooks")(wiped);
}

}  // namespace firstfault::python
