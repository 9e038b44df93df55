import dataclasses
import re

import pytest
from paths import STORED

from firstfault._base.errors import UsageError
from firstfault._diagnosis.quarantine import limits, listing
from firstfault._diagnosis.quarantine.identity import FILES, Identity
from firstfault._diagnosis.quarantine.listing import Entry, Listing

SAMPLE = STORED / "quarantine.txt"
TEXT = SAMPLE.read_text()
LEFT_OUT = {17, 301, 302, 4096}


def read(content, folder):
    (folder / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    return listing.read_whole(folder / "list")


def test_version_1_is_read_and_written_as_it_always_was(tmp_path):
    sample = listing.read(SAMPLE)
    assert (sample.left_out, set(sample.entries) - sample.left_out) == (LEFT_OUT, {990})
    identity = sample.identity
    assert (identity.name, identity.length, identity.probes[416]["file"]) == ("Scenes", 5000, "x1")
    listing.write(str(tmp_path / "copy"), sample)
    assert (tmp_path / "copy").read_text() == re.sub(r"(?m)^#.*", lambda c: c[0].replace("record", "sample"), TEXT)


def test_any_name_of_a_file_survives(tmp_path):
    names = ["a b.png", " a", "a ", "#a", "a #b", "?a", '"a', "[crash]", "a\nb", "é\u202e", "\udcff", "12", "x: y"]
    entries = {name: Entry("raise", "E", "always (1 of 1): a # b") for name in names}
    written = Listing(Identity(FILES, 20, folder="/data #1", names="ab"), "loads", [(0, 20)], entries)
    listing.write(str(tmp_path / "list"), written)
    assert listing.read(tmp_path / "list") == written


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r"),
        TEXT.encode("utf-16"),
        ("# café\n\n" + TEXT).encode("cp1252"),
        TEXT.rstrip(),
        TEXT.replace(" ", "\u00a0"),
        "".join(f"\t{line}  \n\n" for line in TEXT.splitlines()),
        TEXT.replace("records:", "added_later: 1\nRecords :"),
    ],
)
def test_an_editor_changes_nothing(content, tmp_path):
    assert read(content, tmp_path).left_out == LEFT_OUT


@pytest.mark.parametrize(
    ("line", "added"),
    [
        ("5", {5}),
        ("5, 6;7 8 # dark", {5, 6, 7, 8}),
        ("10-12", {10, 11, 12}),
        ("10 \u2013 11", {10, 11}),
        ("990", {990}),
    ],
)
def test_samples_are_added_by_hand(line, added, tmp_path):
    assert read(TEXT + line, tmp_path).left_out == LEFT_OUT | added


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT + "1,234", "may be one sample or several"),
        (TEXT + "1\u00a0234", "may be one sample or several"),
        (TEXT + "1.234", "not a whole number"),
        (TEXT + "-3", "not a whole number"),
        (TEXT + "12 too dark", "start a comment with #"),
        (TEXT + "9-5", "runs backwards"),
        (TEXT + "5000", f"line {len(TEXT.splitlines()) + 1}: there is no sample 5000"),
        (TEXT + "[mine]", "is not one of"),
        (TEXT + TEXT, "a second list starts here"),
        (TEXT.replace("quarantine 1", "quarantine 2"), "this is version 2"),
        (TEXT.replace("records: 5000\n", ""), "`records:` is missing"),
        (TEXT.replace("rules:", "checked: 0-99\nrules:"), "covers only 100 of 5,000"),
        (TEXT.replace("dataset", "\x1b[1mdataset"), "line 5: .* is not a line such as"),
        ("17\n301\n", "not a quarantine file"),
        (b"\x80\x00" * 100, "not a quarantine file"),
    ],
)
def test_what_is_unclear_is_refused(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(content, tmp_path)


def test_a_streams_list_keeps_its_records_and_limits(tmp_path):
    listed = listing.Listing(Identity.of_stream("Readings"), "", is_strict=False, column="['x']")
    listed.limits = [limits.Range("['a # b']", 0, 9, (-100,)), limits.Length("[0]", 512, 1), limits.Finite(".y")]
    listed.guesses = [limits.Varied(""), limits.Range("[1]", 1e-30, float("inf"))]
    listed.entries = {
        listing.Record(1, 33, "o" + "7" * 16): listing.Entry("nonfinite", "NaN", "a note", digest="o" + "7" * 16),
        listing.Record(0, 77): listing.Entry(),
    }
    listing.write(path := str(tmp_path / "quarantine.txt"), listed)
    read = listing.read_whole(path)
    assert dataclasses.replace(read, checked=[]) == listed


@pytest.mark.parametrize("field", ["[__import__('os')]", "()", " + 1", "[0"])
def test_a_limit_cannot_hold_code(field):
    with pytest.raises(ValueError, match="is not a field"):
        limits.parse(f"sample{field} from 0 to 1")
