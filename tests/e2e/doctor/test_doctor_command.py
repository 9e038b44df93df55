"""The command, on this installation and on ones that a sitecustomize has damaged."""

import json
import subprocess
import textwrap

import pytest
from support import FIRSTFAULT, firstfault, script, started, wait_until

from firstfault._base import linux

OPS = {"convolution", "max_pool", "avg_pool", "matmul", "batch_norm", "layer_norm", "softmax", "lstm", "adam"}


def damaged(cwd, source):
    """The environment in which this runs at the start of each of the doctor's children."""
    (cwd / "site").mkdir()
    body = textwrap.indent(textwrap.dedent(source), "    ")
    script(f"import os, sys\nif sys.argv[0] == '-c':\n{body}", cwd / "site", "sitecustomize.py")
    return {"PYTHONPATH": str(cwd / "site")}


def doctor(*arguments, cwd, env=None):
    result = firstfault("doctor", *arguments, "--format", "json", cwd=cwd, env=env)
    (found,) = json.loads(result.stdout)["frameworks"]
    assert result.stderr == ""
    return result.status, found


def outcomes(found):
    return {(check["op"], check["precision"]): check["outcome"] for check in found["devices"][0]["checks"]}


def codes(problems):
    return [(problem["code"], problem["op"]) for problem in problems]


@pytest.mark.parametrize(
    ("framework", "backend"), [("torch", None), ("jax", None), ("tensorflow", None), ("keras", "torch")]
)
def test_a_sound_installation_passes(framework, backend, tmp_path):
    (tmp_path / f"{framework}.py").write_text("raise SystemExit('a file of the user was imported')")
    home = tmp_path / "keras-home"
    home.mkdir()
    settings = {"backend": backend or "tensorflow", "image_data_format": "channels_first"}  # TensorFlow reads them too
    (home / "keras.json").write_text(json.dumps(settings))
    status, found = doctor(framework, cwd=tmp_path, env={"KERAS_HOME": str(home), "KERAS_BACKEND": ""})
    assert (status, found["status"], found["faults"], found["backend"]) == (0, "ok", [], backend)
    assert set(outcomes(found).values()) <= {"ok", "skipped"}
    passed = {key for key, outcome in outcomes(found).items() if outcome == "ok"}
    assert {op for op, precision in passed if precision == "float32"} == OPS
    assert {precision for _, precision in passed} >= {"float16", "bfloat16"}


def test_broken_kernels_are_named_and_the_sound_ones_are_not(tmp_path):
    env = damaged(
        tmp_path,
        """
        import ctypes, torch

        def softmax(x, dim, half_to_float):
            return torch.log_softmax(x, dim).exp() * (1.0005 if x.dtype == torch.float32 else 1)

        def pool_backward(gradient, x, *settings):
            spread = gradient.repeat_interleave(2, 2).repeat_interleave(2, 3) / 4
            spread[-1, -1, -1, -1] = float("nan")
            return spread

        def convolution(*arguments):
            print("about to read address 0", flush=True)
            ctypes.string_at(0)

        def addcdiv(*arguments, **options):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

        library = torch.library.Library("aten", "IMPL")
        library.impl("_softmax", softmax, "CPU")
        library.impl("avg_pool2d_backward", pool_backward, "CPU")
        library.impl("convolution", convolution, "CPU")
        library.impl("addcdiv_", addcdiv, "CPU")

        real = torch.nn.functional.layer_norm

        def layer_norm(x, *arguments):
            if x.dtype == torch.float16:
                raise RuntimeError("LayerNormKernelImpl not implemented for 'Half'")
            return real(x, *arguments)

        torch.nn.functional.layer_norm = layer_norm
        """,
    )
    status, found = doctor("torch", cwd=tmp_path, env=env)
    assert (status, found["status"]) == (3, "fault")
    expected = [("FF1202", "convolution"), ("FF1203", "adam"), ("FF1201", "avg_pool"), ("FF1201", "softmax")]
    assert codes(found["faults"]) == expected
    crash, raised, pool, softmax = (fault["cause"] for fault in found["faults"])
    assert "crashed while running convolution in float32 on cpu (SIGSEGV)" in crash
    assert "about to read address 0" in crash
    assert "no kernel image" in raised
    assert "the gradient of the input is wrong in 1 of 5,472 values, at worst nan" in pool
    assert "in float32 on cpu: the result is wrong" in softmax and "also" not in softmax
    seen = outcomes(found)
    assert len(seen) == 4 * len(OPS)
    assert (seen["layer_norm", "float16"], seen["layer_norm", "bfloat16"]) == ("skipped", "ok")


