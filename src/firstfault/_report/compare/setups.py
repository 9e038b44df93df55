"""Compares what two runs were made of: model, inputs, data, code and versions."""

from collections.abc import Iterator

from firstfault._report.compare.differences import Difference, Topic, contrast, listed
from firstfault._report.compare.sides import Entry
from firstfault._report.share.fields import size_floor, size_text

SIZED = ("models", "inputs", "datasets")
_UNKNOWN = {None, "?"}
_LAST = ("platform", "python", "firstfault")


def model(a: Entry, b: Entry, *, whole: bool) -> Iterator[Difference]:
    """Yield the differences in what is trained. `whole` says that both runs ran to their end."""
    mine, theirs = a["models"], b["models"]
    only = [[entry for entry in own if entry not in other] for own, other in ((mine, theirs), (theirs, mine))]
    for one, other in zip(*only, strict=False):
        yield _model(one, other) if "parameters" in one else _outline(one, other)
    if len(mine) != len(theirs):
        yield contrast(Topic.MODEL, "the number of models trained", len(mine), len(theirs), matters=whole)


def _outline(one: Entry, other: Entry) -> Difference:
    """Contrast two models by the little that a shared report says of them."""
    said = (f"{_extent(entry)} of {listed(entry['dtypes']) or 'another type'}" for entry in (one, other))
    return contrast(Topic.MODEL, "what is trained", *said)


def _extent(model: Entry) -> str:
    return f"{size_text(model['values'])} values in {size_text(model['tensors'])} tensors"


def _model(one: Entry, other: Entry) -> Difference:
    mine, theirs = ({parameter["name"]: parameter for parameter in it["parameters"]} for it in (one, other))
    changed = [name for name in mine if name in theirs and mine[name] != theirs[name]]
    if changed:
        found = contrast(Topic.MODEL, changed[0], _form(mine[changed[0]]), _form(theirs[changed[0]]))
        found.layer = changed[0]
        found.notes += [f"{len(changed) - 1:,} more parameters differ"] * (len(changed) > 1)
    elif (one["tensors"], one["values"]) != (other["tensors"], other["values"]):
        found = contrast(Topic.MODEL, "what is trained", _extent(one), _extent(other))
    else:
        found = Difference(Topic.MODEL, "the parameters differ in their names, order, shapes or types")
    for label, own, others, whole in (("A", mine, theirs, other), ("B", theirs, mine, one)):
        if len(others) == whole["tensors"] and (extra := [name for name in own if name not in others]):
            found.notes.append(f"only {label} trains {listed(extra)}")
    return found


def inputs(a: Entry, b: Entry, *, whole: bool) -> Iterator[Difference]:
    """Yield the differences in the shapes and types of the first batch."""
    mine, theirs = a["inputs"], b["inputs"]
    if len(mine) != len(theirs):
        yield contrast(Topic.INPUTS, "the number of the model's inputs", len(mine), len(theirs))
        return
    for position, (one, other) in enumerate(zip(mine, theirs, strict=True)):
        sizes = zip(one["shape"], other["shape"], strict=False)
        fits = len(one["shape"]) == len(other["shape"]) and all(len({*pair} - _UNKNOWN) < 2 for pair in sizes)
        if not fits or one["dtype"] != other["dtype"]:
            subject = "the model's input" + (f" {position}" if len(mine) > 1 else "")
            yield contrast(Topic.INPUTS, subject, _form(one), _form(other))


def data(a: Entry, b: Entry, *, whole: bool) -> Iterator[Difference]:
    """Yield the difference in the datasets' sizes. The largest counts, as a short run may not have reached all."""
    mine, theirs = (list(dict.fromkeys(size_text(entry["size"]) for entry in facts["datasets"])) for facts in (a, b))
    if mine[0] != theirs[0] and (whole or not (set(mine) < set(theirs) or set(theirs) < set(mine))):
        subject = "the largest dataset" if len(mine) + len(theirs) > 2 else "the dataset"
        summary = f"{subject} has {mine[0]} samples in A and {theirs[0]} in B"
        one, other = (facts["datasets"][0]["size"] for facts in (a, b))
        larger = "A" if size_floor(str(one)) > size_floor(str(other)) else "B"
        yield Difference(Topic.DATA, summary, one, other, slower=larger)
    elif mine != theirs:
        yield Difference(
            Topic.DATA, f"the datasets have {listed(mine)} samples in A; {listed(theirs)} in B", matters=whole
        )


def code(a: Entry, b: Entry, *, whole: bool) -> Iterator[Difference]:
    """Yield the differences in the source files. A file that has only moved is the same code."""
    mine, theirs = a["code"], b["code"]
    if edited := [name for name in mine if theirs.get(name, mine[name]) != mine[name]]:
        before, after = ({name: files[name] for name in edited} for files in (mine, theirs))
        yield Difference(Topic.CODE, f"the code differs in {listed(edited)}", before, after)
    only = [
        [name for name, digest in own.items() if name not in other and digest not in other.values()]
        for own, other in ((mine, theirs), (theirs, mine))
    ]
    if any(only):
        said = ", and ".join(
            f"only {label} loaded {listed(names)}" for label, names in zip("AB", only, strict=True) if names
        )
        yield Difference(Topic.CODE, f"the code differs: {said}", only[0], only[1], matters=whole or all(only))


def versions(a: Entry, b: Entry, *, whole: bool) -> Iterator[Difference]:
    """Yield the differences in the packages that were loaded, and in their versions."""
    mine, theirs = a["versions"], b["versions"]
    for name in sorted(mine.keys() & theirs.keys(), key=lambda name: (name in _LAST, name)):
        if mine[name] != theirs[name]:
            yield contrast(Topic.VERSIONS, name, mine[name], theirs[name], matters=name != "firstfault")
    for label, own, other in (("A", mine, theirs), ("B", theirs, mine)):
        if only := sorted(own.keys() - other.keys()):
            yield Difference(Topic.VERSIONS, f"only {label} loaded {listed(only)}", matters=False)


# For each: what the report calls it, and its field among the facts.
PARTS = (
    ("the model's shapes and types", "models", model),
    ("the first batch's shapes and types", "inputs", inputs),
    ("the size of the data", "datasets", data),
    ("the code", "code", code),
    ("the versions", "versions", versions),
)


def _form(array: Entry) -> str:
    return f"{array['dtype'] or 'another type'} [{', '.join(map(size_text, array['shape']))}]"
