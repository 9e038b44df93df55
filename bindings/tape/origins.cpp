#include "tape/origins.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <cmath>

#include "arrays.h"
#include "firstfault/partial_scan.h"
#include "firstfault/scan.h"
#include "tape/context.h"
#include "tape/copies.h"
#include "tape/values.h"

namespace firstfault::python {
namespace {

// A weight that is NaN spoils every value, so the start of a large result tells. A replay finds what this misses.
constexpr std::int64_t kMostScanned = 1 << 16;
constexpr std::int64_t kOriginBytes = 1 << 14;
constexpr std::size_t kMostOutputs = 1024;

// Returns the tensor's storage, or null if its values are not in the host's memory.
nb::object storage_of(PyObject* tensor) {
  return view_on_host(tensor) ? Torch::shared().storage_object(tensor) : nb::object();
}

bool fills_storage(const ArrayView& view, const nb::object& storage) {
  return nb::cast<std::size_t>(storage.attr("nbytes")()) == view.count() * info(view.dtype).size;
}

// An infinity that was written, or handed in, may well be a mask.
bool was_given_infinity(const Entry& entry, const std::vector<nb::object>& inputs) {
  if (entry.constant) return true;
  if (entry.frozen.any_float([](double value) { return std::isinf(value); })) return true;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!entry.arguments[i].written && holds_bad(inputs[i])) return true;
  }
  return false;
}

nb::list without_tensors(const Entry& entry) {
  auto copy = std::make_shared<Entry>(entry);
  for (Argument& argument : copy->arguments) {
    argument.value = argument.before = argument.batch = nb::object();
    argument.borrowed.reset();
  }
  if (copy->holds_borrowed) copy->make_constant();
  nb::list origin;
  origin.append(copy);
  origin.append(nb::none());
  return origin;
}

// A placeholder such as torch.empty explains less than anything that was computed.
std::pair<bool, EntryId> precedence(const nb::object& origin) {
  const auto& entry = nb::cast<const Entry&>(nb::handle(PyList_GET_ITEM(origin.ptr(), 0)));
  return {entry.constant, entry.id};
}

}  // namespace

nb::object Origins::find(const WeakMap& facts, PyObject* tensor) {
  const nb::object storage = facts.empty() ? nb::object() : storage_of(tensor);
  return storage.is_valid() ? facts.get(storage.ptr()) : nb::object();
}

bool Origins::is_placeholder(PyObject* tensor) const {
  const nb::object origin = of_bad(tensor);
  return origin.is_valid() && precedence(origin).first;
}

bool Origins::is_still_bad(PyObject* tensor) {
  constexpr std::int64_t kFew = 1024;
  const std::optional<ArrayView> view = view_on_host(tensor);
  if (!view || !is_float(view->dtype)) return false;
  if (view->count() <= kFew || memory_of(*view).empty()) return !is_finite(*view);
  const nb::object storage = storage_of(tensor);
  const nb::object last = last_seen_.get(storage.ptr());
  const std::optional<std::int64_t> found = find_bad_block(*view, last.is_valid() ? nb::cast<std::int64_t>(last) : 0);
  if (found) {
    last_seen_.set(storage.ptr(), nb::int_(*found));
  } else if (fills_storage(*view, storage)) {
    bad_.erase(storage.ptr());
  }
  return found.has_value();
}

nb::object Origins::inherited(const std::vector<nb::object>& inputs) {
  nb::object first;
  for (const nb::object& input : inputs) {
    nb::object origin = of_bad(input.ptr());
    if (origin.is_valid() && (!first.is_valid() || precedence(origin) < precedence(first)) &&
        is_still_bad(input.ptr())) {
      first = std::move(origin);
    }
  }
  return first;
}

