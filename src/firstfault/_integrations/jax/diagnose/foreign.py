"""The diagnosis of a step that another adapter has watched, as Keras's does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from firstfault._base.findings import Finding, label
from firstfault._base.source import Place
from firstfault._integrations.jax.calls import Call
from firstfault._integrations.jax.diagnose.investigation import Investigation, undisturbed
from firstfault._integrations.jax.diagnose.recompute import blame_installation
from firstfault._integrations.jax.steps import Checked, Step

if TYPE_CHECKING:
    from firstfault._diagnosis.search.symptom import Symptom


class _PlacedCall(Call):
    place = Place()


def explain_step(
    function: Callable[[Any, Any], Any],
    state: Any,
    batch: Any,
    names: Sequence[str],
    roles: Sequence[str],
    symptom: Symptom,
    place: Place,
    witness: Callable[[Any], None],
) -> Finding:
    """`function` returns the value that is to be explained. `names` and `roles` are those of the leaves of `state`."""
    jitted, arguments = jax.jit(function), (state, jax.device_put(batch))
    call, traced = _PlacedCall(jitted, arguments, {}), jitted.trace(*arguments)
    call.step, call.jaxpr, call.place = (step := Step(traced)), traced.jaxpr, place
    step.names = [*names, *[""] * (len(step.names) - len(names))]
    step.carried = {at: at for at in range(len(names))}
    step.checked = [Checked(at, at, names[at], role, False) for at, role in enumerate(roles) if role == "parameter"]
    with undisturbed():
        investigation = Investigation(
            call,
            lambda recorder, results: recorder.bad_gradient if symptom.role == "gradient" else results[0],
            loss_too=symptom.invalid is None,
        )
        witness(account := investigation.isolate())
        finding = account.finding("loss" if investigation.first.of_loss else symptom.name)
        finding = blame_installation(finding, account) or finding
    # JAX computes an infinite slope apart, and then multiplies by it. The other frameworks show only the product.
    graph, own = investigation.first.recorder.graph, account.forward
    products = [op for op in account.path if own is not None and op.site.backward and op.site.line == own.site.line]
    if products and (stats := graph.value(graph.first_output(products[-1].id)).stats).nan:
        finding.kind, finding.label = "nan", f"in its gradient, {label(stats)}"
    return finding
