"""Names the first fault of a training run, with its cause and fix."""

from firstfault._base import VERSION as __version__  # noqa: F401

# Every watched process imports this package, so it loads no more, not even `typing`, until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from firstfault._base.errors import Fault as Fault
    from firstfault._base.notes import note as note
    from firstfault._diagnosis.quarantine.wrapper import quarantined as quarantined
    from firstfault._integrations.torch.distributed.loading import load_shards as load_shards
    from firstfault._native import Stats as Stats
    from firstfault._numeric.arrays import scan as scan
    from firstfault._numeric.clip import clip_grad_norm_ as clip_grad_norm_
    from firstfault._numeric.clip import clip_norm_ as clip_norm_
    from firstfault._report.share.store import load_shared as load_shared
    from firstfault._runtime.watching import watch as watch
    from firstfault.aggregation import aggregate as aggregate

_HOMES = {
    "Fault": "firstfault._base.errors",
    "Stats": "firstfault._native",
    "aggregate": "firstfault.aggregation",
    "load_shards": "firstfault._integrations.torch.distributed.loading",
    "load_shared": "firstfault._report.share.store",
    "note": "firstfault._base.notes",
    "clip_grad_norm_": "firstfault._numeric.clip",
    "clip_norm_": "firstfault._numeric.clip",
    "quarantined": "firstfault._diagnosis.quarantine.wrapper",
    "scan": "firstfault._numeric.arrays",
    "watch": "firstfault._runtime.watching",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'firstfault' has no attribute {name!r}")
    from importlib import import_module

    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value


def load_ipython_extension(shell: object) -> None:
    """Watch every later cell. `%load_ext firstfault` calls this."""
    from firstfault._cli import notebook

    notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    """Watch no more cells. `%unload_ext firstfault` calls this."""
    from firstfault._cli import notebook

    notebook.unload()


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