bool Origins::note(const Entry& entry, const std::vector<nb::object>& inputs, const std::vector<nb::object>& outputs) {
  const bool aliases = (entry.traits & kAliases) != 0;
  if ((aliases && empty()) || outputs.size() > kMostOutputs) return aliases;
  nb::object origin = bad_.empty() ? nb::object() : inherited(inputs);
  if (aliases && !origin.is_valid() && (inputs.empty() || !of_negative(inputs.front().ptr()).is_valid())) return true;
  const Torch& torch = Torch::shared();
  bool is_all_finite = true;
  const bool writes = (entry.traits & kWrites) != 0;
  for (const nb::object& output : outputs) {
    if (writes && &output != &outputs.back() && output.is(outputs.back())) continue;  // returned, and listed as written
    if (!negatives_matter && (!writes || bad_.empty()) && torch.is_plainly_below(output.ptr())) continue;
    std::optional<ArrayView> view = view_on_host(output.ptr());
    is_all_finite = is_all_finite && view && view->count() <= kMostScanned;
    if (!view || !is_float(view->dtype)) continue;
    if (!writes && !inputs.empty() && inputs.front().is(output)) continue;
    const std::int64_t count = view->count();
    if (count > kMostScanned && !origin.is_valid() && (entry.traits & kWritesPart) == 0) {
      view->shape[0] = std::max<std::int64_t>(1, view->shape[0] * kMostScanned / count);
      if (view->count() > 16 * kMostScanned) continue;
    }
    const bool needs_stats = (negatives_matter && view->rank == 1) || (writes && !bad_.empty());
    if (!needs_stats && is_finite(*view)) continue;
    const Stats stats = scan(*view);
    if (!stats.bad()) {
      if (negatives_matter && view->rank == 1 && stats.min < 0) note_negative(entry, inputs, output.ptr());
      // What the program has repaired must not be blamed for what goes wrong there later.
      if (writes && stats.count == count && of_bad(output.ptr()).is_valid()) {
        const nb::object storage = storage_of(output.ptr());
        if (fills_storage(*view, storage)) bad_.erase(storage.ptr());
      }
      continue;
    }
    is_all_finite = false;
    if (!origin.is_valid() && (aliases || (stats.nan == 0 && was_given_infinity(entry, inputs)))) continue;
    if (!origin.is_valid()) origin = new_origin(entry, inputs);
    bad_.set(storage_of(output.ptr()).ptr(), origin);
  }
  return is_all_finite;
}

// A difference may be negative with good reason, so only a copy or a multiple inherits its sign.
void Origins::note_negative(const Entry& entry, const std::vector<nb::object>& inputs, PyObject* output) {
  nb::object origin;
  for (std::size_t i = 0; (entry.traits & (kMoves | kAliases)) != 0 && i < inputs.size(); ++i) {
    if (nb::object known = of_negative(inputs[i].ptr()); known.is_valid()) origin = std::move(known);
  }
  if (!origin.is_valid() && ((entry.traits & kAliases) != 0 || entry.constant)) return;
  negative_.set(storage_of(output).ptr(), origin.is_valid() ? origin : without_tensors(entry));
}

nb::object Origins::new_origin(const Entry& entry, const std::vector<nb::object>& inputs) {
  const Torch& torch = Torch::shared();
  const Torch::Unobserved unobserved(torch);
  nb::list origin = without_tensors(entry);
  nb::list operands;
  std::int64_t bytes = kOriginBytes;
  for (std::size_t i = 0; i < entry.arguments.size(); ++i) {
    const Argument& argument = entry.arguments[i];
    if (argument.needs_grad && (argument.lineage & kIsParameter) == 0) return origin;  // it would hold a whole graph
    const nb::object operand = !argument.written            ? inputs[i]
                               : argument.before.is_valid() ? tensor_from(argument.before)
                                                            : nb::object();
    operands.append(operand.is_valid() ? operand : nb::none());
    bytes += operand.is_valid() ? torch.bytes(operand.ptr()) : 0;
  }
  if (bytes > Entries::kBudget || entry.holds_borrowed) return origin;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_none()) operands[i] = with_own_memory(operands[i]);
  }
  origin[1] = operands;
  holding_.emplace_back(origin, bytes);
  for (held_ += bytes; held_ > Entries::kBudget;) {
    const auto [oldest, size] = std::move(holding_.front());
    holding_.pop_front();
    held_ -= size;
    nb::borrow<nb::list>(oldest)[1] = nb::none();
  }
  return origin;
}

void Origins::pass_on(PyObject* from, PyObject* to) {
  for (WeakMap* facts : {&bad_, &negative_}) {
    const nb::object origin = find(*facts, from);
    const nb::object storage = origin.is_valid() ? storage_of(to) : nb::object();
    if (storage.is_valid()) facts->set(storage.ptr(), origin);
  }
}

void Origins::clear() {
  const auto dropped = std::exchange(holding_, {});
  held_ = 0;
  bad_.clear();
  last_seen_.clear();
  negative_.clear();
}

}  // namespace firstfault::python
