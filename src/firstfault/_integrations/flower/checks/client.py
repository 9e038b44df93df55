"""Logs a client's handling of one message, so that a report can join it with the server's view."""

from __future__ import annotations

import time
import traceback
from typing import Any

from firstfault import _native
from firstfault._base import crash_log, notes, source
from firstfault._base.catalogue import Message
from firstfault._base.findings import Finding
from firstfault._diagnosis.federation import screening
from firstfault._integrations.flower import FRAMEWORK, errors, integration, records


class MessageLog:
    """Writes one event to the ledger as a client begins a message, and another as it ends."""

    def __init__(self, message: Any, node: str, client: str) -> None:
        self._session, self._tracker = integration.validator.session, integration.validator.tracker
        self._stage, self._model = records.stage_of(message), records.of_message(message)
        self.is_training = self._stage == "train"
        self._client, self._began = client, time.monotonic()
        number = records.round_of(message)
        notes.note(round=number, client=client)
        self._session.metadata.latest_inputs = None
        if (tape := _native.outermost_tape()) is not None:
            tape.inputs_noted = False
        is_one_model = self._model and len(message.content.array_records) == 1
        self._note(
            "visit",
            node=node,
            client=client,
            message=message.metadata.message_id,
            round=number,
            stage=self._stage,
            steps=log.steps if (log := self._session.record(FRAMEWORK)) else None,
            received=screening.check(self._model, self._model)[0] if self._model and is_one_model else None,
        )

    def returned(self, reply: Any) -> None:
        """Log a reply, with the origin of any NaN or Inf in it. That stops nothing, as the server may leave it out."""
        arrays = records.of_message(reply) if self._stage == "train" and reply is not None else None
        reason = screening.check(arrays, self._model, deltas=True)[0] if arrays else None
        if reason is None or reason.kind not in ("nan", "inf"):
            return self.ended()
        if damage := next((damage for damage in self._session.damage.past if damage.began >= self._began), None):
            return self.ended(sent=reason, origin=damage.finding, diagnosed=True)
        origin = self._session.integrations.origin_of_sent(arrays)
        own = origin and origin.context.get("client") == notes.current.get("client")  # a process serves many
        self.ended(sent=reason, origin=origin if own else None)

    def raised(self, error: Exception, diagnosis: Finding | None) -> None:
        """Log an exception, with its diagnosis if the batch causes it, or else the user's lines that led to it."""
        stack = [frame for frame in source.Place.of_traceback(error.__traceback__).stack if source.is_users(frame.file)]
        text = errors.shortened("".join(traceback.format_exception_only(error)).strip())
        if diagnosis is not None:
            return self.ended(raised=text, origin=diagnosis)
        message = Message("federation.raised_inside", client=self._client, error=text)
        origin = Finding.of(message, "dropped", "observed", stack=stack)
        origin.location, origin.exception_type = next(iter(stack), None), type(error).__name__
        self.ended(raised=text, origin=origin)

    def ended(self, **facts: Any) -> None:
        """Log the end of the message."""
        forms = self._session.metadata.latest_inputs if self._stage == "train" else None
        inputs = [_without_batch_size(form) for form in forms or ()] or None
        self._note("farewell", seconds=round(time.monotonic() - self._began, 3), inputs=inputs, **facts)

    def _note(self, type: str, **facts: Any) -> None:
        self._tracker.note(type, **{name: value for name, value in facts.items() if value is not None})
        if crash_log.folder:
            crash_log.introduce(serving=type == "visit")


def _without_batch_size(form: dict[str, Any]) -> str:
    sizes = ["?" if size is None or axis == 0 else str(size) for axis, size in enumerate(form["shape"])]
    return f"{form['dtype']} [{', '.join(sizes)}]"
