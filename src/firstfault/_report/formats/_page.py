"""Renders the templates of every HTML page, in an environment in which text stays text."""

import base64
import functools
import hashlib
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from firstfault._base import VERSION
from firstfault._base.terminal import counted, printable
from firstfault._report.formats._wording import clip

_TEMPLATES = Path(__file__).with_name("templates")


def page(template: str, styles: tuple[str, ...] = (), /, **values: Any) -> str:
    """Render a template that extends `layout.html`, with `page.css` and these further stylesheets.

    The page's policy allows that one stylesheet and nothing else: no script, no request, and no `style` attribute.
    A report that shows a sample may also have images that are embedded in it.
    """
    style = "".join((_TEMPLATES / name).read_text(encoding="ascii") for name in ("page.css", *styles))
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return fragment(template, style=Markup(style), style_digest=digest, **values)


def fragment(template: str, /, **values: Any) -> str:
    """Render a template in ASCII, so that it is right whatever encoding it is written in."""
    return _environment().get_template(template).render(values).encode("ascii", "xmlcharrefreplace").decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(counted=counted, version=VERSION)
    environment.filters.update(clip=clip)
    return environment


def _as_text(value: object) -> object:
    """Spell out control characters, which escaping leaves alone, and which could reorder the text around them."""
    if value is None:
        return ""
    return value if hasattr(value, "__html__") else printable(str(value))
