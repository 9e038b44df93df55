"""What is Linux's own stays in a few places, and another system is told so before anything is compiled."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from paths import ROOT
from support import execute

CMAKE = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"


def holding(pattern, *globs):
    paths = [path for pattern in globs for path in ROOT.glob(pattern) if path.is_file()]
    return {str(path.relative_to(ROOT)) for path in paths if re.search(pattern, path.read_text(encoding="utf-8"))}


def test_one_python_module_reads_proc_and_calls_prctl():
    assert holding(r'"/proc(/[\w{]|")|/sys/fs/|\.prctl\(', "src/**/*.py") == {"src/firstfault/_base/linux.py"}


def test_the_engines_analysis_and_the_bindings_need_nothing_of_linux():
    headers = r"#include <(linux/|sys/(prctl|syscall|signalfd|epoll|auxv)\.h|(elf|link|ucontext)\.h)"
    found = holding(headers + r'|"/proc', "engine/src/**/*", "engine/include/**/*", "bindings/**/*")
    parts = {Path(path).parts[2] if path.startswith("engine/src/") else path for path in found}
    assert parts == {"crash", "event_log", "imports.cpp", "isolation", "supervise", "sweep", "trap"}


@pytest.mark.parametrize(("folder", "system"), [(".", "Darwin"), (".", "Windows"), ("engine", "FreeBSD")])
def test_another_system_gets_one_clear_error(tmp_path, folder, system):
    result = execute([CMAKE, "-S", ROOT / folder, "-B", tmp_path, f"-DCMAKE_SYSTEM_NAME={system}"], cwd=tmp_path)
    said = " ".join(result.stderr.split())
    assert (result.status, said.count("CMake Error")) == (1, 1)
    assert f"firstfault runs only on Linux, and this is {system}. Install it in a Linux container" in said
