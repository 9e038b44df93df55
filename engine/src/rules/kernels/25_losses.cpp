// Explains a loss that its labels make undefined.
#include <cmath>

#include "rules/rule.h"

namespace firstfault::rules {
namespace {

Answer class_labels(const Site& site) {
  const Operand* target = site.input("target labels");
  if (!site.is("nll_loss_forward nll_loss2d_forward nll_loss") || target == nullptr) return std::nullopt;
  const Operand& scores = site.call().inputs[0];
  const std::int64_t labels = target->array.count();
  if (labels == 0 || scores.array.rank == 0) return std::nullopt;
  const std::int64_t classes = scores.array.shape[scores.array.rank > 1 ? 1 : 0];
  if (scores.array.count() != labels * classes) return std::nullopt;
  const std::int64_t per_sample = scores.array.rank > 1 ? labels / scores.array.shape[0] : 1;
  const std::optional<double> ignore = site.number("ignore_index");
  const Operand* weight = site.input("weight");
  if (weight != nullptr && weight->array.count() != classes) return std::nullopt;

  std::int64_t used = 0;
  double total_weight = 0;
  for (std::int64_t i = 0; i < labels; ++i) {
    const double value = target->array.at(i);
    if (value == ignore) continue;
    if (!(value >= 0 && value < static_cast<double>(classes))) return std::nullopt;
    const auto label = static_cast<std::int64_t>(value);
    if (scores.array.at((i / per_sample * classes + label) * per_sample + i % per_sample) == -HUGE_VAL) {
      return Message{"rules.masked_label",
                     {{"op", site.name()},
                      {"position", position(target->array, i)},
                      {"label", label},
                      {"mask", mask_note(scores)}}};
    }
    ++used;
    total_weight += weight != nullptr ? weight->array.at(label) : 1;
  }
  if (total_weight != 0) return std::nullopt;
  if (used > 0) return Message{"rules.labels_without_weight", {{"op", site.name()}, {"used", used}}};
  return Message{"rules.labels_all_ignored", {{"op", site.name()}, {"count", labels}, {"ignored", ignore.value_or(0)}}};
}

Answer alignment(const Site& site) {
  const Operand* targets = site.input("targets");
  const Operand* frames = site.input("input_lengths");
  const Operand* lengths = site.input("target_lengths");
  if (!site.mentions("ctc_loss") || targets == nullptr || frames == nullptr || lengths == nullptr) return std::nullopt;
  const std::int64_t samples = lengths->array.count();
  const std::int64_t stored = targets->array.count();
  if (frames->array.count() != samples) return std::nullopt;

  std::vector<Parameter> first;
  std::int64_t impossible = 0;
  std::int64_t start = 0;
  for (std::int64_t sample = 0; sample < samples; ++sample) {
    if (targets->array.rank == 2) start = sample * targets->array.shape[1];
    const double claimed = lengths->array.at(sample);
    if (!(claimed >= 0 && claimed <= static_cast<double>(stored - start))) return std::nullopt;
    const auto length = static_cast<std::int64_t>(claimed);
    std::int64_t needed = length;
    for (std::int64_t i = start + 1; i < start + length; ++i) {
      if (targets->array.at(i) == targets->array.at(i - 1)) ++needed;
    }
    start += length;
    const double available = frames->array.at(sample);
    if (static_cast<double>(needed) <= available || impossible++ > 0) continue;
    first = {{"sample", sample},
             {"available", available},
             {"length", length},
             {"needed", needed},
             {"repeats", needed > length}};
  }
  if (impossible == 0) return std::nullopt;
  return Message{"rules.labels_too_long", first}.with(
      {{"op", site.name()}, {"impossible", impossible}, {"count", samples}});
}

}  // namespace

Answer losses(const Site& site) {
  if (site.result() == nullptr) return std::nullopt;
  if (Answer answer = class_labels(site)) return answer;
  return alignment(site);
}

}  // namespace firstfault::rules
