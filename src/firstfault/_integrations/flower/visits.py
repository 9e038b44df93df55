"""What a client's own record keeps of one message, so that a report can join it with the server's view."""

from __future__ import annotations

import time
import traceback
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, notes, source
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation import screening
from firstfault._integrations.flower import errors, records, state
from firstfault._store.serialize import describe

_MOST_BYTES = 8 * 1024


class Visit:
    def __init__(self, message: Any, node: str, client: str) -> None:
        self._referee = state.referee()
        self._stage = records.stage_of(message)
        self._began = time.monotonic()
        number = records.round_of(message)
        notes.note(round=number, client=client)
        self._model = records.of_message(message)
        self._referee.session.metadata.latest_inputs = None
        if (tape := _native.outermost_tape()) is not None:
            tape.inputs_noted = False
        self._note(
            "visit",
            node=node,
            client=client,
            message=message.metadata.message_id,
            round=number,
            stage=self._stage,
            steps=record.steps if (record := self._referee.session.record(state.FRAMEWORK)) else None,
            received=_invalid(self._model) if len(message.content.array_records) == 1 else None,
        )
        if crash_log.folder:
            crash_log.introduce(serving=True)

    def returned(self, reply: Any) -> None:
        arrays = records.of_message(reply) if self._stage == "train" and reply is not None else None
        sent = _poison(arrays, self._model)
        # The server may yet leave this update out, so the client only says what it knows, and goes on.
        if sent and (damage := self._damage()) is not None:
            return self.ended(sent=sent, origin=self._described(damage), diagnosed=True)
        origin = self._referee.session.integrations.origin_of_sent(arrays) if sent else None
        own = origin and origin.context.get("client") == notes.current.get("client")  # a process serves many
        self.ended(sent=sent, origin=self._described(origin if own else None))

    def raised(self, error: Exception) -> None:
        frames = [source.frame_at(entry.tb_frame.f_code, entry.tb_lasti) for entry in _entries(error)]
        stack = [frame for frame in reversed(frames) if source.is_users(frame.file)]
        text = errors.shortened("".join(traceback.format_exception_only(error)).strip())
        origin = Finding("FF1107", "dropped", text, "", "observed", location=next(iter(stack), None), stack=stack)
        self.ended(raised=text, origin=self._described(origin))

    def ended(self, **facts: Any) -> None:
        forms = self._referee.session.metadata.latest_inputs if self._stage == "train" else None
        inputs = [_without_batch_size(form) for form in forms or ()] or None
        self._note("farewell", seconds=round(time.monotonic() - self._began, 3), inputs=inputs, **facts)
        if crash_log.folder:
            crash_log.introduce(serving=False)

    def _damage(self) -> Finding | None:
        """Return the first fault that this client was left to deal with during this message."""
        own = (damage for damage in self._referee.session.damage.past if damage.began >= self._began)
        return next((damage.finding for damage in own), None)

    def _described(self, finding: Finding | None) -> dict[str, Any] | None:
        return describe(finding, self._referee.session.started, _MOST_BYTES) if finding else None

    def _note(self, sort: str, **facts: Any) -> None:
        known = {name: value for name, value in facts.items() if value is not None}
        self._referee.register.note({"type": sort, **known})


def _without_batch_size(form: dict[str, Any]) -> str:
    sizes = ["?" if size is None or axis == 0 else str(size) for axis, size in enumerate(form["shape"])]
    return f"{form['dtype']} [{', '.join(sizes)}]"


def _poison(arrays: Any, model: Any) -> str | None:
    reason = screening.check(arrays, model, deltas=True)[0] if arrays else None
    return str(reason) if reason and reason.kind in ("nan", "inf") else None


def _invalid(model: Any) -> str | None:
    reason = screening.check(model, model)[0] if model else None
    return str(reason) if reason else None


def _entries(error: BaseException) -> list[Any]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries
