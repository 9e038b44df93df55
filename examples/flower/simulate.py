"""Runs the app from Python, with settings as in pyproject.toml: python simulate.py trouble=nan clients=48"""

import sys
from pathlib import Path

import tomllib
from digits import client_app, server_app
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation

config = tomllib.loads(Path(__file__).with_name("pyproject.toml").read_text())["tool"]["flwr"]["app"]["config"]
for name, _, value in (argument.partition("=") for argument in sys.argv[1:]):
    config[name] = value if name == "trouble" else tomllib.loads(f"value = {value}")["value"]

server = ServerApp()
server.main()(lambda grid, context: server_app.serve(grid, config))
workers = {"init_args": {"num_cpus": 2}, "client_resources": {"num_cpus": 1 if "slow" in config["trouble"] else 2}}
run_simulation(server, client_app.app, config["clients"], backend_config=workers)
