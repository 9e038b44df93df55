"""What `make dist` wrote, as a user gets it. It compiles and downloads, so only `make test-dist` runs it."""

import re
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes

import pytest
import torch
from paths import ROOT
from support import execute

TOOLS = ROOT / "build/release/bin"
PROGRAM = """\
import torch

torch.manual_seed(0)
rows = 1 + torch.rand(64, 4)
rows[37, 2] = -1
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows), batch_size=8):
    loss = model(batch.log()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def built(pattern):
    (path,) = ROOT.glob(f"dist/{pattern}")
    return path


def tracked(*folders):
    return set(subprocess.check_output(["git", "ls-files", *folders], cwd=ROOT, text=True).splitlines())


def test_the_sdist_holds_the_repository_and_nothing_else():
    with tarfile.open(built("*.tar.gz")) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    assert names == tracked() | {"PKG-INFO"}


def test_the_wheel_holds_the_package_one_module_and_the_licences():
    assert re.search(r"-manylinux_2_\d+_", built("*.whl").name)
    with zipfile.ZipFile(built("*.whl")) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/")}
        (about,) = {name.partition("/")[0] for name in names if ".dist-info/" in name}
        metadata = message_from_bytes(wheel.read(f"{about}/METADATA"))
        assert (metadata["License-Expression"], metadata.get_all("License-File")) == (
            "Apache-2.0",
            ["LICENSE", "NOTICE"],
        )
        assert all(
            wheel.read(f"{about}/licenses/{name}") == (ROOT / name).read_bytes() for name in ("LICENSE", "NOTICE")
        )
    sources = {name.removeprefix("src/") for name in tracked("src")}
    assert sources <= names
    # A library that auditwheel had copied in would need a notice.
    module, stub = sorted(name for name in names - sources if not name.startswith(about))
    assert re.fullmatch(r"firstfault/_native/_extension\.cpython-.*\.so", module)
    assert stub == "firstfault/_native/_extension.pyi"


def test_an_index_would_accept_them():
    subprocess.run([TOOLS / "twine", "check", "--strict", built("*.tar.gz"), built("*.whl")], check=True)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_cibuildwheel_would_build_a_wheel_for_each_python(machine):
    command = [TOOLS / "cibuildwheel", "--print-build-identifiers", "--platform", "linux", "--archs", machine]
    wanted = [f"cp3{minor}-manylinux_{machine}" for minor in range(10, 16)]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == wanted


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"])
def test_it_installs_in_a_clean_environment_and_finds_a_planted_fault(tmp_path, pattern):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    install = [environment / "bin/pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, built(pattern)], cwd=tmp_path, check=True)

    def firstfault(*arguments):
        return execute([environment / "bin/firstfault", *arguments], cwd=tmp_path, env={"PATH": "/usr/bin:/bin"})

    assert "logarithm" in firstfault("explain", "FF0102").stdout  # with no framework
    subprocess.run([*install, f"torch=={torch.__version__.partition('+')[0]}"], cwd=tmp_path, check=True)
    (tmp_path / "train.py").write_text(PROGRAM)
    result = firstfault("run", "--out", "out", "train.py")
    found = [result.fault[name] for name in ("code", "op", "step", "sample", "confidence")]
    assert (result.status, result.fault["location"]["line"], found) == (3, 9, ["FF0102", "log", 4, 37, "reproduced"])
    assert (result.report["coverage"]["unwatched"], result.report["warnings"]) == ([], [])
    replayed = firstfault("replay", "out")
    assert replayed.status == 3 and "fault[FF0102]" in replayed.stderr
    assert "batch.log()" in firstfault("report", "out", "--format", "html").stdout
    assert firstfault("share", "out").status == 0
