#include "tape/snapshot.h"

#include <utility>

#include "tape/tape.h"

namespace firstfault::python {

TapeSnapshot Tape::moment() const {
  TapeSnapshot now{.entries = entries_.all(),
                   .marks = {},
                   .stack = Stack::capture(context_.loop_variables),
                   .notes = context_.notes(),
                   .steps = context_.steps,
                   .resets = resets,
                   .gradients_written = gradients_written,
                   .loss = loss_,
                   .input_scale = input_scale_,
                   .input_shape = input_shape_};
  now.marks.reserve(now.entries.size());
  for (const auto& entry : now.entries) now.marks.push_back({entry, entry->pinned, entry->cleared});
  return now;
}

void Tape::exchange(TapeSnapshot& moment) {
  entries_.exchange(moment.entries);
  for (TapeSnapshot::Marks& marks : moment.marks) {
    std::swap(marks.entry->pinned, marks.pinned);
    std::swap(marks.entry->cleared, marks.cleared);
  }
  std::swap(context_.steps, moment.steps);
  std::swap(resets, moment.resets);
  std::swap(gradients_written, moment.gradients_written);
  std::swap(loss_, moment.loss);
  std::swap(input_scale_, moment.input_scale);
  std::swap(input_shape_, moment.input_shape);
}

void Tape::observe(std::optional<double> loss, std::optional<double> input_scale) {
  loss_ = loss.value_or(loss_);
  input_scale_ = input_scale.value_or(input_scale_);
}

void Tape::take_back_step(std::int64_t step) {
  for (const auto& entry : entries_.all()) entry->step -= entry->step > step ? 1 : 0;
  --context_.steps;
  if (context_.counters != nullptr) context_.counters->steps.fetch_sub(1, std::memory_order_relaxed);
}

}  // namespace firstfault::python
