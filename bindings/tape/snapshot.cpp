#include "tape/snapshot.h"

#include <utility>

#include "tape/tape.h"

namespace firstfault::python {

TapeSnapshot Tape::snapshot() const {
  TapeSnapshot now{.entries = entries_.all(),
                   .marks = {},
                   .models = {},
                   .stack = Stack::capture(context_.loop_variables),
                   .notes = context_.notes(),
                   .steps = context_.steps,
                   .resets = resets,
                   .gradients_written = gradients_written,
                   .loss = loss_,
                   .input_scale = input_scale_,
                   .input_shape = input_shape_};
  now.marks.reserve(now.entries.size());
  for (const auto& entry : now.entries) {
    now.marks.push_back({entry, entry->pinned, entry->cleared});
    if (entry->weak && entry->callable.is_valid() && entry->step + 1 >= now.steps)
      now.models.push_back(referent(entry->callable));
  }
  return now;
}

void Tape::exchange(TapeSnapshot& snapshot) {
  entries_.exchange(snapshot.entries);
  for (TapeSnapshot::Marks& marks : snapshot.marks) {
    std::swap(marks.entry->pinned, marks.pinned);
    std::swap(marks.entry->cleared, marks.cleared);
  }
  std::swap(context_.steps, snapshot.steps);
  std::swap(resets, snapshot.resets);
  std::swap(gradients_written, snapshot.gradients_written);
  std::swap(loss_, snapshot.loss);
  std::swap(input_scale_, snapshot.input_scale);
  std::swap(input_shape_, snapshot.input_shape);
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
