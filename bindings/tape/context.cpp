#include "tape/context.h"

namespace firstfault::python {
namespace {

Placeholders placeholders_beside(const nb::object& hole) {
  const nb::object module = checked(PyImport_Import(hole.attr("__module__").ptr()));
  return {hole, module.attr("Parts"), module.attr("Enclosed")};
}

}  // namespace

Context::Context(nb::handle integration_object)
    : integration(nb::borrow(integration_object)),
      loop_variables(integration.attr("loop_variables")),
      fault_type(integration.attr("fault_type")),
      placeholders(placeholders_beside(integration.attr("hole"))),
      notes_globals_(integration.attr("notes").attr("__dict__")) {}

unsigned Context::traits_of(PyObject* function) {
  constexpr std::size_t kMostFunctions = 8192;
  if (const auto known = traits_.find(function); known != traits_.end()) return known->second.second;
  const auto traits = nb::cast<unsigned>(integration.attr("traits_of")(nb::handle(function)));
  if (traits_.size() < kMostFunctions) traits_.try_emplace(function, nb::borrow(function), traits);
  return traits;
}

void Context::keep_random_state(Entry& entry) {
  entry.rng = RandomState::take(regions, generators, RandomState::Shared(random_state_));
  if (entry.rng == random_state_) return;
  entry.bytes += entry.rng->new_bytes();
  random_state_ = entry.rng;
}

void Context::open_event_log() {
  event_log = integration.attr("open_event_log")();
  counters = event_log.is_none() ? nullptr : &nb::cast<EventLogWriter&>(event_log).counters();
}

void Context::count_call() {
  if (!event_log.is_valid()) open_event_log();
  if (counters != nullptr) counters->calls.fetch_add(1, std::memory_order_relaxed);
}

void Context::count_step() {
  ++steps;
  if (!event_log.is_valid()) open_event_log();
  if (counters != nullptr) counters->steps.fetch_add(1, std::memory_order_relaxed);
}

}  // namespace firstfault::python
