"""Finds the sample behind an exception that a `tf.data` pipeline has raised."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from firstfault._base import debug, isolation
from firstfault._base.findings import Finding
from firstfault._diagnosis.exceptions import explaining, scanning
from firstfault._diagnosis.exceptions.scanning import Setting, Uncaught
from firstfault._diagnosis.search.records import Records
from firstfault._integrations.tensorflow.diagnose.pipelines import UNEVEN

_COMPARED = 24  # letters of a message


@dataclass(frozen=True)
class _FromPipeline(Uncaught):
    """Recognises an error of a pipeline by its words, as it has no line of the user's."""

    def matches(self, error: Exception) -> bool:
        # The name of a file differs from one sample to the next.
        words = _letters(re.sub(r"\S*[/\\]\S*|\S+;", "", explaining.text_of(error)))[:_COMPARED]
        return words in _letters(re.sub(r"\S*[/\\]\S*|\S+;", "", self.traceback))


def explain(pipelines: Iterable[Records], error: BaseException, setting: Setting) -> Finding | None:
    """Return the finding for the first of these pipelines in which a sample raises this error again."""
    uncaught = _FromPipeline(type(error).__name__, str(error).replace("Cannot add tensor to the batch", UNEVEN))
    for pipeline in pipelines:
        with debug.tolerate():  # the program's own functions load the samples
            if finding := isolation.guarded(functools.partial(scanning.explain, pipeline, uncaught, setting)):
                finding.exception_type = type(error).__name__
                return finding
    return None


def _letters(text: str) -> str:
    return re.sub(r"[^A-Za-z]", "", text)
