"""Programs in other PID namespaces and on other hosts, which share only the run's folder with the launcher."""

import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from paths import HELPERS
from srun import apart
from support import FIRSTFAULT, execute, firstfault, line_of, script, started, wait_until

from firstfault._diagnosis.crashes import remote
from firstfault._store import event_log

pytestmark = pytest.mark.usefixtures("survivors")

BONES = Path(__file__).with_name("bones.py")
CALL = line_of(BONES, "reader.read_bone(")
MEASURE = "bones::measure(char, int)"
START = """import ctypes, os, resource, sys, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
from firstfault._runtime import process; log = process.join_run().record("torch"); log.steps = 7
task = int(os.environ.get("SLURM_PROCID", 0))
"""


def srun(hosts):
    return [sys.executable, HELPERS / "srun.py", hosts]


WAYS = {
    "first process": apart("--mount-proc"),
    "outer /proc": [*apart(), "sh", "-c", '"$@"; exit $?', "sh"],
    "another host": srun("node1"),
    "this host": srun("here"),
}


def program(source):
    return START + textwrap.dedent(source)


@pytest.fixture
def launch(tmp_path, reader, survivors):
    def run(way, source, *options, arguments=()):
        command = [*way, sys.executable, script(source, tmp_path), *arguments]
        env = {"READER": reader, "TMPDIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"}
        result = firstfault("run", "--out", "out", *options, "--", *command, cwd=tmp_path, env=env)
        wait_until(lambda: survivors() == [daemon.pid], 15)
        assert not result.report["coverage"]["unwatched"], [path.read_text() for path in tmp_path.rglob("internal-*")]
        return result

    with started(srun("--daemon"), cwd=tmp_path) as daemon:
        daemon.stdout.readline()
        yield run


def bones(launch, way, *options, **settings):
    return launch(way, BONES, *options, arguments=[json.dumps(settings)])