def test_a_hang_names_its_operation(tmp_path):
    env = damaged(
        tmp_path,
        """
        import json, time
        from firstfault._base.child_process import send

        # However slow the machine is, nothing before the broken kernel passes the short time limit.
        if (heartbeat := os.fork()) == 0:
            try:
                while not os.path.exists("hanging"):
                    send(json.loads(sys.argv[1])["pipe"], '["alive", {}]')
                    time.sleep(0.1)
            finally:
                os._exit(0)

        import torch
        library = torch.library.Library("aten", "IMPL")
        library.impl("addcdiv_", lambda *arguments, **options: (os.mkdir("hanging"), time.sleep(600)), "CPU")
        """,
    )
    status, found = doctor("torch", "--timeout", "3", cwd=tmp_path, env=env)
    assert (status, codes(found["faults"])) == (3, [("FF1202", "adam")])
    assert "hung while running adam in float32 on cpu" in found["faults"][0]["cause"]


def test_a_framework_that_cannot_be_imported_is_a_fault_with_its_likely_reason(tmp_path):
    (tmp_path / "site").mkdir()
    message = "numpy.dtype size changed, may indicate binary incompatibility \x1b[2J"
    script(f"raise ValueError({message!r})", tmp_path / "site", "tensorflow.py")
    result = firstfault("doctor", "tensorflow", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    assert result.status == 3
    assert "fault[FF1203]: tensorflow failed while importing tensorflow: ValueError: numpy.dtype" in result.stdout
    assert "warning[FF1206]" in result.stdout
    assert "\x1b" not in result.stdout
    assert result.stdout.endswith("Faults were found in: tensorflow.\n")


def test_an_import_that_hangs_is_ended_at_the_time_limit(tmp_path):
    env = damaged(tmp_path, "import time\nprint(os.getpid(), flush=True)\ntime.sleep(600)")
    status, found = doctor("jax", "--timeout", "2", cwd=tmp_path, env=env)
    assert (status, codes(found["faults"])) == (3, [("FF1202", None)])
    assert "(no answer in 2 s)" in found["faults"][0]["cause"]
    assert linux.vitals(int(found["faults"][0]["cause"].split()[-1])) is None


def test_a_child_that_hangs_does_not_outlive_a_killed_doctor(tmp_path):
    (tmp_path / "site").mkdir()
    script("import os, time\nos.symlink(str(os.getpid()), 'pid')\ntime.sleep(600)", tmp_path / "site", "tensorflow.py")
    env = {"PYTHONPATH": str(tmp_path / "site"), "TMPDIR": str(tmp_path)}
    with started([*FIRSTFAULT, "doctor", "tensorflow"], cwd=tmp_path, env=env) as process:
        wait_until((tmp_path / "pid").is_symlink)
        process.kill()
        wait_until(lambda: linux.vitals(int((tmp_path / "pid").readlink().name)) is None)


def test_advice_alone_is_no_fault(tmp_path):
    library = tmp_path / "libiomp5.so"
    for path in (library, tmp_path / "libomp.so"):
        subprocess.run(["cc", "-shared", "-x", "c", "-o", path, "-"], input=b"int threads;", check=True)
    env = damaged(tmp_path, f"import ctypes\nctypes.CDLL('{library}')\nctypes.CDLL('{tmp_path}/libomp.so')")
    (tmp_path / "site/torch-0.dist-info").mkdir()
    (tmp_path / "site/torch-0.dist-info/METADATA").write_text("Name: torch\nRequires-Dist: numpy<1.0\n")
    result = firstfault("doctor", "torch", cwd=tmp_path, env=env)
    assert result.status == 0
    assert result.stdout.count("warning[FF1207]") == 1 and str(library) in result.stdout
    assert "warning[FF1206]: torch needs numpy<1.0" in result.stdout
    assert result.stdout.endswith("No fault was found in: torch.\n")


def test_nothing_tested_is_never_a_pass(tmp_path):
    status, found = doctor("torch", cwd=tmp_path, env=damaged(tmp_path, "sys.modules['numpy'] = None"))
    assert (status, found["status"]) == (2, "untested")
    assert "need NumPy" in found["notes"][0]


@pytest.mark.parametrize(("arguments", "message"), [([], "none of torch"), (["jax"], "jax is not installed")])
def test_absent_frameworks_are_an_error(arguments, message, tmp_path):
    env = damaged(tmp_path, "sys.modules.update(dict.fromkeys(['torch', 'jax', 'tensorflow', 'keras']))")
    result = firstfault("doctor", *arguments, cwd=tmp_path, env=env)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("arguments", [["mxnet"], ["--timeout", "0"], ["--timeout", "nan"], ["--timeout", "soon"]])
def test_wrong_usage_gets_one_line(arguments, tmp_path):
    result = firstfault("doctor", *arguments, cwd=tmp_path)
    assert (result.status, result.stdout, result.stderr.count("\n")) == (2, "", 1)
