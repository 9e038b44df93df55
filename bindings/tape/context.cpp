#include "tape/context.h"

#include <string>
#include <string_view>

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
      notes_module_(integration.attr("notes")) {}

unsigned Context::traits_of(PyObject* function, PyObject* args) {
  constexpr std::size_t kMostFunctions = 8192;
  // A property arrives as a new `descriptor.__get__` or `.__set__` each time: the descriptor is what stays.
  const bool property = std::string_view(Py_TYPE(function)->tp_name) == "method-wrapper";
  const nb::object identity = property ? nb::getattr(function, self_) : nb::borrow(function);
  const auto key = reinterpret_cast<std::uintptr_t>(identity.ptr()) + (property && PyTuple_GET_SIZE(args) > 1 ? 1 : 0);
  if (const auto known = traits_.find(key); known != traits_.end()) return known->second.second;
  const auto traits = nb::cast<unsigned>(integration.attr("traits_of")(nb::handle(function)));
  if (traits_.size() < kMostFunctions) traits_.try_emplace(key, identity, traits);
  return traits;
}

nb::object Context::random_state() {
  const auto bytes_of = [](const Region& region) {
    return std::string_view(reinterpret_cast<const char*>(region.first), region.second);
  };
  bool host_same = last_state_.is_valid();
  std::string_view last = last_host_;
  for (const Region& region : regions) {
    host_same = host_same && last.starts_with(bytes_of(region));
    if (host_same) last.remove_prefix(region.second);
  }
  const bool torch_same =
      generator_region.second > 0 && generators.size() == 1 && bytes_of(generator_region) == last_generator_;
  if (host_same && torch_same) return last_state_;

  const nb::list states;
  for (const nb::handle generator : generators) {
    // A CUDA generator refuses while a graph is being captured.
    const nb::object state = nb::steal(PyObject_CallMethodNoArgs(generator.ptr(), get_state_.ptr()));
    if (!state.is_valid()) PyErr_Clear();
    PyList_Append(states.ptr(), state.is_valid() ? state.ptr() : Py_None);
  }
  last_generator_ = bytes_of(generator_region);
  if (!host_same) {
    last_host_.clear();
    for (const Region& region : regions) last_host_ += bytes_of(region);
  }
  const nb::object host = host_same ? nb::object(last_state_[1]) : nb::bytes(last_host_.data(), last_host_.size());
  return last_state_ = nb::make_tuple(states, host);
}

void Context::open_event_log() {
  event_log = integration.attr("open_record")();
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
