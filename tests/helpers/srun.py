"""Starts a command as Slurm does: from a daemon outside the caller's process tree, which shares only its folder.

    srun.py --daemon                 serves the working folder
    srun.py HOST,HOST COMMAND...     runs one task on each host

A host has a name and a PID namespace of its own, except `here`. Whatever a task leaves behind dies with it. With
SLURM_KILL_BAD_EXIT set, so do the other tasks if it fails.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys

SOCKET = "slurm.socket"
STEP = """import socket, subprocess, sys
socket.sethostname(sys.argv[1])
status = subprocess.call(sys.argv[2:])
sys.exit(128 - status if status < 0 else status)"""


def apart(*options):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *user, "--pid", "--fork", "--kill-child", *options]


def run_step(caller):
    _, (stdout, stderr), _, _ = socket.recv_fds(caller, 1, 2)
    hosts, command, environment = json.loads(caller.makefile().readline())
    tasks = []
    for rank, host in enumerate(hosts):
        step = [] if host == "here" else [*apart("--uts", "--mount-proc"), sys.executable, "-I", "-c", STEP, host]
        options = {"env": {**environment, "SLURM_PROCID": str(rank)}, "stdout": stdout, "stderr": stderr}
        tasks.append(subprocess.Popen([*step, *command], start_new_session=True, **options))
    os.close(stdout), os.close(stderr)
    while any(task.poll() is None for task in tasks) and not select.select([caller], [], [], 0.02)[0]:
        if "SLURM_KILL_BAD_EXIT" in environment and any(task.poll() for task in tasks):
            break
    for task in tasks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(task.pid, signal.SIGKILL)
    status = max(128 - code if (code := task.wait()) < 0 else code for task in tasks)
    with contextlib.suppress(OSError):
        caller.sendall(bytes([status]))


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as channel:
        if sys.argv[1] == "--daemon":
            channel.bind(SOCKET)
            channel.listen()
            print("ready", flush=True)
            while True:
                with channel.accept()[0] as connection:
                    run_step(connection)
        channel.connect(SOCKET)
        socket.send_fds(channel, [b"!"], [1, 2])
        channel.sendall(json.dumps([sys.argv[1].split(","), sys.argv[2:], dict(os.environ)]).encode() + b"\n")
        sys.exit(channel.recv(1)[0])
