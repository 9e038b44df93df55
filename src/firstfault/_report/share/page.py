"""Renders share.html by walking the allow-list, so that no field can be shared without being shown."""

from dataclasses import dataclass, field
from typing import Any

from firstfault._report.formats import _page, _plain, _story
from firstfault._report.share import schema
from firstfault._report.share.fields import Field, Group, Many, Named, Size, size_text


@dataclass
class Table:
    """Shows a list of groups, or a mapping."""

    title: str
    columns: list[str]
    rows: list[list[str]]


@dataclass
class Section:
    """Shows one group."""

    title: str
    facts: list[tuple[str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


def render(shared: dict[str, Any]) -> str:
    """Return the page."""
    fault, verdict = shared["fault"], shared["verdict"]
    plain = _plain.plain(fault["code"], fault["kind"]) if fault else _plain.VERDICTS[verdict]
    tone = "bad" if fault else _story.BADGES[verdict][0]
    return _page.page("share.html", shared=shared, plain=plain, tone=tone, sections=sections(schema.SHARE, shared))


def sections(group: Group, values: dict[str, Any]) -> list[Section]:
    """Return the section of a group, and those of the groups inside it."""
    own, inner = Section(group.label), []
    for name, kind in group.fields.items():
        if (value := values[name]) is None or value in ([], {}):
            continue
        if isinstance(kind, Group) and kind.fields is not schema.FRAME:
            inner += sections(kind, value)
        elif name == "findings" and isinstance(kind, Many) and isinstance(kind.item, Group):  # too wide for a table
            inner += [section for item in value for section in sections(kind.item, item)]
        elif isinstance(kind, Many) and isinstance(kind.item, Group):
            own.tables += _tables(kind.label, kind.item, value)
        elif isinstance(kind, Named):
            rows = [[key, _text(kind.item, item)] for key, item in value.items()]
            own.tables.append(Table(kind.label, [kind.key.label, kind.item.label], rows))
        else:
            own.facts.append((kind.label, _text(kind, value)))
    return [*inner, own] if group is schema.SHARE else [own, *inner]


def _tables(title: str, group: Group, rows: list[dict[str, Any]]) -> list[Table]:
    """Return the table of these rows. Any list of groups inside a row follows, titled by the row's first two cells."""
    nested = {
        name: (kind.label, kind.item)
        for name, kind in group.fields.items()
        if isinstance(kind, Many) and isinstance(kind.item, Group)
    }
    filled = [name for name in group.fields if name not in nested and any(row[name] is not None for row in rows)]
    cells = [[_text(group.fields[name], row[name]) for name in filled] for row in rows]
    tables = [Table(title, [group.fields[name].label for name in filled], cells)]
    for row, shown in zip(rows, cells, strict=True):
        for name, (label, item) in nested.items():
            if row[name]:
                tables += _tables(f"{label} of {group.label.lower()} {', '.join(shown[:2])}", item, row[name])
    return tables


def _text(kind: Field, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(kind, Group) and kind.fields is schema.FRAME:
        return f"{value['file']}:{value['line']}" + (f", in {value['function']}" if value["function"] else "")
    if isinstance(kind, Many):
        return ", ".join(_text(kind.item, item) for item in value)
    if isinstance(kind, Size):
        return size_text(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:g}" if isinstance(value, float) and float(f"{value:g}") == value else str(value)
