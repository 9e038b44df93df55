"""Writes the history and the fault as TensorBoard's event files."""

from __future__ import annotations

import importlib.util
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from firstfault._base.errors import UsageError
from firstfault._base.terminal import printable
from firstfault._report.formats import _charts, markdown

if TYPE_CHECKING:
    from firstfault._report.model import Report


def prepare(folder: str) -> str:
    """Make the folder, and refuse now what would fail at the end of a run."""
    if importlib.util.find_spec("tensorboard") is None:
        raise UsageError("--tensorboard needs the package of that name: pip install tensorboard")
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"cannot write to {folder}: Permission denied")
    return folder


def write(report: Report, folder: str) -> None:
    """Write one TensorBoard run for each optimizer. The first, which has the fault if any has, is the folder itself."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter
    from tensorboard.util.tensor_util import make_tensor_proto

    now, entries = time.time(), report["history"]
    runs = [
        [(step, {"tag": f"firstfault/{tag}", "simple_value": value}) for tag, step, value in _scalars(entry)]
        for entry in entries
    ] or [[]]
    summary = {
        "tag": "firstfault/report",
        "metadata": summary_pb2.SummaryMetadata(plugin_data={"plugin_name": "text"}),
        "tensor": make_tensor_proto(markdown.render(report).encode()),
    }
    runs[0].append(((report["fault"]["step"] or 0) if report["fault"] else 0, summary))
    # The same name each time, so that writing a run again replaces it. TensorBoard reads files in the order of names.
    name = "events.out.tfevents.firstfault." + "".join(filter(str.isdigit, report["run"]["started"]))
    try:
        for position, values in enumerate(runs):
            rank = entries[position]["rank"] if position else None
            own = os.path.join(folder, f"optimizer-{position + 1}" + ("" if rank is None else f"-rank-{rank}"))
            os.makedirs(own := own if position else folder, exist_ok=True)
            with open(os.path.join(own, name), "wb") as file:
                writer = RecordWriter(file)
                writer.write(event_pb2.Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
                for step, value in values:
                    event = event_pb2.Event(wall_time=now, step=step, summary={"value": [value]})
                    writer.write(event.SerializeToString())
    except OSError as error:
        raise UsageError(f"cannot write to {folder}: {error.strerror}") from None


def _scalars(entry: dict[str, Any]) -> Iterator[tuple[str, int, float]]:
    layers = {f"layers/{printable(name)}": values for name, values in entry["layers"].items()}
    for tag in (*_charts.SERIES, *layers):
        for step, value in _charts.points({**entry, **layers}, tag):
            yield tag, step, value
