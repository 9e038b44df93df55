"""CSV, JSON and Parquet: written by pandas and pyarrow, or as people and spreadsheets save them."""

import gzip
import json
from math import inf, nan

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scanning import bad_cells, damage, scan_file

from firstfault._tools.files import cells, delimited, json_stream, parquet, text
from firstfault._tools.files import json as json_file

NON_FINITE, MISSING = "FF0801", "FF0802"
FRAME = pd.DataFrame(
    {
        "name": ["Zoë", "b, c", 'say "d"', "two\nlines", None],
        "age": [31.0, 45.0, nan, 52.0, 28.0],
        "dose": [0.5, 1250.25, 2.5, inf, -1.5],
    }
)
FOUND = [(MISSING, "age", 1, 2), (NON_FINITE, "dose", 1, 3)]
CSV = FRAME.to_csv(index=False)
GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")


def written(folder, content, name="table.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


SPELLINGS = {
    "plain": CSV,
    "with its index": FRAME.to_csv(),
    "BOM": CSV.encode("utf-8-sig"),
    "UTF-16 with tabs": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "UTF-16 with no mark": CSV.encode("utf-16-be"),
    "Windows-1252": CSV.encode("cp1252"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last line break": CSV.rstrip(),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "decimal commas": GERMAN,
    "thousands": GERMAN.replace("1250,25", "1.250,25"),
    "sep line": "sep=;\n" + GERMAN,
    "title rows": "Trial 7, site B\nExported 2024-03-01\n\n" + CSV,
    "padded title": "Trial 7;;\n;;\n" + GERMAN,
    "comments": "# made by export.py\n" + CSV + "# end\n",
    "empty rows": CSV.replace("-1.5\n", "-1.5\n,,\n\n").replace("0.5\n", "0.5\n\n,,\n"),
    "units row": CSV.replace("dose\n", "dose\n,years,mg\n"),
    "row of no units": CSV.replace("dose\n", "dose\n,-,\n"),
    "totals": CSV + "Total,,1253\n",
    "NA": FRAME.to_csv(index=False, na_rep="NA"),
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(spelling, tmp_path):
    path = written(tmp_path, SPELLINGS[spelling])
    assert bad_cells(path) == FOUND
    assert scan_file(path)["rows"] == 5


def test_lines_are_those_of_the_file(tmp_path):
    problems = scan_file(written(tmp_path, SPELLINGS["title rows"]))["problems"]
    assert [problem["lines"] for problem in problems] == [[7], [8]]
    assert problems[1]["cause"] == "column 'dose' has 1 value that is not finite: 'inf' on line 8."


def test_a_long_table_agrees_with_pandas(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 1001)
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(chance.normal(size=(3000, 3)), columns=list("abc"))
    frame = frame.mask(chance.random(frame.shape) < 0.01)
    frame.insert(0, "remark", 'é, "x"\r\ny')
    expected = [(MISSING, name, frame[name].isna().sum(), frame[name].isna().argmax()) for name in "abc"]
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_csv(tmp_path / "t.tsv.gz", index=False, sep="\t")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True, force_ascii=False)
    frame.to_json(tmp_path / "t.json", orient="records")
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=50)
    for path in tmp_path.iterdir():
        assert bad_cells(path) == expected
        assert scan_file(path)["rows"] == 3000


SHAPES = {
    "no header": ("1.5,2\nnan,4\n5,6\n", [(NON_FINITE, "1", 1, 1)]),
    "NaN in the first row": ("1.5,nan\n3,4\n5,6\n", [(NON_FINITE, "2", 1, 0)]),
    "NA in the first row": ("1.5,NA\n3,4\n5,6\n", [(MISSING, "2", 1, 0)]),
    "numbered columns": ("0,1\n1.5,2\n3,\n", [(MISSING, "1", 1, 1)]),
    "years as names": ("country,2019,2020\nDE,1.5,\nFR,2,3\n", [(MISSING, "2020", 1, 0)]),
    "one column": ('loss\n1.5\n""\n2\n', [(MISSING, "loss", 1, 1)]),
    "one column of decimal commas": ("loss\n1,5\ninf\n2,25\n", [(NON_FINITE, "loss", 1, 1)]),
    "error and overflow": ("a,b\n1,#DIV/0!\n2,1e999\n3,4\n", [(NON_FINITE, "b", 2, 0)]),
    "nothing but NaN": ("a,b\n1,nan\n2,nan\n", [(NON_FINITE, "b", 2, 0)]),
    "row names from R": ('"a","b"\n"r1",1,2\n"r2",3,NaN\n', [(NON_FINITE, "b", 1, 1)]),
    "somebody called Nan": ("name,n\nNan,1\nBo,2\nAl,3\n,4\n", []),
    "sodium": ("Na,K,Cl\n1,2,3\n3,4,5\n", []),
    "settings above": ("Device,X2\nSamples,3\nBy,Bo\n\nt,v\n0,1.5\n1,nan\n2,3\n", [(NON_FINITE, "v", 1, 1)]),
    "words after a gap": ("a,b\n1,nan\n3,4\n\nx,y\n5,6\n7,8\n", [(NON_FINITE, "b", 1, 0)]),
    "Total as a category": ("sex,a,b\nF,1,2\nTotal,,3\nM,4,\n", [(MISSING, "a", 1, 1), (MISSING, "b", 1, 2)]),
    "lined up with spaces": ("  a    b\n  1  2.5\n 10  nan\n", [(NON_FINITE, "b", 1, 1)]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_of_table(shape, tmp_path):
    content, found = SHAPES[shape]
    assert bad_cells(written(tmp_path, content)) == found


def test_a_heading_that_could_be_data_is_pointed_out(tmp_path):
    result = scan_file(written(tmp_path, SPELLINGS["row of no units"]))
    assert result["notes"] == ["took line 2 for a part of the heading, and did not check it"]


@pytest.mark.parametrize("delimiter", ",\t ")
def test_numpy_savetxt(delimiter, tmp_path):
    values = np.array([[1, 2, 3], [4, nan, 6], [7, 8, 9]])
    for header, name in (("", "2"), (delimiter.join("abc"), "b")):
        np.savetxt(tmp_path / "x.csv", values, delimiter=delimiter, header=header)
        assert bad_cells(tmp_path / "x.csv") == [(NON_FINITE, name, 1, 1)]


def test_an_ambiguous_table_asks_for_the_delimiter(tmp_path):
    path = written(tmp_path, "1,a;2\n3,b;4\n")
    assert "--delimiter" in damage(path)
    assert scan_file(path, "--delimiter", ";")["values"] == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b,c\n1,2,3\n4,5,6\n7,8", "line 4: the file ends in the middle of this row"),
        ("t.csv", 'a,b\n1,2\n3,4\n5,"6\n7,8\n', "line 4: a quote opens"),
        ("t.csv", "a,b\n1,2\n3,4,5\n6,7\n", "line 3: this row has 3 cells"),
        ("t.csv", "a,b\n1,2\n" + "\0" * 50, "zero bytes"),
        ("t.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-6], "truncated"),
        ("t.json", '{"a": [1,\n2', "line 2: the file ends in the middle"),
        ("t.json", '{"a": 1,\n}', "line 2: '}' stands where a name"),
        ("t.json", '{"a": "b\nc"}', "line 1: the line ends inside a string"),
        ("t.json", '["C:\\data"]', "line 1: a string has an invalid escape"),
        ("t.json", "[1, 2,]", "line 1: ']' stands where a value"),
        ("t.json", "2024-03-01", "line 1: '2024-03-01' stands where a value"),
        ("t.json", "[" * 201 + "]" * 201, "nested more than 200"),
        ("t.json", "[" * 1000, "nested more than 200"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_damage_is_named(name, content, message, tmp_path):
    assert message in damage(written(tmp_path, content, name))


def test_json_names_the_path_and_the_line(tmp_path):
    records = [{"id": "a", "x": [1.0, 2.0], "note": None}, {"id": "NaN", "x": [3.0, nan], "note": "b"}]
    (problem,) = scan_file(written(tmp_path, json.dumps(records, indent=1), "t.json"))["problems"]
    assert problem["cause"] == "field 'x[]' has 1 value that is not finite: 'NaN' on line 14, at [1].x[1]."
    assert problem["row"] == 1


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "values", "table"])
def test_json_from_pandas(orient, tmp_path):
    FRAME.drop(columns="dose").to_json(tmp_path / "t.json", orient=orient)
    assert [(code, count) for code, _, count, _ in bad_cells(tmp_path / "t.json")] == [(MISSING, 1)]


def test_json_lines_go_on_after_a_damaged_line(tmp_path):
    result = scan_file(written(tmp_path, '{"x": 1}\n{"x": [\n\n{"x": -Infinity}\n', "t.jsonl"))
    assert result["errors"] == ["line 2: the line ends in the middle of its record"]
    assert [(problem["column"], problem["lines"]) for problem in result["problems"]] == [("x", [4])]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("window", [20, 50, 333, 1 << 16])
def test_json_reads_the_same_whatever_fits_the_window(window, indent, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", window // 3)
    monkeypatch.setattr(json_stream, "WINDOW", window)
    document = {
        "text": '" NaN \\, ' * 50,
        "flat": [*range(150), -inf, 1],
        "rows": [{"s": "},", "in": {"x": nan if row == 70 else row}} for row in range(90)],
        "by_id": {str(row): None if row == 80 else row for row in range(90)},
    }
    content = json.dumps(document, indent=indent)
    result = scan_file(written(tmp_path, content, "t.json"))
    lines = [content[: content.index(token)].count("\n") + 1 for token in ("-Inf", ": NaN", "null")]
    assert [problem["cause"].partition(": ")[2] for problem in result["problems"]] == [
        f"'-Infinity' on line {lines[0]}, at flat[150].",
        f"'NaN' on line {lines[1]}, at rows[70].in.x.",
        f"'null' on line {lines[2]}, at by_id.80.",
    ]
    assert (result["values"], result["errors"]) == (152 + 90 + 90, [])


@pytest.mark.parametrize("window", [50, 333, 1 << 16])
def test_json_lines_read_the_same_however_many_fit_the_window(window, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", window // 3)
    monkeypatch.setattr(json_stream, "WINDOW", window)
    lines = [json.dumps({"id": f"a\0{row}", "x": [row, nan if row % 7 == 6 else 1]}) for row in range(200)]
    lines[3:3] = [""]
    lines += ['{"y": NaN, "deep": ' + "[" * 200 + "]" * 200 + "}", '{"x": [null]} {"x": [1]}']
    result = scan_file(written(tmp_path, "\n".join(lines) + "\n", "t.jsonl"))
    assert [(found["column"], found["count"], found["row"], found["lines"]) for found in result["problems"]] == [
        ("x[]", 28, 6, list(range(8, 78, 7))),
        ("x[]", 1, 201, [203]),
        ("y", 1, 200, [202]),
    ]
    assert result["errors"] == ["line 202: values are nested more than 200 deep, which is the limit"]
    assert result["rows"] == 203


def test_cells_are_still_counted_after_the_listed_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BATCH_CELLS", 20)
    rows = [f"u{row},{('', 'NA', 1)[row % 3]},{'[nan 1]' if row == 90 else 'none yet'}\n" for row in range(99)]
    found = bad_cells(written(tmp_path, "id,x,y\n" + "".join(rows)))
    assert found == [(MISSING, "x", 66, 0), (NON_FINITE, "y", 1, 90)]


def test_json_fields_are_bounded_and_nan_is_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(json_file, "MAX_FIELDS", 20)
    content = json.dumps({f"k{number}": 1 for number in range(30)} | {"gap": None, "last": nan})
    assert bad_cells(written(tmp_path, content, "t.json")) == [(NON_FINITE, "(further fields)", 1, None)]


def test_a_json_key_that_comes_twice_is_checked_twice(tmp_path):
    assert bad_cells(written(tmp_path, '{"x": 1e999, "x": 1}', "t.json")) == [(NON_FINITE, "x", 1, None)]


def test_what_is_held_in_memory_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 100)
    monkeypatch.setattr(delimited, "MAX_CHARACTERS", 1000)
    monkeypatch.setattr(json_stream, "MAX_STRING", 100_000)
    result = scan_file(written(tmp_path, "a,b\n1,nan\n" + "1,2\n" * 300 + "3," * 1000))
    assert result["errors"] == ["line 303: a row is longer than the limit of 1,000 characters"]
    assert result["problem_count"] == 1
    assert "a string is longer than the limit" in damage(written(tmp_path, json.dumps(["x" * 200_000]), "t.json"))


CELLS = {
    "number": "0|-1.5e-3|.5|1,5|1.234,5|1 234|12,34,567|(12)|$1,200|4 %|\u22123|1.7976931348623157e308|0e999|0.001e310",
    "non_finite": "nan| NaN |-inf|Infinity|Infinity  |#DIV/0!|-1.#IND|1.797693134862316e308|1e99999999999|"
    + "Err:502|"
    + "9" * 309,
    "missing": "NA|n/a|null|?|\\N",
    "empty": "|  |\u00a0",
    "text": "01.02.2024|2024-03-01|info|banana|1e|e5|$|()|1_000|192.168.100.1|012 345|Err:404|#DIV/1!|a\0b",
}


@pytest.mark.parametrize("kind", CELLS)
def test_cells_in_many_spellings(kind):
    spellings = CELLS[kind].split("|")
    assert dict(zip(spellings, cells.kinds_of(spellings), strict=True)) == dict.fromkeys(spellings, kind)
    assert [cell for cell in spellings if cells.kinds_of([cell]) != [kind]] == []


def test_settings_may_hold_infinity(tmp_path):
    content = json.dumps({"time_step_limit": [0.0, inf]})
    assert bad_cells(written(tmp_path, content, "config.json")) == []
    assert bad_cells(written(tmp_path, content, "data.json")) == [(NON_FINITE, "time_step_limit[]", 1, None)]


def test_nested_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_VALUES", 4)
    table = {
        "embedding": pa.array([[1.0, 2.0], [], [3.0], [4.0, 5.0, nan], [6.0]], pa.list_(pa.float32())),
        "fixed": pa.array([[1.0, 2.0]] * 4 + [[inf, 0.0]], pa.list_(pa.float64(), 2)),
        "point": pa.array([{"x": 1.0, "tag": None}] * 2 + [{"x": -inf, "tag": "a"}] * 3),
        "scores": pa.array([[("a", 1.0)], [("a", nan)], [], [], []], pa.map_(pa.string(), pa.float64())),
        "half": pa.array(np.array([1, nan, 1, 1, 1], "float16")),
        "label": pa.array([1, 2, None, 4, 5]),
        "text": pa.array(["a", None, "nan", "b", "c"]),
    }
    pq.write_table(pa.table(table), tmp_path / "t.parquet", row_group_size=3)
    assert bad_cells(tmp_path / "t.parquet") == [
        (NON_FINITE, "embedding[]", 1, 3),
        (NON_FINITE, "fixed[]", 1, 4),
        (NON_FINITE, "point.x", 3, 2),
        (NON_FINITE, "scores[].value", 1, 1),
        (NON_FINITE, "half", 1, 1),
        (MISSING, "label", 1, 2),
    ]
