// Checks what a step has written, and counts the step. watcher.cpp has the rest of the Watcher.
#include <algorithm>

#include "history.h"
#include "tensorflow/watcher.h"

namespace firstfault::python::tensorflow {
namespace {

bool is_true(nb::handle flag) { return static_cast<bool>(nb::bool_(flag)); }

void add_steps(nb::handle counter, std::int64_t updates) {
  static PyObject* const name = PyUnicode_InternFromString("steps");
  nb::setattr(counter, name, nb::int_(nb::cast<std::int64_t>(nb::getattr(counter, name)) + updates));
}

nb::list owners_of(std::span<const VariableRef> variables) {
  nb::list owners;
  for (const VariableRef& variable : variables) owners.append(variable.owner());
  return owners;
}

// Maps each variable that passes `test` to the statistics of what was written to it, or to None.
template <class Test>
nb::dict stats_by_variable(std::span<const Write> writes, Test test) {
  nb::dict found;
  for (const Write& write : writes) {
    if (test(write)) found[write.variable.owner()] = write.stats ? nb::cast(Stats(*write.stats)) : nb::none();
  }
  return found;
}

bool is_unusual(const Write& write) { return write.stats && write.variable->is_unusual(*write.stats); }

}  // namespace

// Returns the progress of the model whose first variable this is, or None.
nb::object Watcher::progress_of(const VariableRef& first) {
  PyObject* found = PyDict_GetItem(FIRSTFAULT_ATTR(diagnoser(), "progress").ptr(), nb::int_(first->key).ptr());
  return found == nullptr ? nb::none() : nb::borrow(found);
}

bool Watcher::has_stillness_changed(const Tape& tape) {
  const nb::object progress = progress_of(tape.sources.at(0));
  if (progress.is_none()) return true;
  if (tape.number < nb::cast<std::int64_t>(FIRSTFAULT_ATTR(progress, "next_replay"))) return false;
  const auto was_still = nb::cast<nb::set>(FIRSTFAULT_ATTR(progress, "still"));
  const std::vector<std::int64_t> still = tape.standing_still();
  return still.size() != was_still.size() ||
         !std::ranges::all_of(still, [&](std::int64_t key) { return was_still.contains(key); });
}

void Watcher::check(nb::handle taped, std::span<const Write> writes) {
  Tape& tape = *nb::inst_ptr<Tape>(taped);
  for (const Write& write : writes) {
    if (write.variable->is_counter && write.value) tape.count_updates(write.variable, write.value->tensor().number());
  }
  if (!tape.dropped_at.is_none()) {
    diagnoser().attr("keep_dropping")(taped, stats_by_variable(writes, [](const Write&) { return true; }));
    return;
  }
  bool is_update = false;
  std::size_t floats = 0;
  std::optional<double> scale;
  for (const Write& write : writes) {
    Use& use = tape.use(write.variable);
    use.is_written = true;
    if (!write.stats) continue;
    ++floats;
    use.after = write.stats;
    use.replaced = write.replaced;
    is_update |= use.is_source;
    if (write.variable->is_loss_scale) scale = write.stats->max;
  }
  if (is_update) {
    if (!tape.has_update && is_true(FIRSTFAULT_ATTR(FIRSTFAULT_ATTR(diagnoser(), "handler"), "is_following"))) {
      diagnoser().attr("follow_up")(taped);
    }
    tape.has_update = true;
    tape.note_progress();
  }
  if (std::ranges::any_of(writes, is_unusual))
    diagnoser().attr("suspect")(taped, stats_by_variable(writes, is_unusual));
  if (is_update) {
    const bool is_odd = !tape.suspects.empty() || tape.overflowed || tape.has_bad_loss();
    if (is_odd || (tape.has_norm && has_stillness_changed(tape))) diagnoser().attr("settle")(taped);
  } else if (floats == 1 && scale && !tape.has_update) {
    diagnoser().attr("count_wasted")(taped, true, *scale);
  }
}

void Watcher::close(nb::handle taped, const State* state) {
  if (!on_close.is_none()) {
    on_close(taped);
    return;
  }
  const Tape& tape = *nb::inst_ptr<Tape>(taped);
  if (!tape.has_update || !tape.dropped_at.is_none()) return;
  const bool is_wasted = tape.changed_nothing();
  const std::int64_t updates = tape.has_counter ? tape.updates : static_cast<std::int64_t>(!is_wasted);
  const nb::object diagnoser = this->diagnoser(), session = FIRSTFAULT_ATTR(self(), "session");
  add_steps(diagnoser, updates);
  if (log_.is_none()) log_ = session.attr("record")("tensorflow");
  if (!log_.is_none()) add_steps(log_, updates);
  if (is_true(FIRSTFAULT_ATTR(FIRSTFAULT_ATTR(diagnoser, "handler"), "is_quiet"))) return;
  if (is_true(FIRSTFAULT_ATTR(session, "stopped"))) return;
  const nb::object progress = progress_of(tape.sources.at(0));
  if (is_wasted || progress.is_none() || is_true(FIRSTFAULT_ATTR(progress, "wasted"))) {
    const Use* scale = state == nullptr ? nullptr : tape.find(state->loss_scale.get());
    diagnoser.attr("count_wasted")(taped, is_wasted, scale && scale->after ? nb::cast(scale->after->max) : nb::none());
  }
  if (state != nullptr || !tape.has_loss_scale) record_losses(taped, state);
}

// Adds the last good loss of each model to its history.
void Watcher::record_losses(nb::handle taped, const State* state) {
  Tape& tape = *nb::inst_ptr<Tape>(taped);
  Observation seen{.step = tape.number};
  if (state != nullptr && tape.has_kept(state->rate.get())) {
    seen.learning_rate = tape.use(state->rate).before->tensor().number();
  }
  std::vector<Loss> losses;
  for (const Loss& loss : tape.losses) {
    if (loss.is_bad) continue;
    const auto same = std::ranges::find(losses, loss.sources->at(0).get(),
                                        [](const Loss& other) { return other.sources->at(0).get(); });
    (same == losses.end() ? losses.emplace_back() : *same) = loss;
  }
  if (losses.empty()) losses.emplace_back().sources = std::make_shared<std::vector<VariableRef>>(tape.sources);
  for (const Loss& loss : losses) {
    nb::object progress = progress_of(loss.sources->at(0));
    if (progress.is_none() || FIRSTFAULT_ATTR(progress, "training").is_none()) {
      progress = diagnoser().attr("begin_training")(taped, owners_of(*loss.sources));
    }
    seen.loss = loss.value;
    const nb::object history = FIRSTFAULT_ATTR(progress, "history");
    if (nb::cast<StepHistory&>(history).add(seen, {})) diagnoser().attr("warn_of_divergence")(taped, history);
  }
}

}  // namespace firstfault::python::tensorflow
