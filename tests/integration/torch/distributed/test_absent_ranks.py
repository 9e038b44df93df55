"""Collectives that never finish: the rank that stayed away is named, and never the one that waited."""

import json
import os
import pickle
import subprocess
import time
from pathlib import Path

import pytest
import support

from firstfault._diagnosis.crashes import flight_recorder

PROGRAM = Path(__file__).with_name("meeting.py")
STUCK = support.line_of(PROGRAM, "# stuck")
ON_DEVICE = support.line_of(PROGRAM, "# waits for the device")
BACKWARD = support.line_of(PROGRAM, ".backward()")
RECORDER = {"on": {}, "off": {"TORCH_FR_BUFFER_SIZE": "0"}}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-pthread", PROGRAM.with_name("watchdog.cpp"), "-o", library], check=True
    )
    return library


@pytest.fixture
def environment(driver, tmp_path):
    return {"GLOO_SOCKET_IFNAME": "lo", "DRIVER": str(driver), "TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "trace_")}


@pytest.fixture
def run(environment, tmp_path):
    def run(*options, recorder="on", **program):
        env = environment | RECORDER[recorder]
        result = support.run(PROGRAM, *options, cwd=tmp_path, args=[json.dumps(program)], env=env)
        assert result.report["coverage"]["unwatched"] == [], result.stderr
        return result

    return run


def blame(fault):
    return fault["code"], fault["rank"], fault["ranks"], fault["location"] and fault["location"]["line"]


@pytest.mark.parametrize("recorder", RECORDER)
@pytest.mark.parametrize("ending", ["abort", "timeout"])
def test_the_rank_that_a_watchdog_aborts_is_not_blamed(run, ending, recorder):
    result = run(troubles={0: ending, 1: "stuck"}, recorder=recorder)
    fault = result.fault
    assert (result.status, fault["step"], blame(fault)) == (3, 3, ("FF0904", 1, [1], STUCK)), result.stderr
    assert "rank 1 never came" in fault["cause"]
    assert ("(all_reduce of size 3), in which rank 0 waited" in fault["cause"]) == (recorder == "on")


@pytest.mark.parametrize("recorder", RECORDER)
def test_a_rank_that_waits_for_its_device_is_not_taken_for_stuck(run, recorder):
    result = run("--hang-after", "6", world=3, troubles={0: "device", 1: "device", 2: "stuck"}, recorder=recorder)
    assert blame(result.fault) == ("FF0904", 2, [2], STUCK), result.stderr


def test_a_rank_that_waits_for_its_worker_is_absent_too(run):
    fault = run(troubles={0: "timeout", 1: "loader"}).fault
    assert (*blame(fault), fault["phase"]) == ("FF0904", 1, [1], support.line_of(PROGRAM, "# in a worker"), "input")


def test_only_the_recorder_tells_a_hung_kernel_from_a_wait_for_a_collective(run):
    assert blame(run(troubles={0: "timeout", 1: "kernel"}).fault) == ("FF0904", 1, [1], ON_DEVICE)


def test_without_it_neither_rank_is_blamed(run):
    assert blame(run(troubles={0: "timeout", 1: "kernel"}, recorder="off").fault) == ("FF0907", None, [], ON_DEVICE)


@pytest.mark.parametrize(
    "program", [{"troubles": {0: "cuda", 1: "stuck"}}, {"troubles": {0: "abort"}, "epochs": 999, "pace": 0.02}]
)
def test_a_ranks_own_crash_on_another_thread_stays_its_own(run, program):
    fault = run(**program).fault
    assert (fault["code"], fault["rank"], fault["signal"]) == ("FF0901", 0, "SIGABRT")


@pytest.mark.parametrize(
    ("options", "program", "counts"),
    [
        ([], {"timeout": 3, "barrier": "other"}, "6 batches, and rank 0 had at least 7"),
        ([], {"timeout": 3, "barrier": "other", "recorder": "off"}, "6 batches, and rank 0 had at least 7"),
        ([], {"timeout": 3, "barrier": "same"}, "6 batches, and rank 0 had at least 7"),
        ([], {}, "6 batches, and rank 0 had at least 7"),
        ([], {"epochs": 3}, "18 batches in 3 passes, and rank 0 had at least 19"),
        (["--hang-after", "6"], {"barrier": "other"}, "6 batches, and rank 0 had at least 7"),
    ],
    ids=["timeout", "no-recorder", "one-group", "closed", "drifting", "hang"],
)
def test_different_numbers_of_batches(run, options, program, counts):
    result = run(*options, batches=[7, 6], **program)
    assert (result.status, blame(result.fault)) == (3, ("FF0907", 1, [1], BACKWARD)), result.stderr
    assert f"different numbers of batches: rank 1 ran out after {counts}" in result.fault["cause"]


@pytest.mark.parametrize(
    ("trouble", "text"), [("barrier", "of process group 2 (barrier)"), ("reduce", "(all_reduce of size 4,000)")]
)
def test_ranks_in_different_collectives_are_not_blamed(run, trouble, text):
    fault = run(troubles={1: trouble}, timeout=3, barrier="other", epochs=2, at=8).fault
    assert (fault["code"], fault["rank"], fault["ranks"]) == ("FF0907", None, [])
    assert text in fault["cause"]
    assert "(all_reduce of size 3)" in fault["cause"]


@pytest.mark.parametrize("program", [{"batches": [8, 5], "join": True}, {"troubles": {1: "slow"}}])
def test_a_join_and_a_slow_rank_are_healthy(run, program):
    result = run("--hang-after", "30", epochs=2, barrier="other", **program)
    assert (result.status, result.report["verdict"], result.report["warnings"]) == (0, "healthy", []), result.stderr


def test_uneven_batches_under_a_join_are_not_blamed_for_a_later_mismatch(run):
    fault = run(batches=[8, 5], join=True, troubles={1: "barrier"}, at="end", barrier="same", timeout=3).fault
    assert (fault["code"], fault["rank"], "batches" in fault["cause"]) == ("FF0907", None, False)


@pytest.fixture
def on_two_hosts(environment, tmp_path):
    """Gives each rank a launcher of its own, which sees no other. The second is ended when the first has."""

    def on_two_hosts(*options, **program):
        def command(rank):
            arguments = json.dumps({**program, "ranks": [rank]})
            return [*support.FIRSTFAULT, "run", "--out", f"host{rank}", *options, PROGRAM, arguments]

        with support.started(command(1), cwd=tmp_path, env=environment) as second:
            support.execute(command(0), cwd=tmp_path, env=environment)
            if not options:
                second.terminate()
            second.wait(timeout=60)  # its rank may outlive it, where SIGINT is ignored
        merged = support.firstfault("report", "host0", "host1", "--format", "json", cwd=tmp_path)
        return support.read_report(tmp_path / "host0"), json.loads(merged.stdout)

    return on_two_hosts


def test_a_rank_on_another_host_is_named_from_its_dump(on_two_hosts):
    own, merged = on_two_hosts(troubles={0: "timeout", 1: "dump"})
    assert blame(own["fault"]) == blame(merged["fault"]) == ("FF0907", 1, [1], ON_DEVICE)
    assert "Rank 1 never came to collective" in own["fault"]["cause"]


def test_with_no_dump_its_folder_is_asked_for(on_two_hosts):
    own, merged = on_two_hosts(troubles={0: "timeout", 1: "stuck"})
    assert (own["fault"], own["warnings"][0]["code"]) == (None, "FF0908")
    assert (merged["fault"]["code"], merged["fault"]["rank"]) == ("FF0907", 1)


def test_its_line_comes_from_the_stall_that_its_host_saw(on_two_hosts):
    _, merged = on_two_hosts(troubles={1: "stuck"}, timeout=40, at=5)
    assert blame(merged["fault"]) == ("FF0904", 1, [1], STUCK)


def test_batches_are_compared_across_hosts(on_two_hosts):
    own, merged = on_two_hosts("--hang-after", "15", batches=[7, 6], barrier="other")
    assert own["fault"]["rank"] in (None, 1)
    assert blame(merged["fault"]) == ("FF0907", 1, [1], BACKWARD)
    assert "rank 1 ran out after 6 batches" in merged["fault"]["cause"]


def entry(number, op="nccl:all_reduce", **fields):
    known = {"process_group": ("0", "default_pg"), "collective_seq_id": number, "profiling_name": op}
    return known | {"input_sizes": [[2, 3]], "time_created_ns": 2e9, "state": "completed", "retired": True} | fields


def test_a_dump_of_nccl_gives_the_first_collective_that_did_not_finish(tmp_path):
    waiting = {"state": "scheduled", "retired": False}
    entries = [entry(99, time_created_ns=0), entry(1), entry(1, "nccl:send 0->1", is_p2p=True)]
    entries += [entry(2, "nccl:all_reduce_barrier", **waiting), *(entry(number, **waiting) for number in range(3, 9))]
    (tmp_path / "trace_1").write_bytes(pickle.dumps({"entries": entries, "pg_config": {"0": {"ranks": "[0, 1]"}}}))
    summary = flight_recorder.read_file([tmp_path / "none_", tmp_path / "trace_"], 1, 0, 1)
    (group,) = summary["groups"].values()
    recent = [[1, "all_reduce of size 6"], [2, "all_reduce_barrier"]]
    assert (summary["unfinished"], group) == (True, {"name": "", "last": 8, "unfinished": 2, "recent": recent})
    assert flight_recorder.read_file([tmp_path / "trace_"], 1, time.time() + 1, 1) is None, "an earlier run's"


def test_a_dump_runs_no_code_and_may_be_damaged(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    sound = pickle.dumps({"entries": [entry(1)]})
    assert flight_recorder.summarize([sound], 1)
    for data in (pickle.dumps({"entries": [entry(1)], "x": Call()}), sound[:-9], pickle.dumps([1]), b""):
        assert flight_recorder.summarize([data], 1) is None
    assert not (tmp_path / "made").exists()


BYSTANDER = """
    import datetime, os, shutil, socket, sys, time, torch, torch.distributed as dist

    def train(rank):
        dist.init_process_group("gloo", f"file://{os.path.abspath('store')}", rank=rank, world_size=3)
        pair = dist.new_group([0, 1], timeout=datetime.timedelta(seconds=60))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        if sys.argv[1] == "copy":
            return shutil.copytree(sys.argv[2], f"../copy-{rank}") if rank == 0 else None
        if rank == 2:
            time.sleep(600)  # it evaluates, and nobody waits for it
        dist.recv(torch.ones(1), 1 - rank, group=pair)

    import torch._dynamo
    socket.setdefaulttimeout(0.01)
    torch.multiprocessing.start_processes(train, nprocs=3, start_method="fork")
"""


def test_a_rank_outside_a_group_that_waits_for_itself_is_not_blamed(environment, tmp_path):
    fault = support.run(BYSTANDER, "--hang-after", "6", cwd=tmp_path, args=["wait"], env=environment).fault
    assert (fault["rank"], fault["ranks"]) == (None, [])
    assert "ranks 0, 1 waited, either for each other" in fault["cause"].lower()


@pytest.mark.parametrize("options", [[], ["--private"]])
def test_a_healthy_run_may_copy_its_folder_and_gets_its_report(environment, tmp_path, options):
    (work := tmp_path / "work").mkdir()
    env = environment | {"FIRSTFAULT_DEBUG": ""}  # as a user runs it
    result = support.run(BYSTANDER, *options, cwd=work, args=["copy", "."], env=env)
    assert (result.status, "healthy" in result.stderr, "failed" in result.stderr) == (0, True, False), result.stderr
