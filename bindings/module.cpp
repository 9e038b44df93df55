// Defines the contents of `firstfault._native`. Its type stub is generated from the bindings.
#include <nanobind/nanobind.h>

namespace firstfault::python {

void bind_history(nanobind::module_& module);
void bind_series(nanobind::module_& module);
void bind_files(nanobind::module_& module);
void bind_crash(nanobind::module_& module);
void bind_event_log(nanobind::module_& module);
void bind_rules(nanobind::module_& module);
void bind_unwinding(nanobind::module_& module);
void bind_supervise(nanobind::module_& module);
void bind_sweep(nanobind::module_& module);
void bind_trap(nanobind::module_& module);
void bind_clip(nanobind::module_& module);
void bind_scan(nanobind::module_& module);
void bind_aggregate(nanobind::module_& module);
void bind_state(nanobind::module_& module);
void bind_graph(nanobind::module_& module);
void bind_tape(nanobind::module_& module);
void bind_survey(nanobind::module_& module);
void bind_steps(nanobind::module_& module);
void bind_buffers(nanobind::module_& module);
void bind_numpy_warnings(nanobind::module_& module);
void bind_reachable_values(nanobind::module_& module);
void bind_find_instances(nanobind::module_& module);
void bind_isolation(nanobind::module_& module);
void bind_tensorflow(nanobind::module_& module);
void bind_jax(nanobind::module_& module);
void bind_keras(nanobind::module_& module);

}  // namespace firstfault::python

NB_MODULE(_extension, module) {
  using namespace firstfault::python;
  // Users' pickles name their classes by this, the package that imports them all.
  module.attr("__name__") = "firstfault._native";
  // Hooks stay installed until the interpreter is gone, which nanobind would report on the user's stderr.
  nanobind::set_leak_warnings(false);
  bind_history(module);
  bind_series(module);
  bind_files(module);
  bind_crash(module);
  bind_event_log(module);
  bind_rules(module);
  bind_unwinding(module);
  bind_supervise(module);
  bind_scan(module);
  bind_sweep(module);
  bind_trap(module);
  bind_clip(module);
  bind_aggregate(module);
  bind_state(module);
  bind_graph(module);
  bind_survey(module);
  bind_tape(module);
  bind_steps(module);
  bind_buffers(module);
  bind_numpy_warnings(module);
  bind_reachable_values(module);
  bind_find_instances(module);
  bind_isolation(module);
  bind_tensorflow(module);
  bind_jax(module);
  bind_keras(module);
}