def blamed(fault):
    return fault["sample"], fault["data_file"] and os.path.basename(fault["data_file"]), fault["location"]["line"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("before", ["", "import faulthandler; faulthandler.enable()\n"], ids=["fatal", "chained"])
def test_a_crash_has_its_signal_and_both_stacks(launch, tmp_path, reader, way, before):
    (tmp_path / "bone").write_text("s")
    source = before + program(f"ctypes.CDLL({reader!r}).read_bone(b'bone', 0)")
    result = launch(WAYS[way], source)
    fault = result.fault
    assert (result.status, fault["code"], fault["signal"], fault["step"]) == (3, "FF0901", "SIGSEGV", 7)
    assert (fault["native_function"], fault["location"]["line"]) == (MEASURE, line_of(source, "read_bone"))
    assert (fault["namespace"] is None, result.report["stopped_by"]) == (way == "this host", None)
    assert ("on node1) got SIGSEGV" in result.stderr) == (way == "another host")


@pytest.mark.parametrize("way", ["first process", "outer /proc", "another host"])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_sample_is_tested(launch, way, workers):
    result = bones(launch, WAYS[way], bad={"5": "s"}, loader={"num_workers": workers})
    assert (result.status, result.fault["confidence"], result.fault["native_function"]) == (3, "reproduced", MEASURE)
    assert blamed(result.fault) == (5, "05.bone", CALL)


def test_workers_that_die_on_another_host_are_replaced(launch):
    result = bones(launch, srun("node1"), "--on-fault", "skip", bad={"2": "s", "7": "k"}, loader={"num_workers": 2})
    rest = [index for index in range(24) if index not in (2, 7)]
    assert (result.status, result.stdout) == (0, f"0 {rest}\n1 {rest}\n")
    assert {skip["sample"]: skip["signal"] for skip in result.report["skips"]} == {2: "SIGSEGV", 7: "SIGKILL"}


def test_a_kill_that_takes_the_monitor_too(launch):
    result = bones(launch, srun("node1"), bad={"13": "k"}, pause=0.05)
    fault = result.fault
    assert (result.status, fault["code"], fault["host"], fault["step"]) == (3, "FF0902", "node1", 3)
    assert (fault["sample"], fault["context"]) == (None, {"epoch": 0})
    assert fault["sample_test"].startswith("13, as the sampler counts, was being loaded. It was not tested")
    assert fault["memory"]["history"][-1]["bytes"] > 50e6 and "nothing shows that it ran out" in fault["cause"]


@pytest.mark.parametrize("way", ["outer /proc", "another host"])
def test_a_worker_that_hangs(launch, way):
    result = bones(launch, WAYS[way], "--hang-after", "4", bad={"6": "h"}, loader={"num_workers": 2})
    assert (result.status, result.fault["kind"], result.fault["native_function"]) == (3, "hang", MEASURE)
    assert blamed(result.fault) == (6, "06.bone", CALL)


@pytest.mark.parametrize("hosts", ["node1,node2,node3", "here,node2,node3", "node1,here,node3"])
def test_a_hang_names_the_host_that_the_others_wait_for(launch, hosts):
    source = program("""
        import multiprocessing, threading
        threading.Event().wait() if task == 1 else None
        reader, writer = multiprocessing.Pipe()
        reader.recv()
    """)
    result = launch(srun(hosts), source, "--hang-after", "2")
    fault = result.fault
    assert (result.status, fault["code"], fault["host"] or "here") == (3, "FF0904", hosts.split(",")[1])
    assert fault["location"]["line"] == line_of(source, "Event()") and "the others wait for it" in fault["cause"]
    assert [process["state"] for process in fault["processes"]] == ["busy or blocked", "waiting", "waiting"]


@pytest.mark.parametrize("hosts", ["node1,node2", "node1,here"])
def test_progress_on_one_host_is_no_hang_on_another(launch, hosts):
    source = program("""
        for _ in range(60):
            log.calls += task == 0
            time.sleep(0.1)
    """)
    result = launch(srun(hosts), source, "--hang-after", "3")
    assert (result.status, result.report["verdict"], result.report["coverage"]["processes"]) == (0, "healthy", 2)


RANKS = """
    import datetime, os, time, torch, torch.distributed as dist
    rank = int(os.environ["SLURM_PROCID"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    group = dist.new_group(timeout=datetime.timedelta(seconds=TIMEOUT))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        is_mine = (rank, step) == (1, 3)
        MISHAP
        optimizer.zero_grad()
        model(torch.ones(4, 2)).mul(0).add(1 - 2 * is_mine).log().sum().backward()
        optimizer.step()
"""


def test_a_collective_that_times_out_names_the_rank_on_the_other_host(launch):
    source = RANKS.replace("TIMEOUT", "6").replace("MISHAP", "time.sleep(600 * is_mine)")
    fault = launch(srun("node1,node2"), source, "--grace", "1").fault
    assert (fault["code"], fault["rank"], fault["host"]) == ("FF0904", 1, "node2")
    assert fault["location"]["line"] == line_of(source, "sleep")


def test_a_rank_that_is_aborted_as_it_waits_for_the_other_host_is_not_blamed(launch):
    watchdog = "(rank, step) == (0, 3) and __import__('threading').Timer(2, os.abort).start()"
    source = RANKS.replace("TIMEOUT", "600").replace("MISHAP", f"{watchdog}; time.sleep(600 * is_mine)")
    fault = launch(srun("node1,node2"), source, "--grace", "1").fault
    assert (fault["code"], fault["rank"], fault["host"]) == ("FF0904", 1, "node2")
    assert fault["cause"].startswith("Rank 0 was aborted while it waited")


def test_ranks_with_one_pid_give_one_fault(launch):
    source = RANKS.replace("TIMEOUT", "60").replace("MISHAP", "").replace(".log()", ".sqrt()")
    result = launch(srun("node1,node2"), source, "--on-fault", "skip")
    (skip,) = result.report["skips"][:1]
    assert (skip["op"], skip["rank"], skip["host"]) == ("sqrt", 1, "node2")
    assert len(result.report["skips"]) == 1


def test_processes_with_one_pid_keep_their_files_apart(launch, tmp_path):
    source = """
        import os, torch
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(9):
            model(torch.ones(4, 2)).mul(0).add(2.5 + int(os.environ["SLURM_PROCID"]) - step).sqrt().sum().backward()
            optimizer.step()
    """
    report = launch(srun("node1,node1"), source, "--grace", "60").report
    logs, _ = event_log.load_all(str(tmp_path / "out/attempt-1"))
    assert [(log.pid, log.events[1]["host"]) for log in logs] == [(2, "node1")] * 2
    assert len({log.namespace for log in logs}) == len({entry["namespace"] for entry in report["history"]}) == 2
    assert len({saved["path"] for saved in report["saved"]}) == 4
    replayed = firstfault("replay", "out", cwd=tmp_path)
    assert f"at step {report['fault']['step']}" in replayed.stdout + replayed.stderr


@pytest.mark.parametrize("status", [0, 1])
def test_the_crash_of_a_child_is_the_fault_only_if_the_program_fails(launch, status):
    result = launch(srun("node1"), program(f"os.fork() or os.abort(); os.wait(); sys.exit({status})"))
    if status:
        assert (result.status, result.fault["signal"], result.fault["host"]) == (3, "SIGABRT", "node1")
    else:
        assert (result.status, result.report["fault"], result.report["warnings"][0]["code"]) == (0, None, "FF0906")


@pytest.mark.parametrize("ending", ["sys.exit(1)", "os._exit(1)", "os.kill(os.getpid(), 15)"])
def test_a_plain_failure_is_no_crash(launch, ending):
    assert launch(srun("node1"), program(f"time.sleep(1); {ending}")).report["verdict"] == "error"


@pytest.mark.parametrize("hosts", ["node1,node2", "here,here"])
def test_tasks_that_are_killed_because_one_has_failed_are_not_blamed(launch, hosts):
    source = program("time.sleep(600 if task else 3); raise KeyError")
    report = launch(["env", "SLURM_KILL_BAD_EXIT=1", *srun(hosts)], source).report
    assert (report["run"]["status"], report["verdict"]) == (137, "error")


def test_a_kill_soon_after_an_earlier_step_has_ended(launch):
    way = ["sh", "-c", '"$@" first; "$@"; exit $?', "sh", *srun("node1")]
    assert launch(way, program("sys.argv[1:] or os.kill(os.getpid(), 9)")).fault["code"] == "FF0902"


def test_a_crash_whose_monitor_was_killed(launch):
    source = program("""
        from firstfault._base import crash_log
        os.kill(int(open(f"{crash_log.folder}/monitor").read().split()[0]), 9)
        ctypes.string_at(8)
    """)
    fault = launch(WAYS["first process"], source).fault
    assert (fault["signal"], fault["location"]["line"]) == ("SIGSEGV", line_of(source, "string_at"))
    assert (fault["step"], fault["native_stack"]) == (7, [])


def test_a_child_that_is_forked_into_a_namespace(launch):
    source = program("""
        assert ctypes.CDLL(None).unshare(0x20000000) == 0  # CLONE_NEWPID
        os.fork() or ctypes.string_at(8)
        sys.exit(os.wait()[1] != 0)
    """)
    fault = launch([*apart()[:-3], "--"], source).fault
    assert (fault["signal"], fault["pid"], fault["location"]["line"]) == ("SIGSEGV", 1, line_of(source, "string_at"))


def test_a_stall_on_another_host_warns(launch, tmp_path):
    source = program("time.sleep(5)")
    impatient = "from firstfault._diagnosis.crashes import stalls; stalls.LEAST_WARNING_SECONDS = 2"
    command = [*srun("node1"), sys.executable, script(source, tmp_path)]
    launcher = [sys.executable, "-c", f"{impatient}; import firstfault.__main__", "run", "--out", "out", "--"]
    (warning,) = execute([*launcher, *command], cwd=tmp_path).report["warnings"]
    assert (warning["code"], warning["step"], warning["location"]["line"]) == ("FF0905", 7, line_of(source, "sleep"))


def test_a_monitor_that_has_gone_silent_holds_up_nothing(tmp_path, monkeypatch):
    (tmp_path / "live-a-b").mkdir()
    (tmp_path / "monitor-a-b.json").write_text('{"paused": true, "programs": 1, "beat": 1}')
    monitors = remote.RemoteMonitors(str(tmp_path))
    monitors.update()
    assert monitors.total("paused") == monitors.total("programs") == 1
    monkeypatch.setattr(remote, "SILENT_SECONDS", 0)
    monitors.update()
    assert monitors.total("paused") == monitors.total("programs") == 0


@pytest.mark.parametrize("way", ["first process", "outer /proc", "another host"])
def test_a_healthy_program_notices_nothing(launch, tmp_path, way):
    source = "import signal; signal.signal(signal.SIGCHLD, lambda *_: print('SIGCHLD'))\n" + program("""
        time.sleep(1)
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no child")
    """)
    result = launch(WAYS[way], source)
    assert (result.status, result.stdout, result.report["verdict"]) == (0, "no child\n", "healthy")
    # The monitor died with its namespace. The launcher clears up after it only where that cannot harm.
    assert len(list(tmp_path.glob("out/*/live*/*.box"))) == (way == "another host")


@pytest.mark.parametrize("way", [WAYS["first process"], []], ids=["first process", "subreaper"])
def test_a_program_that_adopts_orphans_finds_no_copy_among_its_children(launch, way):
    source = program("""
        from firstfault import _native
        from firstfault._base import linux
        linux.adopt_orphans() if os.getpid() > 1 else None
        for _ in range(50):
            if _native.copy_aside(sys.maxsize) == 0:
                os._exit(0)
            time.sleep(0.02)
        print(len(linux.descendants(os.getpid())) < 10)
        try:
            os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            print("no child")
    """)
    assert launch(way, source).stdout == "True\nno child\n"


def test_the_launcher_maps_no_file_of_another_host(launch, tmp_path, survivors):
    command = [*srun("node1"), sys.executable, script(program("time.sleep(600)"), tmp_path)]
    with started([*FIRSTFAULT, "run", "--out", "out", "--", *command], cwd=tmp_path) as launcher:
        (history,) = wait_until(lambda: list(tmp_path.glob("out/*/memory-*.jsonl")))
        wait_until(lambda: history.read_text().count("\n") > 2)
        assert str(tmp_path) not in Path(f"/proc/{launcher.pid}/maps").read_text()
    wait_until(lambda: len(survivors()) == 1)  # only the daemon ends the task, so it must not be killed first


def test_a_crash_after_the_monitor_has_left(launch):
    way = [*srun("node1"), "sh", "-c", '"$@" first; until ! ls -d out/*/live-*; do sleep 0.2; done; "$@"', "sh"]
    assert launch(way, program("sys.argv[1:] or os.abort()")).fault["signal"] == "SIGABRT"


@pytest.mark.parametrize("way", ["another host", "this host"])
def test_a_checkpoint_that_is_being_saved_after_a_fault_is_waited_for(launch, way):
    source = program("""
        from firstfault.extending import Finding
        try:
            process.join_run().fault(Finding("FF0403", "nan", "why", "how", "observed"))
        finally:
            with open("checkpoint", "wb", 0) as file:
                for _ in range(50):
                    file.write(bytes(200_000)), time.sleep(0.1)
            print("saved")
    """)
    result = launch(WAYS[way], source, "--grace", "2")
    assert (result.status, result.stdout) == (3, "saved\n")


def test_a_launcher_whose_proc_is_an_outer_namespaces(tmp_path):
    source = program("time.sleep(600)")
    command = [*apart(), *FIRSTFAULT, "run", "--out", "out", "--hang-after", "1.5", script(source, tmp_path)]
    fault = execute(command, cwd=tmp_path, timeout=60).fault
    assert (fault["code"], fault["location"]["line"]) == ("FF0904", line_of(source, "sleep"))
