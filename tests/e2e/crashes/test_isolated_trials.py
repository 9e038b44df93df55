"""Testing a sample after a crash repeats none of the dataset's effects, and runs no fork hook for real."""

from support import run

PROGRAM = """
    import ctypes, os, subprocess
    import torch

    class Decoded(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            with open("loads.log", "a") as log:
                log.write(str(index))
            address = int(subprocess.check_output(["expr", str(index), "+", "10"])) - 15
            return torch.tensor([float(address or len(ctypes.string_at(address)))])

    os.register_at_fork(after_in_child=lambda: open("loads.log", "w").close())
    model = torch.nn.Linear(1, 1)
    for x in torch.utils.data.DataLoader(Decoded(), batch_size=2):
        model(x).sum().backward()
"""


def test_a_dataset_that_logs_and_runs_a_decoder_is_tested_without_a_trace(tmp_path):
    result = run(PROGRAM, cwd=tmp_path)
    assert (result.fault["code"], result.fault["sample"]) == ("FF0901", 5)
    assert (tmp_path / "loads.log").read_text() == "012345"
