"""Every scene on every backend, with the same expectations. A process has one backend, so each plays them all."""

import ast
import functools
import json
import sys
import tempfile
from pathlib import Path

import pytest
from paths import HELPERS
from support import execute

BACKENDS = [
    pytest.param(each, marks=pytest.mark.xdist_group(f"keras-{each}")) for each in ("jax", "tensorflow", "torch")
]
SCENES = Path(__file__).with_name("scenes")
NAMES = [
    f"{path.stem}.{node.name}"
    for path in sorted(SCENES.glob("*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef) and [ast.unparse(each) for each in node.decorator_list] == ["scene"]
]


@functools.cache
def played(backend):
    env = {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = str(HELPERS)
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # compiling is most of the time
    with tempfile.TemporaryDirectory() as folder:
        result = execute([sys.executable, SCENES / "play.py", *NAMES], cwd=folder, env=env, timeout=1800)
    assert result.status == 0, result.stderr[-4000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_scene(backend, name):
    if failure := played(backend)[name]:
        pytest.fail(failure, pytrace=False)
