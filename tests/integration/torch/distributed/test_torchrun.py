"""Ranks that torchrun starts, on one host and on two."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import offline
import pytest
import support

PROGRAM = Path(__file__).with_name("train.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
pytestmark = pytest.mark.skipif(not offline.is_available(), reason="needs a network namespace, for ports of its own")


def launch(trouble, folder, *options):
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", str(PROGRAM), trouble]
    command = [*support.FIRSTFAULT, "run", "--out", "out", *options, "--", *torchrun]
    return support.execute(offline.wrapped(command), cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=400)


def line(fault):
    return PROGRAM.read_text().splitlines()[fault["location"]["line"] - 1].strip()


def test_a_healthy_run(tmp_path):
    result = launch("none", tmp_path)
    assert (result.status, result.report["verdict"], result.report["warnings"]) == (0, "healthy", []), result.stderr
    assert result.report["coverage"]["processes"] == result.stdout.count("final") == 2


def test_a_nan_is_reported_once(tmp_path):
    result = launch("nan", tmp_path)
    assert (result.status, result.fault["rank"], result.fault["op"], result.fault["step"]) == (3, 1, "sqrt", 3)
    assert (result.report["stopped_by"], result.stderr.count("fault[FF")) == (None, 1)


@pytest.mark.parametrize(
    ("trouble", "options", "code", "text"),
    [
        ("kill", [], "FF0902", None),
        ("segfault", [], "FF0901", "string_at"),
        ("stuck", ["--hang-after", "10"], "FF0904", "time.sleep"),
        ("late", [], "FF0904", "time.sleep"),
        ("leave", [], "FF0907", "backward"),
    ],
)
def test_a_rank_that_dies_or_never_reaches_a_collective_is_named(tmp_path, trouble, options, code, text):
    result = launch(trouble, tmp_path, *options)
    fault = result.fault
    assert (result.status, fault["code"], fault["rank"], fault["step"]) == (3, code, 1, 3), result.stderr
    assert "ank 1" in fault["cause"]
    assert text is None or text in line(fault)


def test_an_exception_of_the_programs_own_is_no_fault_but_its_rank_is_named(tmp_path):
    result = launch("raise", tmp_path)
    assert (result.status, result.report["verdict"]) == (1, "error")
    (warning,) = result.report["warnings"]
    assert warning["message"].startswith("Rank 1 raised KeyError")
    assert "raise KeyError" in line(warning)


# The outer namespace is host a. Host b's is joined to it by a pair of virtual interfaces.
TWO_HOSTS = """
set -e
unshare --net sleep 900 & b=$!
while [ "$(readlink /proc/$b/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
ip link add wire type veth peer name wire netns $b
ip address add 10.7.0.1/24 dev wire && ip link set wire up
nsenter -t $b -n sh -c 'ip address add 10.7.0.2/24 dev wire && ip link set wire up && ip link set lo up'
set +e
(nsenter -t $b -n {b}; echo $? > b.status) & second=$!
{a}; echo $? > a.status
wait $second
"""


def on_two_hosts(trouble, folder):
    def host(name, rank):
        torchrun = [*TORCHRUN, "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.7.0.1", str(PROGRAM), trouble]
        return shlex.join([*support.FIRSTFAULT, "run", "--out", name, "--", *torchrun])

    script = TWO_HOSTS.format(a=host("a", 0), b=host("b", 1))
    env = {"GLOO_SOCKET_IFNAME": "wire", "PATH": os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])}
    result = support.execute(offline.wrapped(["sh", "-c", script]), cwd=folder, env=env, timeout=400)
    merged = support.firstfault("report", "a", "b", "--format", "json", cwd=folder)
    assert merged.status == 0, result.stderr + merged.stderr
    statuses = [int(Path(folder, f"{name}.status").read_text()) for name in "ab"]
    return statuses, [support.read_report(folder / name) for name in "ab"], json.loads(merged.stdout)


needs_ip = pytest.mark.skipif(not shutil.which("ip", path="/usr/sbin:/sbin:/usr/bin:/bin"), reason="needs iproute2")


@needs_ip
def test_each_host_has_the_answer_and_so_has_the_merged_report(tmp_path):
    statuses, reports, merged = on_two_hosts("nan", tmp_path)
    assert statuses == [3, 3]
    for report in (*reports, merged):
        assert (report["fault"]["rank"], report["fault"]["op"], report["stopped_by"]) == (1, "sqrt", None)
    assert (len(merged["hosts"]), merged["coverage"]["processes"]) == (2, 2)


@needs_ip
def test_a_rank_that_left_on_another_host_is_named_only_with_that_hosts_folder(tmp_path):
    _, (waiting, leaving), merged = on_two_hosts("leave", tmp_path)
    assert (waiting["verdict"], leaving["fault"]) == ("error", None)
    assert "give `report` every host's folder" in waiting["warnings"][0]["message"]
    assert (merged["fault"]["code"], merged["fault"]["rank"], merged["stopped"]) == ("FF0907", 1, True)
