"""Plays the kernel's part for a container with cgroups 2: container.py LIMIT_IN_MIB COMMAND...

Run it as the first process of new PID and mount namespaces. It keeps a control group's files up to date from the real
sizes of the processes, and kills them all together at the limit, or once the file `kill` exists. The page cache fills
whatever room is left, as it does in any job that reads data. It needs no control group of the machine's.
"""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

GROUP, LIMIT = Path("/sys/fs/cgroup"), int(sys.argv[1]) << 20


def used():
    total = 0
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            total += 1024 * int((process / "status").read_text().partition("RssAnon:")[2].split()[0])
    return total


def write(name, text):
    (GROUP / "draft").write_text(f"{text}\n")
    (GROUP / "draft").replace(GROUP / name)


def account(anonymous):
    write("memory.stat", f"anon {anonymous}\nactive_file 0\ninactive_file {LIMIT - anonymous}")


assert os.getpid() == 1
subprocess.run(["mount", "-t", "tmpfs", "cgroup", GROUP], check=True)
write("memory.max", LIMIT), write("memory.current", LIMIT), write("memory.events", "oom_kill 0"), account(0)
program = subprocess.Popen(sys.argv[2:])
while program.poll() is None:
    if (size := used()) >= LIMIT or os.path.exists("kill"):
        sys.exit(137)  # the kernel sends SIGKILL to the rest of the namespace
    account(size)
    time.sleep(0.02)
sys.exit(program.returncode)
