"""Runs `firstfault scan` in the tests' own process, which is much quicker for hundreds of small files."""

import contextlib
import io
import json

from firstfault._cli.main import main

STATUS = {"ok": 0, "unreadable": 2, "invalid": 3}


def output(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = main(["scan", *map(str, arguments)])
    return status, stdout.getvalue()


def scan(*arguments):
    status, text = output("--format", "json", *arguments)
    document = json.loads(text)
    assert status == STATUS[document["status"]]
    return document


def scan_file(path, *options):
    (result,) = scan(*options, path)["files"]
    return result


def bad_tensors(path):
    """The index of the first bad value of each invalid tensor, in a file that must be whole."""
    result = scan_file(path)
    assert result["errors"] == []
    return {problem["tensor"]: problem["index"] for problem in result["problems"]}


def bad_cells(path, *options):
    """Code, column, count and first row of each problem, in a table that must be whole."""
    result = scan_file(path, *options)
    assert result["errors"] == []
    return [(problem["code"], problem["column"], problem["count"], problem["row"]) for problem in result["problems"]]


def damage(path, *options):
    result = scan_file(path, *options)
    assert result["status"] == "unreadable"
    return "\n".join(result["errors"])
