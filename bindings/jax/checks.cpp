#include "jax/checks.h"

#include <algorithm>
#include <cmath>

#include "arrays.h"
#include "firstfault/scan.h"
#include "unlocked.h"

namespace firstfault::python::jax {
namespace {

constexpr std::int64_t kLarge = std::int64_t{1} << 20U;
constexpr std::int64_t kMostCompared = 4096;  // `is_multiple` in Python looks at so many values, and at the last

bool holds_sound_values(const ArrayView& view, bool squares, unsigned threads) {
  if (squares) {
    const Stats stats = scan(view, threads);
    return !stats.bad() && !(stats.min < 0);
  }
  double norm = 0;
  checked_norms({&view, 1}, {&norm, 1}, threads);
  return !std::isnan(norm);
}

// Returns true only if `after` cannot be `before` times one number, which is all that gradients of 0 would do to it.
bool is_no_multiple(const Sample& before, const Sample& after) {
  constexpr std::array kEpsilons{0x1p-52, 0x1p-23, 0x1p-10, 0x1p-7, 0x1p-3, 0x1p-2};
  const double epsilon = kEpsilons.at(static_cast<std::size_t>(after.type));
  const double tiny = info(after.type).smallest / epsilon;
  for (std::size_t at = 1; at < after.values.size(); ++at) {
    const double a = before.values[at - 1], b = before.values[at], c = after.values[at - 1], d = after.values[at];
    if (std::abs(a * d - b * c) > 16 * epsilon * std::abs(a * b) + 2 * tiny * (std::abs(a) + std::abs(b))) return true;
    if (a == 0 && std::abs(c) > tiny) return true;
  }
  return false;
}

}  // namespace

// Returns the array itself or its substitute, or null if it is gone. A substitute has been waited for.
PyObject* Checker::value_of(PyObject* array) const {
  const Jax& jax = Jax::shared();
  if (PyDict_GET_SIZE(substitutes_.ptr()) == 0 || !jax.is_gone(array)) return array;
  PyObject* found = PyDict_GetItem(substitutes_.ptr(), checked(PyLong_FromVoidPtr(array)).ptr());
  return found != nullptr && jax.wait_for(found) ? found : array;
}

// Returns a result that is still there. All the results of one call are ready together.
PyObject* Checker::witness(const Call& call) const {
  const Step& step = *call.step;
  for (const std::size_t at : {step.loss.value_or(step.first.result), step.first.result}) {
    if (PyObject* result = item(call.results, at); !Jax::shared().is_gone(result)) return result;
  }
  return nullptr;
}

bool Checker::is_ready(const Call& call) const {
  PyObject* result = call.is_done ? nullptr : witness(call);
  return result == nullptr || Jax::shared().is_ready(result);
}

bool Checker::wait_for(Call& call) const {
  if (call.is_done) return true;
  PyObject* result = witness(call);
  return call.is_done =
             Jax::shared().wait_for(result != nullptr ? result : value_of(item(call.results, call.step->first.result)));
}

bool Checker::is_sound(const Call& call, const Slot& slot) const {
  PyObject* array = value_of(item(call.results, slot.result));
  const auto view = Jax::shared().view(array);
  if (!view) return false;
  if (view->count() < kLarge) return holds_sound_values(*view, slot.squares, 1);
  // Other threads run meanwhile, and borrowing keeps them from freeing the memory.
  const auto borrowed = try_borrow(array);
  const UnlockedIfLarge unlocked(std::span(&*view, borrowed ? 1 : 0));
  return holds_sound_values(*view, slot.squares, 0);
}

std::optional<Sample> Checker::sample_of(PyObject* array) const {
  const auto view = Jax::shared().view(value_of(array));
  if (!view || view->count() == 0) return std::nullopt;
  Sample sample{.values = {view->at(view->count() - 1)}, .type = view->dtype, .is_single = view->count() == 1};
  const auto others = static_cast<std::int64_t>(sample.values.size()) - 1;
  const std::int64_t stride = std::max<std::int64_t>(std::min(view->count(), kMostCompared) / others - 1, 1);
  for (std::int64_t at = 0; at < others; ++at) sample.values.at(at + 1) = view->at(at * stride % view->count());
  return sample;
}

bool Checker::sample_arguments(Call& call) const {
  for (const auto* slots : {&call.step->clipped, &call.step->guarded}) {
    for (const Slot& slot : *slots) {
      PyObject* argument = item(call.arguments, slot.argument);
      const auto sample = Jax::shared().wait_for(argument) ? sample_of(argument) : std::nullopt;
      if (!sample) return false;
      call.samples.push_back(*sample);
    }
  }
  return true;
}

bool Checker::has_moved(const Call& call) const {
  const Step& step = *call.step;
  const auto differs = [&](const Slot& slot, std::size_t position, bool may_decay) {
    const auto before =
        position < call.samples.size() ? call.samples[position] : sample_of(item(call.arguments, slot.argument));
    const auto after = before ? sample_of(item(call.results, slot.result)) : std::nullopt;
    if (!before || !after) return false;
    const bool any_change_counts = !may_decay || (after->is_single && step.clips_per_tensor);
    return any_change_counts ? before->values != after->values : is_no_multiple(*before, *after);
  };
  // One tensor that moves shows that a clip of all the gradients together has not wiped them.
  bool has_gradients = step.clips_per_tensor || step.clipped.empty();
  for (std::size_t at = 0; at < step.clipped.size() && has_gradients == step.clips_per_tensor; ++at) {
    has_gradients = differs(step.clipped[at], at, true);
  }
  bool has_updated = step.guarded.empty();
  for (std::size_t at = 0; at < step.guarded.size() && !has_updated; ++at) {
    has_updated = differs(step.guarded[at], step.clipped.size() + at, false);
  }
  if (has_updated) call.note_update();
  // Python is given the last of the few, and counts on from there.
  return has_gradients && (has_updated || call.few_dropped().value_or(kFewDropped) < kFewDropped);
}

bool Checker::read(Call& call) const {
  const Step& step = *call.step;
  if (call.is_read) return true;
  const bool has_probes = !step.transient.empty() || !step.clipped.empty() || !step.guarded.empty();
  if ((step.loss || has_probes) && !wait_for(call)) return false;
  if (step.loss) {
    const auto view = Jax::shared().view(value_of(item(call.results, *step.loss)));
    if (!view) return false;
    const Stats stats = view->count() == 1 ? Stats{} : scan(*view);
    const double loss = view->count() == 1 ? view->at(0) : stats.max;
    if (stats.bad() || !std::isfinite(loss)) return false;
    call.loss = loss;
  }
  const auto is_sound_here = [&](const Slot& slot) { return is_sound(call, slot); };
  return call.is_read = std::ranges::all_of(step.transient, is_sound_here) && has_moved(call);
}

bool Checker::scan_lasting(Call& call) const {
  return wait_for(call) &&
         std::ranges::all_of(call.step->lasting, [&](const Slot& slot) { return is_sound(call, slot); });
}

}  // namespace firstfault::python::jax
