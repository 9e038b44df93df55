#include "tensorflow/tape.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace firstfault::python::tensorflow {
namespace {

// Early on, a healthy step changes a large tensor by little more than rounding, so this has to be tight.
bool is_close(double one, double other) {
  return one == other || std::abs(one - other) <= 3e-7 * std::max(std::abs(one), std::abs(other));
}

bool is_multiple(const Stats& old, const Stats& now) {
  if (old.norm == now.norm || old.norm == 0 || old.count == 1) return old.norm == now.norm;
  const double factor = now.norm / old.norm;
  return factor < 1 && is_close(factor * old.min, now.min) && is_close(factor * old.max, now.max);
}

// Returns the statistics, from before the write, of the values that `after` describes.
const Stats& earlier(const Use& use) { return use.replaced ? *use.replaced : use.before->stats(); }

}  // namespace

void Tape::add(nb::handle kind, Tensors inputs, nb::handle attrs, Tensors outputs, nb::handle scope, Stack stack,
               nb::handle own) {
  const std::size_t first_id = ids.size();
  for (const nb::handle tensor : inputs) {
    ids.push_back(id_of(tensor));
    if (!is_outside_.try_emplace(ids.back(), true).second) continue;
    outside.emplace_back(ids.back(), own.is_valid() ? own(tensor) : nb::borrow(tensor));
    held += count_of(tensor);
  }
  for (const nb::handle tensor : outputs) {
    ids.push_back(id_of(tensor));
    is_outside_.try_emplace(ids.back(), false);
  }
  entries.push_back({nb::borrow(kind), nb::borrow(attrs), nb::borrow(scope), std::move(stack), first_id, inputs.size(),
                     outputs.size()});
}

bool Tape::is_from_outside(std::int64_t id) const {
  const auto found = is_outside_.find(id);
  return found != is_outside_.end() && found->second;
}

Use& Tape::use(const VariableRef& variable) {
  const auto [found, is_new] = by_variable_.try_emplace(variable.get());
  if (is_new) {
    found->second.variable = variable;
    uses.push_back(&found->second);
  }
  return found->second;
}

Use* Tape::find(const Variable* variable) const {
  const auto found = by_variable_.find(variable);
  return found == by_variable_.end() ? nullptr : const_cast<Use*>(&found->second);
}

bool Tape::has_kept(const Variable* variable) const {
  const Use* found = find(variable);
  return found != nullptr && found->before != nullptr;
}

void Tape::keep(std::span<const VariableRef> variables) {
  std::vector<Use*> lacking;
  std::vector<Variable*> wanted;
  for (const VariableRef& variable : variables) {
    Use& found = use(variable);
    if (found.before != nullptr) continue;
    if (wanted.empty()) {
      lacking.reserve(variables.size());
      wanted.reserve(variables.size());
    }
    lacking.push_back(&found);
    wanted.push_back(variable.get());
  }
  std::vector<std::shared_ptr<Value>> values = values_of(wanted);
  for (std::size_t at = 0; at < values.size(); ++at) {
    has_loss_scale |= wanted[at]->is_loss_scale;
    lacking[at]->before = std::move(values[at]);
  }
}

void Tape::add_sources(std::span<const VariableRef> variables) {
  for (const VariableRef& variable : variables) {
    if (!std::exchange(use(variable).is_source, true)) sources.push_back(variable);
  }
}

void Tape::count_updates(const VariableRef& counter, double now) {
  Use& found = use(counter);
  if (!found.count && found.before == nullptr) return;
  const double before = found.count ? *found.count : found.before->tensor().number();
  updates += std::max(static_cast<std::int64_t>(now - before), std::int64_t{0});
  found.count = now;
  has_counter = true;
}

void Tape::note_progress() {
  entries_at_progress = entries.size();
  held_at_progress = held;
}

bool Tape::has_bad_loss() const { return std::ranges::any_of(losses, &Loss::is_bad); }

bool Tape::changed_nothing() const {
  return is_guarded && std::ranges::all_of(uses, [](const Use* use) {
           return !use->after || !use->variable->is_parameter ||
                  (use->before && earlier(*use).norm == use->after->norm);
         });
}

std::vector<std::int64_t> Tape::standing_still() const {
  std::vector<std::int64_t> keys;
  for (const Use* use : uses) {
    if (!use->after || use->before == nullptr || (use->variable->is_scalar && !use->variable->is_parameter)) continue;
    if (is_multiple(earlier(*use), *use->after)) keys.push_back(use->variable->key);
  }
  return keys;
}

}  // namespace firstfault::python::tensorflow
