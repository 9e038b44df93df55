"""The capsule and the last good weights of an exception that a sample causes."""

import replaying
import support
import torch
from replaying import replay

TRAIN = """
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(20, 4), nn.Linear(4, 3)

        def forward(self, ids):
            known = ids
            return self.head(self.words(known).mean(1))

    def main():
        torch.manual_seed(0)
        ids, labels = torch.arange(64 * 5).view(64, 5) % 20, torch.arange(64) % 3
        ids[27, 2] = 23
        tagger = Tagger()
        descent = torch.optim.SGD(tagger.parameters(), lr=0.1)
        for x, y in DataLoader(TensorDataset(ids, labels), 8):
            torch.save(tagger.state_dict(), "own.pt")
            descent.zero_grad()
            nn.functional.cross_entropy(tagger(x), y).backward()
            descent.step()

    main()
"""
faulted = replaying.faulted(TRAIN)


def test_the_traceback_is_printed_as_ever_and_the_status_is_3(faulted):
    assert (faulted.run.status, faulted.fault["sample"]) == (3, 27)
    assert "Traceback (most recent call last)" in faulted.run.stderr
    assert "IndexError: index out of range in self" in faulted.run.stderr


def test_the_last_good_weights_have_the_names_of_a_function_that_has_ended(faulted):
    (path,) = [
        file["path"] for file in faulted.run.report["saved"] if file["kind"] != "capsule" and ".pt" in file["path"]
    ]
    saved, own = torch.load(faulted.home / path), torch.load(faulted.home / "own.pt")
    assert {"tagger", "descent"} <= saved.keys()
    torch.testing.assert_close(saved["tagger"], own, rtol=0, atol=0)


def test_a_replay_raises_it_again(faulted):
    status, said = replay(faulted)
    assert (status, "\nReproduced.\n" in said, "the id 23" in said) == (3, True, True), said


def test_a_replay_tries_an_edit(faulted):
    status, said = replay(faulted, ("known = ids", "known = ids.clamp_max(19)"))
    assert (status, "The fault is gone" in said) == (0, True), said
    status, said = replay(faulted, ("known = ids", "known = ids.clamp_max(21)"))
    assert (status, "still there" in said, "the id 21" in said) == (3, True, True), said
    status, said = replay(faulted, ("known = ids", "known = ids.float()"))
    assert (status, "the step now raises RuntimeError" in said) == (1, True), said


def test_pdb_stops_in_the_frame_that_raised(faulted):
    faulted.edit()
    commands = "p int(known.max()), operands['weight'].shape\nc\n"
    result = support.firstfault("replay", "out", "--pdb", cwd=faulted.home, stdin=commands)
    assert "(23, torch.Size([20, 4]))" in result.stdout, result.stdout


def test_a_line_of_plain_python_has_a_capsule_too(tmp_path):
    checking = TRAIN.replace("descent.zero_grad()", "assert x.max() < len(tagger.words.weight)")
    status, said = replay(replaying.run(checking, tmp_path))
    assert (status, "\nReproduced.\n" in said) == (3, True), said


def test_an_edit_is_tried_when_the_program_has_an_excepthook_of_its_own(tmp_path):
    hooked = TRAIN.replace("    main()", "    import sys\n    sys.excepthook = lambda *error: None\n    main()")
    status, said = replay(replaying.run(hooked, tmp_path), ("known = ids", "known = ids.clamp_max(19)"))
    assert (status, "The fault is gone" in said) == (0, True), said
