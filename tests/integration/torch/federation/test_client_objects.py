"""Clients that are objects in a list or a dictionary. Client 3 has a bad sample from round 1 on, in its batch 2."""

import runpy
import textwrap

import pytest
from support import script
from watched import fault_of

PROGRAM = """
import random
import torch
from torch import nn
N = NUM_CLIENTS = 5
class Client:
    def __init__(self, number):
        self.number, self.model = number, nn.Linear(4, 1)
        self.data = [(torch.rand(4, 4) + 1, torch.rand(4, 1)) for _ in range(3)]
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
    def train(self, round):
        for i, (x, y) in enumerate(self.data):
            self.learn(x - 9 * (self.number == 3 and round >= 1 and i == 2), y)
    def learn(self, x, y):
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(x.log()), y).backward()
        self.optimizer.step()
clients = [Client(number) for number in range(N)]
{before}
for round in range(3):
{body}
"""
SERVER = """
class Server:
    def __init__(self, clients):
        self.clients = clients
    def run(self, round):
        for k in [4, 3]:
            self.clients[k].train(round)
server = Server(clients)
"""
HELPER = "def run_round(clients, round):\n    for i in range(3):\n        clients[i].train(round)"
BY_NAME = "clients = {f'site-{c.number}': c for c in clients}"
NAMED = {
    "index": ("for i in range(N):\n    clients[i].train(round)", "", "3"),
    "counted": ("for i in range(NUM_CLIENTS):\n    clients[i].train(round)", "", "3"),
    "subset": ("chosen = [4, 3, 1]\nfor i in chosen:\n    clients[i].train(round)", "", "3"),
    "range of the round": ("for i in range(2 * round, 2 * round + 2):\n    clients[i].train(round)", "", "3"),
    "alias": ("for i in (1, 3):\n    one = clients[i]\n    one.train(round)", "", "3"),
    "one line": ("for i in range(N): clients[i].train(round)", "", "3"),
    "comprehension": ("updates = [clients[i].train(round) for i in (4, 3)]", "", "3"),
    "enumerated": ("for i, one in enumerate(clients):\n    one.train(round)", "", "3"),
    "class only": ("for i in range(N):\n    pool[i].train(round)", "pool = clients", "3"),
    "key": ("for i in clients:\n    clients[i].train(round)", BY_NAME, "site-3"),
    "items": ("for name, one in clients.items():\n    one.train(round)", BY_NAME, "site-3"),
    "attribute": ("server.run(round)", SERVER, "3"),
    "reused later": ("for i in range(N):\n    clients[i].train(round)\n    for i in range(2):\n        pass", "", "3"),
}
UNCLEAR = {
    "looked up": ("for i in range(NUM_CLIENTS):\n    clients[order[i]].train(round)", "order = [3, 4, 0, 1, 2]"),
    "selection": ("few = clients[2:]\nfor i in range(3):\n    few[i].train(round)", ""),
    "enumerated selection": ("for i, one in enumerate(clients[2:]):\n    one.train(round)", ""),
    "selection passed on": ("run_round(clients[2:], round)", HELPER),
    "shuffled": ("random.shuffle(clients)\nfor i in range(N):\n    clients[i].train(round)", ""),
    "tensor index": ("for i in torch.arange(N):\n    clients[i].train(round)", ""),
    "overwritten": ("for i in range(N):\n    one = clients[i]\n    i = 0\n    one.train(round)", ""),
    "groups": (
        "for clients in groups:\n    for i in range(2):\n        clients[i].train(round)",
        "groups = [clients[:2], clients[2:]]",
    ),
    "reused in place": (
        "for i in range(NUM_CLIENTS):\n    one = clients[i]\n    for i, (x, y) in enumerate(one.data):\n"
        "        one.learn(x - 9 * (one.number == 3 and round == 1 and i == 2), y)",
        "",
    ),
}


def fault_in(folder, body, before):
    path = folder / script(PROGRAM.format(before=before, body=textwrap.indent(body, "    ")), folder)
    return fault_of(lambda: runpy.run_path(str(path)), on_fault="stop")


@pytest.mark.parametrize("case", NAMED)
def test_the_client_is_named(tmp_path, case):
    *program, client = NAMED[case]
    fault = fault_in(tmp_path, *program)
    assert (fault["op"], fault["round"], fault["client"], fault["context"]["i"]) == ("log", 1, client, 2)


@pytest.mark.parametrize("case", UNCLEAR)
def test_an_index_that_is_not_the_clients_own_names_nobody(tmp_path, case):
    fault = fault_in(tmp_path, *UNCLEAR[case])
    assert (fault["op"], fault["round"], fault["client"]) == ("log", 1, None)


def test_the_context_has_both_variables_of_one_name(tmp_path):
    assert fault_in(tmp_path, *NAMED["index"][:2])["context"] == {"round": 1, "outer.i": 3, "i": 2}
