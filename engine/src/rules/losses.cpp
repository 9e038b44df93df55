// Losses that their labels make undefined.
#include <cmath>

#include "rules/families.h"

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
      return Explanation{"FF0208",
                         text("The label at ", position(target->array, i), " is class ", label, ", whose score is -inf",
                              mask_note(scores), ", so ", site.name(), " takes the logarithm of a probability of 0."),
                         "Never mask the class that the label names: correct the mask or the label, or set that label "
                         "to ignore_index."};
    }
    ++used;
    total_weight += weight != nullptr ? weight->array.at(label) : 1;
  }
  if (total_weight != 0) return std::nullopt;
  const std::string why = used == 0 ? text("Every label (", labels, " in all) is ignore_index, ", ignore.value_or(0))
                                    : text("The class weights of the ", counted(used, "label"), " in use add up to 0");
  return Explanation{"FF0211", text(why, ", so the mean in ", site.name(), " divides by 0."),
                     "Skip batches with no usable label, or use reduction=\"sum\" and divide by max(count, 1). If "
                     "sequences are truncated, check that the labelled part survives."};
}

Answer alignment(const Site& site) {
  const Operand* targets = site.input("targets");
  const Operand* frames = site.input("input_lengths");
  const Operand* lengths = site.input("target_lengths");
  if (!site.mentions("ctc_loss") || targets == nullptr || frames == nullptr || lengths == nullptr) return std::nullopt;
  const std::int64_t samples = lengths->array.count();
  const std::int64_t stored = targets->array.count();
  if (frames->array.count() != samples) return std::nullopt;

  std::string first;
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
    first = text("Sequence ", sample, " of the batch has an input of length ", available, ", but its target of length ",
                 length, " needs ", needed, needed > length ? ", with a blank between repeated labels" : "");
  }
  if (impossible == 0) return std::nullopt;
  return Explanation{"FF0212",
                     text(first, ". No alignment exists, so ", site.name(), " is infinite (", impossible, " of ",
                          counted(samples, "sequence"), ")."),
                     "Drop such samples, downsample the input less, or pass zero_infinity=True."};
}

}  // namespace

Answer losses(const Site& site) {
  if (site.result() == nullptr) return std::nullopt;
  if (Answer answer = class_labels(site)) return answer;
  return alignment(site);
}

}  // namespace firstfault::rules
