"""Deploys the app in the working directory on loopback, with a home and a run folder for each host."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path


def host(name, *command):
    watched = [sys.executable, "-m", "firstfault", "run", "--out", name, "--grace", "20", "--", *command]
    with open(f"{name}.log", "w") as log:
        home = {"FLWR_HOME": os.path.abspath(f"homes/{name}")}
        return subprocess.Popen(watched, env=os.environ | home, stdout=log, stderr=log)


def wait_for(port):
    while subprocess.Popen.poll(server) is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    sys.exit(Path("server.log").read_text())


server = host("server", "flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", "9091")
wait_for(9091)
sites = [
    host(
        f"site-{number}",
        *("flower-supernode", "--insecure", "--superlink", "127.0.0.1:9091"),
        *("--host", "127.0.0.1", "--port", str(9094 + number)),
        *("--node-config", f"partition-id={number} num-partitions=48"),
    )
    for number in range(2)
]
home = Path(os.environ["FLWR_HOME"])
home.mkdir(exist_ok=True)
(home / "config.toml").write_text(
    '[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:9091"\ninsecure = true\n'
)
subprocess.run(["flwr", "run", ".", "--stream", "--run-config", "trouble='bad-sample'"], check=True)
for process in (*sites, server):
    process.terminate()
for process in (*sites, server):
    process.wait()
