"""Types the commands of the manual and of `--help` into a shell, in a small project that has the files they name."""

import importlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import offline
import pytest
from federating import TIME_LIMIT, needs_flower
from pages import PAGES, ROOT, blocks, commands, tokens
from support import execute

import firstfault._cli.commands
from firstfault._cli import main

SYMPTOMS = ["docs/loss-is-nan.md", "docs/dataloader-worker-killed.md", "docs/federated-model-is-empty.md"]
# These take minutes or start servers, and tests/doctor, distributed, crashes, flower, compare and sweep run them.
ONLY_PARSED = re.compile(r"firstfault doctor|torchrun|srun|flwr|flower-|simulate\.py|--ray")


def typed_on(page):
    prompts = [line for block in blocks(page, "console") for line in re.findall(r"^\$ (.*)", block.content, re.M)]
    return commands("\n".join([*(block.content for block in blocks(page, "sh")), *prompts]))


def typed_anywhere():
    found = {page: typed_on(page) for page in PAGES}
    found["--help"] = commands(main.EXAMPLES)[1:]
    for name in main.public_modules(firstfault._cli.commands):
        text = importlib.import_module(f"firstfault._cli.commands.{name}").__doc__
        found[f"{name} --help"] = commands(text.partition("examples:")[2])
    return found


def to_run():
    """Each line once, on the first page that has it."""
    seen, found = set(), {}
    for page, lines in typed_anywhere().items():
        ours = [line for line in lines if line.startswith("firstfault ") and not ONLY_PARSED.search(line)]
        if page not in SYMPTOMS and (new := [line for line in ours if line not in seen]):
            found[page] = new
            seen.update(new)
    return found


def shell(line, cwd, wrap=list):
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "XDG_STATE_HOME": f"{cwd}/state"}
    if "$SLURM_ARRAY_TASK_ID/16" in line:
        line = f"for SLURM_ARRAY_TASK_ID in $(seq 0 15); do {line}; done"
    return execute(wrap(["sh", "-c", line]), cwd=cwd, env=env, timeout=TIME_LIMIT)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(Path(__file__).with_name("project"), folder, dirs_exist_ok=True)
    (folder / "run").mkdir()
    for epoch, value in [(9, 1.0), (10, np.nan)]:
        np.save(folder / f"run/epoch-{epoch}.npy", np.array([0.0, value]))
    assert shell("firstfault run --out out train.py", folder).status == 3
    shutil.copytree(next(folder.glob("out/attempt-1/capsule-*")), folder / "out/attempt-1/capsule-4711")
    shutil.copytree(folder / "out", folder / "firstfault-runs/first", symlinks=True)
    (folder / "firstfault-runs/latest").symlink_to("first")
    for name in ("server", "site-a", "site-b", "host-a", "host-b", "runs/good", "runs/bad", "my-run"):
        assert shell(f"firstfault run --out {name} fedavg.py", folder).status == 3
    for line in ("share out --out synthetic", "share server --out from-owner", "sweep data:train_set"):
        assert shell(f"firstfault {line}", folder).status in (0, 3)
    return folder


@pytest.mark.parametrize(("page", "lines"), to_run().items(), ids=list(to_run()))
def test_commands_do_their_job(project, tmp_path, page, lines):
    shutil.copytree(project, tmp_path, symlinks=True, dirs_exist_ok=True)
    for line in lines:
        result = shell(line, tmp_path)
        assert result.status in (0, 3) and "Traceback" not in result.stderr, f"{line}\n{result.stderr}"
        if line.startswith("firstfault run") and "--help" not in line:
            assert "fault[FF" in result.stderr, f"{line}\n{result.stderr}"


def test_the_other_commands_name_what_exists():
    makefile = (ROOT / "Makefile").read_text()
    for line in {line for lines in typed_anywhere().values() for line in lines}:
        program, *words = shlex.split(line)
        if program == "firstfault" and ONLY_PARSED.search(line):
            main.build_parser(words).parse_args(words)
        elif program == "make":
            assert all(re.search(rf"^{word}:", makefile, re.M) for word in words if word.islower()), line
        elif program in ("python", "pytest", "cd"):
            assert all((ROOT / word).exists() for word in words if re.match(r"(benchmarks|examples|tests)/", word)), (
                line
            )


def is_shown(expected, result):
    """Process ids, dates and times differ from run to run."""
    varying = re.compile(r"pid \d+|\d{8}-\d{6}|[\d.]+ m?s\b")
    return varying.sub("#", expected) in varying.sub("#", result.stdout + result.stderr)


@pytest.mark.parametrize("page", [*SYMPTOMS[:2], pytest.param(SYMPTOMS[2], marks=needs_flower)])
def test_a_symptom_page_shows_what_its_commands_print(tmp_path, page):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    results = []
    for block, following in zip(tokens(page), [*tokens(page)[1:], None], strict=True):
        if block.info == "sh":
            (line,) = commands(block.content)
            result = shell(line, tmp_path, offline.wrapped if "flower" in line else list)
            results.append(result)
            if following and following.info == "text":
                # What a late client had done by the limit depends on the machine, so there only the code is compared.
                expected = following.content.partition(":")[0] if "flower" in line else following.content
                assert is_shown(expected, result), result.stdout + result.stderr
    statuses = {SYMPTOMS[0]: [3, 3, 0], SYMPTOMS[1]: [3, 3, 0], SYMPTOMS[2]: [3, 0]}
    assert [each.status for each in results] == statuses[page]
    if page == SYMPTOMS[0]:  # which is `make demo`
        assert is_shown(blocks("README.md", "text")[0].content, results[0]), results[0].stderr
