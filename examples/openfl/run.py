"""Runs the federation on this host: `fx plan initialize`, then an aggregator and four collaborators over gRPC."""

import multiprocessing
import os
import sys
from multiprocessing.connection import wait

import openfl.component  # noqa: F401  It is slow to import, and this way all six processes share one import.
from openfl.interface import cli


def fx(command: str) -> multiprocessing.process.BaseProcess:
    def main() -> None:
        sys.argv[:] = ["fx", *command.split()]
        cli.entry()

    process = multiprocessing.get_context("fork").Process(target=main, name=f"fx {command}", daemon=True)
    process.start()
    return process


def run_together(*commands: str) -> None:
    running = {process.sentinel: process for process in map(fx, commands)}
    while running:
        process = running.pop(wait(list(running))[0])
        process.join()
        if process.exitcode:
            sys.exit(f"{process.name} failed")


os.chdir(os.path.dirname(os.path.abspath(__file__)))
os.makedirs("save", exist_ok=True)
run_together("plan initialize")
run_together("aggregator start", *(f"collaborator start -n {name}" for name in ("north", "east", "south", "west")))
