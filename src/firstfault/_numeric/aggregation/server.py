"""Implements server optimizers, whose gradient is the difference between a round's mean and the global model."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

from firstfault import _native
from firstfault._numeric.aggregation.outcome import Outcome, Reason, invalid_result
from firstfault._numeric.aggregation.reference import Reference, listing, read_model, whole_number
from firstfault._numeric.aggregation.roles import Roles
from firstfault._numeric.aggregation.round import Recipe, Round
from firstfault._numeric.aggregation.trees import Flat, Template

Betas = tuple[float, float]
_STATE_FORMAT = 1


def _positive(value: float, argument: str) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{argument} must be positive and finite, not {value}")
    return float(value)


def _share(value: float, argument: str) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{argument} must be at least 0 and below 1, not {value}")
    return float(value)


class ServerOptimizer:
    """Steps its own copy of the global model, and never writes to the one given. It is the base of the four below.

    Statistics and integers take the round's aggregate as it is. `lr` may be changed between steps.
    """

    def __init__(
        self, kind: _native.ServerOptimizer, model: Any, roles: Any, lr: float, betas: Betas, tau: float
    ) -> None:
        self.lr = _positive(lr, "lr")
        self.rounds = 0  # the steps that succeeded
        if len(betas) != 2:
            raise ValueError(f"betas must be two numbers, not {betas!r}")
        self._kind = kind
        self._betas = _share(betas[0], "betas[0]"), _share(betas[1], "betas[1]")
        self._tau = _positive(tau, "tau")
        self._roles = Roles(roles, model)
        flat = read_model(model, "model")
        self._template = Template(flat, list(flat.arrays))
        self._arrays = self._template.copies(list(flat.arrays.values()))
        self._own = Flat(None, dict(zip(flat.arrays, self._arrays, strict=True)), flat.forms)
        self._reference = Reference(self._own, self._roles, is_model=True)
        sizes = _native.server_state_sizes(self._reference.schema, kind)
        self._state = [mould.zeros(size) for mould, size in zip(self._template.moulds, sizes, strict=True)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reference"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reference = Reference(self._own, self._roles, is_model=True)

    @property
    def model(self) -> Any:
        """Return a copy of the global model. Set it if the model has changed some other way; the momentum stays."""
        return self._template.fill(self._template.copies(self._arrays))

    @model.setter
    def model(self, model: Any) -> None:
        for source, target in zip(self._aligned(model), self._arrays, strict=True):
            _native.copy_array(source, target)

    def step(
        self,
        updates: Iterable[Any],
        weights: Iterable[Any] | None = None,
        method: str = "mean",
        *,
        trim: float | None = None,
        malicious: int | None = None,
        select: int | None = None,
        threads: int | None = None,
    ) -> Outcome:
        """Aggregate a round as `aggregate` does, and give the next global model. A step that raises changes nothing."""
        recipe = Recipe(method, trim, malicious, select, threads)
        rate = _positive(self.lr, "lr")
        settings = _native.ServerSettings(self._kind, rate, *self._betas, self._tau, self.rounds + 1, recipe.threads)
        reference = self._reference
        outcome, template, arrays = Round(updates, weights, reference, self._roles, recipe).combine()
        problem, spared = _native.server_step(reference.schema, settings, arrays, self._state)
        if problem is not None:
            raise invalid_result(reference.reason(problem), outcome.rejected)
        self.rounds += 1
        if spared:
            names = listing([reference.names[place] for place in spared])
            outcome.notes.append(f"Only averaged, for looking like running statistics: {names}.")
        outcome.result = template.fill(arrays)
        return outcome

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the model and the moments, in plain containers and arrays, without the settings."""
        moments = dict(zip(self._reference.keys, copy.deepcopy(self._state), strict=True))
        header = {"format": _STATE_FORMAT, "optimizer": self._kind.name, "rounds": self.rounds}
        return {**header, "model": self.model, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state_dict()`. Raises ValueError, and changes nothing, if the state does not fit."""
        if not isinstance(state, Mapping) or not {"optimizer", "rounds", "model", "moments"} <= state.keys():
            raise ValueError("this is not the state of a server optimizer")
        if (state.get("format"), state["optimizer"]) != (_STATE_FORMAT, self._kind.name):
            raise ValueError(
                f"the state is that of {state['optimizer']!r} in format {state.get('format')}, "
                f"not of {self._kind.name!r} in format {_STATE_FORMAT}"
            )
        rounds = whole_number(state["rounds"], "rounds", 0)
        model, moments = self._aligned(state["model"]), read_model(state["moments"], "moments")
        keys = self._reference.keys
        if moments.forms != {key: ((len(own),), "float64") for key, own in zip(keys, self._state, strict=True)}:
            raise ValueError("the state's moments are those of other tensors, or of other roles")
        if any(_native.scan(array).bad for array in moments.arrays.values()):
            raise ValueError("the state's moments hold NaN or Inf")
        sources = [*model, *(moments.arrays[key] for key in keys)]
        for source, target in zip(sources, [*self._arrays, *self._state], strict=True):
            _native.copy_array(source, target)
        self.rounds = rounds

    def _aligned(self, model: Any) -> list[Any]:
        flat = read_model(model, "model")
        order = self._reference.align(flat)
        if isinstance(order, Reason):
            raise ValueError(f"this is another model than the optimizer's: {order}")
        return [flat.arrays[key] for key in order]


class FedAvgM(ServerOptimizer):
    """Averages with server momentum."""

    def __init__(self, model: Any, lr: float = 1.0, momentum: float = 0.9, *, roles: Any = None) -> None:
        super().__init__(_native.ServerOptimizer.momentum, model, roles, lr, (_share(momentum, "momentum"), 0), 1)


class FedAdam(ServerOptimizer):
    """Applies Adam on the server, with Flower's defaults and bias correction."""

    def __init__(
        self, model: Any, lr: float = 0.1, betas: Betas = (0.9, 0.99), tau: float = 1e-3, *, roles: Any = None
    ) -> None:
        super().__init__(_native.ServerOptimizer.adam, model, roles, lr, betas, tau)


class FedYogi(ServerOptimizer):
    """Applies Yogi on the server, with Flower's defaults."""

    def __init__(
        self, model: Any, lr: float = 0.01, betas: Betas = (0.9, 0.99), tau: float = 1e-3, *, roles: Any = None
    ) -> None:
        super().__init__(_native.ServerOptimizer.yogi, model, roles, lr, betas, tau)


class FedAdagrad(ServerOptimizer):
    """Applies Adagrad on the server, with Flower's defaults."""

    def __init__(self, model: Any, lr: float = 0.1, tau: float = 1e-3, *, roles: Any = None) -> None:
        super().__init__(_native.ServerOptimizer.adagrad, model, roles, lr, (0, 0), tau)
