// Handles calls that change a tensor in place. A write to a parameter is an update by hand, and is checked as a step
// is.
#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <cmath>

#include "history.h"
#include "tape/copies.h"
#include "tape/survey.h"
#include "tape/tape.h"
#include "tape/values.h"
#include "tape/written.h"

namespace firstfault::python {
namespace {

// A tensor is large beside a write if it has more values than this, and so many times as many as the write is given.
constexpr std::int64_t kFewValues = 1024, kTimesAsMany = 16;
// The hooks see the first few updates that make new parameters, and then one in so many.
constexpr std::int64_t kFirstReplacements = 4, kReplacementPeriod = 1024;

// Returns whether a write replaces the values at its indices, and does not combine them with its own.
bool only_stores(const Invocation& call) {
  static PyObject* const accumulate = PyUnicode_InternFromString("accumulate");
  static PyObject* const reduce = PyUnicode_InternFromString("reduce");
  return (call.traits & kMoves) != 0 && call.keyword(accumulate) != Py_True && call.keyword(reduce) == nullptr &&
         call[call.size() - 1] != Py_True;
}

// Returns the size below which a value can be written, or added to any finite value of the type, with no overflow.
double safe_limit(const Invocation& call, DType type) {
  constexpr double kWide = 1e15;
  return info(type).max > kWide ? kWide : only_stores(call) ? info(type).max : 2;
}

// Returns whether a call's floats are finite, and below the limit.
bool is_within(double limit, const Entry& entry, const std::vector<nb::object>& operands) {
  if (entry.frozen.any_float([&](double value) { return !(std::abs(value) < limit); })) return false;
  return std::ranges::all_of(operands, [&](const nb::object& operand) {
    if (Torch::shared().is_plainly_below(operand.ptr(), static_cast<float>(limit))) return true;
    const std::optional<ArrayView> view = view_on_host(operand.ptr());
    if (!view || !is_float(view->dtype)) return view.has_value();
    return (view->count() == 1 ? std::abs(view->at(0)) : norm_of(*view)) < limit;
  });
}

bool writes_few_finite(const Torch& torch, const Invocation& call, const Entry& entry, PyObject* target,
                       const std::vector<nb::object>& operands) {
  std::int64_t given = 0;
  for (const nb::object& operand : operands) given += torch.count(operand.ptr());
  if (torch.count(target) <= std::max(kFewValues, kTimesAsMany * given)) return false;
  const std::optional<ArrayView> view = view_on_host(target);
  return view && (!is_float(view->dtype) || is_within(safe_limit(call, view->dtype), entry, operands));
}

}  // namespace

void Tape::before_write(const Invocation& call, Pending& pending) {
  Entry& entry = *pending.entry;
  const bool marks = (entry.traits & kMarks) != 0;
  std::vector<nb::object>& operands = pending.outputs;  // which are not needed yet
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    if (marks || !entry.arguments[i].written) operands.push_back(pending.inputs[i]);
  }
  pending.writes_few_finite = (entry.traits & kWritesPart) != 0 && !pending.inputs.empty() &&
                              writes_few_finite(context_.torch, call, entry, pending.inputs.front().ptr(), operands);

  bool parameter = false;
  bool declared = false;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    const Argument& argument = entry.arguments[i];
    if (!argument.written) continue;
    if ((entry.traits & kSetsGradient) != 0 || (argument.lineage & kIsGradient) != 0) {
      if ((entry.traits & kZeroes) != 0 || ((entry.traits & kSetsGradient) != 0 && entry.arguments.size() == 1)) {
        gradients_zeroed();
      } else if (backward_passes_ > 0 && !marks && !manual_update_) {
        gradients_written = entry.pinned = true;
      }
    } else if (marks) {
      // `w = (w - lr * gradient).requires_grad_()` makes a new parameter in place of writing to the old one.
      parameter = (argument.lineage & kFromGradient) != 0 && !argument.needs_grad;
    } else if ((argument.lineage & kIsParameter) != 0) {
      parameter = true;
      declared = declared || !argument.value.is_valid() || argument.weak;
    } else if (argument.value.is_valid() && !entry.constant) {
      keep_overwritten(pending, i);
    }
  }
  if (parameter) before_update(pending, declared);
  operands.clear();
}

void Tape::keep_overwritten(Pending& pending, std::size_t position) {
  PyObject* target = pending.inputs[position].ptr();
  nb::object& before = pending.entry->arguments[position].before;
  if (is_worth_copying(pending, target)) before = copy_before_write(context_.torch, target);
  pending.entry->constant = !before.is_valid();
}

// A small write to a table is not worth a copy of the table, unless the copy is rare or the write may be replayed.
bool Tape::is_worth_copying(const Pending& pending, PyObject* target) {
  if (!pending.writes_few_finite || std::ranges::any_of(pending.entry->arguments, &Argument::needs_grad)) return true;
  if (context_.origins.of_bad(target).is_valid() && !context_.origins.is_placeholder(target)) return true;
  copy_allowance_ = std::min(copy_allowance_, 2 * Entries::kBudget);
  const std::int64_t bytes = context_.torch.bytes(target);
  if (bytes > copy_allowance_) return false;
  copy_allowance_ -= bytes;
  return true;
}

