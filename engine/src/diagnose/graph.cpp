#include "firstfault/graph.h"

#include <algorithm>
#include <stdexcept>

namespace firstfault {
namespace {

bool only_infinities(const Stats& stats) { return stats.nan == 0 && stats.inf > 0; }
bool both_signs(const Stats& stats) { return stats.negative_inf > 0 && stats.negative_inf < stats.inf; }

// Guesses from its values whether a tensor from outside the step is a mask, as nothing shows how it was made.
bool looks_like_mask(const Stats& stats, Source source) {
  if (!only_infinities(stats) || both_signs(stats)) return false;
  if (source == Source::parameter) return false;
  if (source == Source::buffer && stats.negative_inf > 0) return true;
  if (stats.inf == stats.count) return source != Source::batch;
  return stats.min == 0 && stats.max == 0 && (stats.negative_inf > 0 || source != Source::batch);
}

}  // namespace

ValueId Graph::add_source(const Stats& stats, Source source) {
  values_.push_back({.stats = stats, .mask = looks_like_mask(stats, source)});
  return static_cast<ValueId>(values_.size() - 1);
}

OpId Graph::add_op(const OpTraits& traits, std::span<const ValueId> inputs, std::span<const Stats> outputs) {
  const auto id = static_cast<OpId>(ops_.size());
  if (traits.forward >= id) throw std::out_of_range("no such forward operation");
  OpId masked_by = traits.writes_infinity ? id : -1;
  for (const ValueId input : inputs) {
    if (value(input).mask && masked_by < 0) masked_by = value(input).masked_by;
  }
  const Op& op = ops_.emplace_back(Op{.traits = traits,
                                      .inputs = {inputs.begin(), inputs.end()},
                                      .first_output = static_cast<ValueId>(values_.size()),
                                      .output_count = static_cast<int>(outputs.size())});
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const bool scratch = traits.scratch_outputs && i > 0;
    const bool mask = only_infinities(outputs[i]) && (scratch || inherits_mask(op, outputs[i]));
    values_.push_back({.stats = outputs[i], .producer = id, .mask = mask, .masked_by = mask ? masked_by : -1});
  }
  return id;
}

bool Graph::inherits_mask(const Op& op, const Stats& output) const {
  if (!op.traits.keeps_masks) return false;
  int masks = op.traits.writes_infinity ? 1 : 0;
  for (const ValueId input : op.inputs) {
    const Value& read = values_[input];
    if (read.suspect() && read.stats.inf > 0) return false;
    if (read.mask) masks += both_signs(read.stats) ? 2 : 1;
  }
  // One mask has one sign: the other sign is an overflow that happened beside it.
  return masks >= (both_signs(output) ? 2 : 1);
}

bool Graph::accounts_for(ValueId input, ValueId output) const {
  // An infinity can turn into NaN, but NaN never turns into an infinity.
  return values_[input].suspect() && (values_[output].stats.nan > 0 || values_[input].stats.inf > 0);
}

bool Graph::is_origin(OpId op) const {
  const Op& made = ops_.at(op);
  for (ValueId output = made.first_output; output < made.first_output + made.output_count; ++output) {
    const auto accounts = [&](ValueId input) { return accounts_for(input, output); };
    if (values_[output].suspect() && std::ranges::none_of(made.inputs, accounts)) return true;
  }
  return false;
}

std::optional<ValueId> Graph::last_read(int window) const {
  for (auto op = ops_.rbegin(); op != ops_.rend() && window > 0; ++op, --window) {
    for (const ValueId input : op->inputs) {
      if (values_[input].suspect()) return input;
    }
  }
  return std::nullopt;
}

std::optional<Trace> Graph::trace(ValueId symptom) const {
  if (!value(symptom).suspect()) return std::nullopt;

  // Ids follow the order of execution, so one pass backwards reaches every bad ancestor, and the last is the first.
  std::vector<ValueId> leads_to(symptom + 1, -1);
  leads_to[symptom] = symptom;
  Trace found;
  for (ValueId id = symptom; id >= 0; --id) {
    if (leads_to[id] < 0) continue;
    found.origin = id;
    if (values_[id].producer < 0) continue;
    for (const ValueId input : ops_[values_[id].producer].inputs) {
      if (accounts_for(input, id)) leads_to[input] = id;
    }
  }

  for (ValueId id = found.origin;; id = leads_to[id]) {
    if (values_[id].producer >= 0) found.path.push_back(values_[id].producer);
    if (id == symptom) break;
  }
  if (!found.path.empty() && ops_[found.path.back()].traits.backward) found.hidden_by = find_hider(found.origin);
  return found;
}

OpId Graph::find_hider(ValueId origin) const {
  std::vector<bool> spoiled(values_.size());
  const OpId producer = values_[origin].producer;
  if (producer >= 0 && ops_[producer].traits.backward) {
    if (ops_[producer].traits.forward < 0) return -1;
    const Op& forward = ops_[ops_[producer].traits.forward];
    for (ValueId id = forward.first_output; id < forward.first_output + forward.output_count; ++id) {
      spoiled[id] = values_[id].suspect();
    }
  } else {
    spoiled[origin] = true;
  }

  OpId hider = -1;
  for (OpId id = 0; id < static_cast<OpId>(ops_.size()); ++id) {
    const Op& op = ops_[id];
    if (op.traits.backward || std::ranges::none_of(op.inputs, [&](ValueId input) { return spoiled[input]; })) continue;
    bool spreads = false;
    for (ValueId output = op.first_output; output < op.first_output + op.output_count; ++output) {
      spoiled[output] = values_[output].suspect();
      spreads = spreads || spoiled[output];
    }
    if (op.traits.selects && !spreads && op.output_count > 0) hider = id;
  }
  return hider;
}

}  // namespace firstfault
