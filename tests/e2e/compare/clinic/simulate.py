"""`flwr run` gives its server 30 s to start, which a busy machine can miss. This way of starting has no such limit."""

from clinic import client_app, server_app
from flwr.simulation import run_simulation

workers = {"init_args": {"num_cpus": 1}, "client_resources": {"num_cpus": 1}}
run_simulation(server_app.app, client_app.app, 1, backend_config=workers)
