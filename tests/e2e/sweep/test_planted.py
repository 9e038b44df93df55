"""A sweep finds exactly the planted failures: in one go, killed and resumed, in shards, and on Ray."""

import contextlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import offline
from support import FIRSTFAULT, execute, firstfault, line_of, script, started, wait_until

from firstfault._diagnosis.quarantine import listing, ranges

SOURCE = Path(__file__).with_name("planted.py")
PLANTED = runpy.run_path(str(SOURCE))["PLANTED"]
SWEEP = ["sweep", f"{SOURCE}:Readings", "--timeout", "1", "--retries", "1", "--workers", "4", "--format", "json"]


def assert_exactly_planted(result):
    assert result.status == 3, result.stderr
    output = json.loads(result.stdout)
    found = {}
    for cause in output["causes"]:
        found.setdefault(cause["kind"], []).extend(
            sample["record"] for sample in cause["records"] if sample["left_out"]
        )
    assert {kind: sorted(samples) for kind, samples in found.items()} == PLANTED
    assert sum(map(len, PLANTED.values())) == 50
    assert output["checked"] == output["records"] == 100_000
    return output["causes"]


def processes_in(folder):
    found = []
    for process in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found += [process] * folder.samefile(f"/proc/{process}/cwd")
    return found


def test_in_one_go_grouped_by_cause(tmp_path):
    causes = assert_exactly_planted(firstfault(*SWEEP, cwd=tmp_path))

    def at(fragment):
        return f"at {SOURCE}:{line_of(SOURCE, fragment)}"

    # On a busy machine, a healthy sample may time out once.
    samples = {one["record"]: cause | one for cause in causes for one in cause["records"] if one["left_out"]}
    assert {sample["cause"] for sample in samples.values()} == {
        f"SIGSEGV {at('os.abort')}",
        f"SIGABRT {at('os.abort')}",
        f"no answer in 1 s {at('sleep(1000)')}",
        f"ValueError {at('raise ValueError')}",
        "NaN in sample['values']",
        "Inf in sample['values']",
    }
    assert {(sample["frequency"], sample["tries"]) for sample in samples.values()} == {("always", 2)}
    assert samples[PLANTED["raise"][0]]["detail"] == f"sample {PLANTED['raise'][0]} has a negative length"
    assert [path.name for path in tmp_path.iterdir()] == ["quarantine.txt"]


def test_killed_halfway_and_resumed(tmp_path):
    partial = tmp_path / "quarantine.txt.partial"
    with started([*FIRSTFAULT, *SWEEP], cwd=tmp_path, env={"PAUSE_AT": "50000", "TMPDIR": str(tmp_path)}) as sweep:
        wait_until(lambda: partial.exists() and ranges.size(listing.read(partial).checked) >= 50_000)
        assert "another sweep is writing" in firstfault(*SWEEP, cwd=tmp_path).stderr
        sweep.send_signal(signal.SIGKILL)
        sweep.wait()
        wait_until(lambda: not processes_in(tmp_path), timeout=10)
    assert not (tmp_path / "quarantine.txt").exists()
    done = ranges.size(listing.read(partial).checked)
    assert done < 60_000

    refused = firstfault(*SWEEP, "--allow", "inf", cwd=tmp_path)
    assert (refused.status, "--restart discards it" in refused.stderr) == (2, True)
    result = firstfault(*SWEEP, cwd=tmp_path)
    assert f"resuming after {done:,} of 100,000 samples" in result.stderr
    assert_exactly_planted(result)
    assert not partial.exists()


def test_in_shards_that_are_merged(tmp_path):
    for shard in range(3):
        assert json.loads(firstfault(*SWEEP, "--shard", f"{shard}/3", cwd=tmp_path).stdout)["checked"] in (33333, 33334)
    shards = sorted(path.name for path in tmp_path.iterdir())
    assert shards == [f"quarantine.shard-{shard}-of-3.txt" for shard in range(3)]

    short = firstfault("sweep", "--merge", shards[0], shards[2], cwd=tmp_path)
    assert (short.status, "nothing covers samples 33333-66665" in short.stderr) == (2, True)
    unmerged = firstfault("run", "--quarantine", shards[0], SOURCE, cwd=tmp_path)
    assert (unmerged.status, "covers only 33,333 of 100,000" in unmerged.stderr) == (2, True)
    assert_exactly_planted(firstfault("sweep", "--merge", *shards, "--format", "json", cwd=tmp_path))


# Of two machines, one is lost in the middle of the sweep.
CLUSTER = """
    import os, subprocess, sys, time
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    small = {"num_cpus": 1, "object_store_memory": 80_000_000}
    cluster.add_node(include_dashboard=False, **small | {"num_cpus": 0})
    # The sweep itself connects to any node that has the address of the last one.
    doomed = cluster.add_node(node_ip_address="127.0.0.2", **small)
    cluster.add_node(node_ip_address="127.0.0.1", **small)
    sweep = subprocess.Popen([*sys.argv[1:], "--ray", cluster.address])
    while not os.path.exists("quarantine.txt.partial") and sweep.poll() is None:
        time.sleep(0.02)
    cluster.remove_node(doomed, allow_graceful=False)
    os._exit(sweep.wait())
"""


def test_on_a_ray_cluster(tmp_path):
    command = [sys.executable, script(CLUSTER, tmp_path, "cluster.py"), *FIRSTFAULT, *SWEEP]
    assert_exactly_planted(execute(offline.wrapped(command), cwd=tmp_path))
