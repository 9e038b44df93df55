// Computes a server step twice: once to see that its result is valid, and once to keep it. That needs no copy of the
// state.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "aggregate/validate.h"
#include "firstfault/aggregate_server.h"
#include "simd/float_mode.h"

namespace firstfault::aggregation {
namespace {

constexpr std::size_t kModel = 0, kMean = 1;

StepRule rule_of(const ServerSettings& s) {
  const auto is_share = [](double value) { return value >= 0 && value < 1; };
  if (!(std::isfinite(s.rate) && s.rate > 0 && is_share(s.beta1) && is_share(s.beta2) && s.tau > 0 && s.round >= 1)) {
    throw std::invalid_argument("a server optimizer's settings are out of range");
  }
  StepRule rule{true, false, s.rate, s.beta1, 1 - s.beta1, 1, 1 - s.beta2, s.tau};
  switch (s.optimizer) {
    case Optimizer::momentum:
      rule.adaptive = false;
      rule.gain = 1;
      break;
    case Optimizer::adam: {
      // Flower corrects the bias as for the round after this one, and runs that are tuned there should carry over.
      const auto steps = static_cast<double>(s.round + 1);
      rule.rate *= std::sqrt(1 - std::pow(s.beta2, steps)) / (1 - std::pow(s.beta1, steps));
      rule.beta2 = s.beta2;
      break;
    }
    case Optimizer::yogi: rule.yogi = true; break;
    case Optimizer::adagrad: rule.square_gain = 1; break;
  }
  return rule;
}

// Leaves the next model in `scratch.values`, and writes the state back only if `keep`.
void step_block(const StepRule& rule, const Block& block, const ArrayView& state, bool keep) {
  Scratch& scratch = block.scratch;
  const std::array moments{scratch.first.data(), scratch.second.data()};
  const std::int64_t count = rule.adaptive ? 2 : 1;
  const auto stored = [&](std::int64_t moment) {
    auto* data = static_cast<std::byte*>(const_cast<void*>(state.data));
    return data + (moment * state.count() / count + block.begin) * sizeof(double);
  };
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(moments[i], stored(i), block.count * sizeof(double));
    std::fill(moments[i] + block.count, moments[i] + block.rows.count, 0);
  }
  block.widen(kModel, scratch.other);
  block.widen(kMean, scratch.values);
  wide().step(rule, scratch.other.data(), block.rows.count, scratch.values.data(), moments[0], moments[1]);
  for (std::int64_t i = 0; keep && i < count; ++i) std::memcpy(stored(i), moments[i], block.count * sizeof(double));
}

// Holds what the first computation found wrong with a tensor.
struct Trial {
  std::int64_t overflowed = 0;
  bool negative = false;
};

void try_block(const Block& block, bool watch_sign, Trial& trial) {
  Scratch& scratch = block.scratch;
  if (block.narrow(scratch.values, scratch.bytes.data()) && !watch_sign) return;
  const auto stats_of = [&](const std::byte* row) {
    return scan(ArrayView::flat(row, block.dtype, static_cast<std::int64_t>(block.count)));
  };
  const Stats next = stats_of(scratch.bytes.data());
  trial.overflowed += next.nan + next.inf - stats_of(block.rows.data[kMean]).inf;
  trial.negative |= watch_sign && (next.min < 0 || next.negative_inf > 0);
}

std::vector<ArrayView> checked_models(std::span<const Tensor> tensors, Optimizer optimizer,
                                      std::span<const ArrayView> results, std::span<const ArrayView> state) {
  require_fit(tensors, results);
  if (state.size() != tensors.size()) throw std::invalid_argument("there must be one state for each tensor");
  std::vector<ArrayView> models;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& model = tensors[i].model;
    if (!model) throw std::invalid_argument("a server optimizer needs the model");
    require_result(models.emplace_back(*model), results[i]);
    require_result(results[i], *model);
    require_result(state[i], ArrayView::flat(nullptr, DType::float64, state_size(optimizer, tensors[i])));
  }
  return models;
}

}  // namespace

std::int64_t state_size(Optimizer optimizer, const Tensor& tensor) {
  const bool stepped = tensor.role == TensorRole::parameter || tensor.role == TensorRole::unknown;
  if (!stepped || !tensor.model || !is_float(tensor.model->dtype)) return 0;
  return tensor.model->count() * (optimizer == Optimizer::momentum ? 1 : 2);
}

ServerOutcome server_step(std::span<const Tensor> tensors, const ServerSettings& settings,
                          std::span<const ArrayView> results, std::span<const ArrayView> state) {
  const DefaultFloatMode mode;
  const StepRule rule = rule_of(settings);
  const std::vector<ArrayView> models = checked_models(tensors, settings.optimizer, results, state);
  const Table table(std::array{std::span(models), results}, settings.threads);
  std::vector<bool> averaged = find_statistics(tensors, table), watch_sign(tensors.size());
  const auto stepped = [&](std::size_t tensor) { return !averaged[tensor]; };
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    watch_sign[i] = tensors[i].role == TensorRole::unknown && could_be_variance(table, i);
  }

  std::vector<Trial> by_piece(table.pieces().size()), trials(tensors.size());
  table.sweep(
      [&](const Block& block) {
        step_block(rule, block, state[block.tensor], false);
        try_block(block, watch_sign[block.tensor], by_piece[block.piece]);
      },
      stepped);
  for (std::size_t piece = 0; piece < by_piece.size(); ++piece) {
    Trial& trial = trials[table.pieces()[piece].tensor];
    trial.overflowed += by_piece[piece].overflowed;
    trial.negative |= by_piece[piece].negative;
  }
  ServerOutcome outcome;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (trials[i].negative) averaged[i] = true;
    if (averaged[i] && state[i].count() > 0) outcome.spared.push_back(i);
    if (averaged[i] || trials[i].overflowed == 0) continue;
    const Message message{"state.server_overflow",
                          {{"count", trials[i].overflowed},
                           {"tensor", tensors[i].name},
                           {"dtype", std::string(info(models[i].dtype).name)}}};
    return {Problem{Defect::inf, i, message}, {}};
  }

  table.sweep(
      [&](const Block& block) {
        step_block(rule, block, state[block.tensor], true);
        block.narrow(block.scratch.values, block.place(results[block.tensor]));
      },
      stepped);
  for (const std::size_t i : outcome.spared) {
    std::memset(const_cast<void*>(state[i].data), 0, state[i].count() * sizeof(double));
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) copy_array(results[i], models[i]);
  return outcome;
}

}  // namespace firstfault::aggregation