// The call's operands are in `pending.outputs`.
void Tape::before_update(Pending& pending, bool declared) {
  Entry& entry = *pending.entry;
  const bool marks = (entry.traits & kMarks) != 0;
  if (backward_passes_ == 0 && (marks || !context_.has_backward)) {
    return entries_.recycle(std::move(pending.entry));  // initialisation
  }

  pending.updates_parameter = true;
  commit(pending);
  // Between steps it is a constraint or a moving average. Operands that are parameters themselves have been checked.
  const bool in_step = backward_passes_ > 0;
  if (!in_step && is_elsewhere(pending.inputs.front())) {
    pending.put_off = hooks.attr("puts_off_write")(pending.entry, as_list(pending.inputs)).is(Py_True);
    if (pending.put_off) return;
  }
  const auto is_fresh = [](const Argument& argument) {
    return argument.producer >= 0 && (argument.lineage & kIsParameter) == 0;
  };
  if (in_step ? alert || stalled || any_bad(pending.outputs, false)
              : std::ranges::any_of(entry.arguments, is_fresh) && any_bad(pending.outputs, false)) {
    hooks.attr("before_update")(pending.entry, as_list(pending.inputs));
  }
  if (!in_step) return;
  if (!manual_update_) manual_update_counts_ = false;
  manual_update_ = true;
  // Beside an optimizer, such a write is more likely an attack on the input, or a weight decay.
  if (manual_update_counts_ || context_.optimizer_stepped || (!declared && context_.has_optimizer)) return;
  manual_update_counts_ = true;
  begin_manual_update(marks);
}

void Tape::after_update(const Invocation& call, Pending& pending) {
  const Entry& entry = *pending.entry;
  std::vector<nb::object>& targets = pending.outputs;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    if (entry.arguments[i].written) targets.push_back(pending.inputs[i]);
  }
  if ((entry.traits & kMarks) != 0) return entries_.unassign(targets.front().ptr());
  if (pending.put_off) return;
  const bool may_be_part = targets.size() == 1 && context_.torch.count(targets.front().ptr()) > kFewValues;
  const std::optional<ArrayView> view = may_be_part ? view_on_host(targets.front().ptr()) : std::nullopt;
  if (view && is_float(view->dtype) ? is_bad(written_part(call, *view)) : any_bad(targets, false)) {
    hooks.attr("after_bad_update")(pending.entry, as_list(pending.inputs));
  }
}

// `replaces` says that the update makes new parameters, as a sampler does at every move.
void Tape::begin_manual_update(bool replaces) {
  replacements_ = replaces ? replacements_ + 1 : 0;
  if (begin_ordinary_manual_update(replaces)) return;
  manual_progress_ = hooks.attr("updating_by_hand")();
}

// Adds the step to the history with no Python of ours, and returns false if it is one for the hooks.
bool Tape::begin_ordinary_manual_update(bool replaces) {
  static PyObject* const history_name = PyUnicode_InternFromString("history");
  static PyObject* const references_name = PyUnicode_InternFromString("references");
  if (alert || following || behind || !context_.calm || !manual_progress_.is_valid() || manual_progress_.is_none() ||
      (replaces && (replacements_ <= kFirstReplacements || replacements_ % kReplacementPeriod == 0))) {
    return false;
  }
  std::vector<nb::object> gradients;
  const nb::object references = nb::getattr(manual_progress_, references_name);
  if (replaces) {
    gradients = gradients_of_leaves(nb::len(references));
  } else {
    for (const nb::handle reference : nb::borrow<nb::list>(references)) {
      if (peek(reference) == nullptr) return false;
      gradients.push_back(context_.torch.grad(peek(reference)));
    }
  }
  const Survey found = survey(context_.torch, gradients);
  if (gradients.empty() || !found.elsewhere.empty()) return false;
  const nb::object history = nb::getattr(manual_progress_, history_name);
  if (remember_step(nb::cast<StepHistory&>(history), found.norms, nb::tuple())) hooks.attr("by_hand").attr("warn")();
  return true;
}

// Returns the gradients of the tensors that this step has trained, filled up with None to the history's length.
std::vector<nb::object> Tape::gradients_of_leaves(std::size_t count) const {
  std::vector<nb::object> found;
  const auto& all = entries_.all();
  const auto first = std::ranges::lower_bound(all, entries_.generation(), {}, &Entry::generation);
  for (auto entry = first; entry != all.end() && found.size() < count; ++entry) {
    for (const Argument& argument : (*entry)->arguments) {
      if (!argument.needs_grad || (argument.lineage & kIsParameter) == 0 || argument.producer >= 0) continue;
      const nb::object leaf = argument.weak ? referent(argument.value) : argument.value;
      const auto is_leaf = [&](const nb::object& known) { return known.is(leaf); };
      if (leaf.is_valid() && !leaf.is_none() && std::ranges::none_of(found, is_leaf)) found.push_back(leaf);
    }
  }
  for (nb::object& leaf : found) leaf = context_.torch.grad(leaf.ptr());
  found.resize(count, nb::none());
  return found;
}

}  // namespace firstfault::python
