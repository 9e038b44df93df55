"""Uncaught exceptions in a model, a loss or the loop's own code: which depend on the batch, and on which sample."""

import contextlib
import sys
import tempfile
import weakref
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from tqdm import tqdm
from verdicts import check
from watched import fault_of, outcome, stays_an_error, unharmed

import firstfault
from firstfault._diagnosis.exceptions.explaining import out_of_range
from firstfault._diagnosis.samples.tables import rows_of

CLASSES, WORDS, POSITIONS = 3, 20, 8


def labelled(rows=64, **labels):
    """`r13=7` gives row 13 that label."""
    generator = torch.Generator().manual_seed(1)
    y = torch.randint(CLASSES, (rows,), generator=generator)
    for row, label in labels.items():
        y[int(row[1:])] = label
    return TensorDataset(torch.randn(rows, 4, generator=generator), y)


def train(loader, loss=F.cross_entropy, model=None):
    model = model or nn.Linear(4, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in loader:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()


def by_gather(logits, y):
    return -logits.log_softmax(1).gather(1, y[:, None]).mean()


def by_indexing(logits, y):
    return -logits.log_softmax(1)[torch.arange(len(y)), y].mean()


def by_one_hot(logits, y):
    return F.mse_loss(logits, F.one_hot(y, CLASSES).float())


def by_scatter(logits, y):
    return F.mse_loss(logits, torch.zeros_like(logits).scatter_(1, y[:, None], 1.0))


def by_class_weights(logits, y):
    return (logits.square().mean(1) * torch.ones(CLASSES).index_select(0, y)).mean()


@pytest.mark.parametrize(
    ("loss", "op", "cause"),
    [
        (F.cross_entropy, "cross_entropy", "The batch holds the label 7, and the model has 3 classes."),
        (nn.NLLLoss(), "nll_loss", "label 7, and the model has 3 classes"),
        (nn.CrossEntropyLoss(label_smoothing=0.1), "cross_entropy", "label 7"),
        (nn.MultiMarginLoss(), "multi_margin_loss", "label 7"),
        (by_gather, "gather", "index 7, and what it selects from has 3 entries"),
        (by_indexing, "index", "index 7"),
        (by_one_hot, "one_hot", "label 7"),
        (by_scatter, "scatter", "index 7"),
        (by_class_weights, "index_select", "index 7"),
    ],
)
def test_a_label_out_of_range(loss, op, cause):
    fault = fault_of(lambda: train(DataLoader(labelled(r27=7), 8), loss))
    check(fault, code="FF1301", kind="exception", step=3, sample=27, op=op, weights_intact=True)
    assert cause in fault["cause"]


def test_the_fix_offers_more_outputs_only_for_a_label_that_could_be_a_class(either_path):
    near, far = (fault_of(lambda at=at: train(DataLoader(labelled(r3=at), 8))) for at in (3, -1))
    check(near, step=0, sample=3, exception_type="IndexError")
    assert "give the model 4 outputs" in near["fix"]
    assert "outputs" not in far["fix"]


def test_an_ignored_label_is_not_out_of_range():
    fault = fault_of(lambda: train(DataLoader(labelled(r25=-100, r27=7), 8)))
    assert (fault["sample"], "-100" in fault["cause"]) == (27, False)


def test_a_batch_of_one_sample():
    check(fault_of(lambda: train(DataLoader(labelled(r5=7), 1))), code="FF1301", step=5, sample=5)


def test_two_bad_samples_in_a_small_batch():
    fault = fault_of(lambda: train(DataLoader(labelled(r25=7, r30=9), 8)))
    check(fault, code="FF1301", sample=25)
    assert fault["sample_test"].startswith("25, 30 of TensorDataset")


@pytest.mark.parametrize("kind", [torch.Tensor.clone, torch.Tensor.numpy])
def test_labels_in_batches_that_are_cut_by_hand(kind):
    def program():
        x, y = map(kind, labelled(r25=7, r30=9).tensors)
        train((torch.as_tensor(x[at : at + 8]), torch.as_tensor(y[at : at + 8])) for at in range(0, 64, 8))

    check(fault_of(program), code="FF1301", sample=25, step=3)


def test_labels_that_are_all_out_of_range_blame_no_sample():
    x, y = labelled().tensors
    fault = fault_of(lambda: train(DataLoader(TensorDataset(x, y + CLASSES), 8)))
    check(fault, code="FF1305", sample=None, step=0)
    assert "label values 3, 4, 5" in fault["cause"]


def test_a_target_outside_the_unit_interval():
    x, y = labelled(r27=4).tensors
    model = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0))
    fault = fault_of(lambda: train(DataLoader(TensorDataset(x, y / 2), 8), nn.BCELoss(), model))
    check(fault, sample=27, cause="The batch holds the target 2, which is outside [0, 1].")


class Reader(nn.Module):
    def __init__(self, positions):
        super().__init__()
        self.words, self.head, self.how = nn.Embedding(WORDS, 4), nn.Linear(4, CLASSES), positions
        self.positions = nn.Embedding(POSITIONS, 4)

    def forward(self, ids):
        length = ids.shape[1]
        assert self.how != "asserted" or length <= POSITIONS, "too long"
        looked_up = self.how == "looked up"
        places = self.positions(torch.arange(length)) if looked_up else self.positions.weight[:length]
        return self.head((self.words(ids) + places).mean(1))


def texts(size=8, **odd):
    rows = [(torch.arange(3 + row % 5) + 1, row % CLASSES) for row in range(48)]
    for row, ids in odd.items():
        rows[int(row[1:])] = (torch.tensor(ids), 0)

    def padded(batch):
        return pad_sequence([ids for ids, _ in batch], batch_first=True), torch.tensor([y for _, y in batch])

    return DataLoader(rows, size, collate_fn=padded)


@pytest.mark.parametrize("ids", [[25, 1, 2], [1, 2, 3, 4, 5, 6, 7, 25]])
def test_a_token_id_past_the_table(ids):
    fault = fault_of(lambda: train(texts(r19=ids), model=Reader("looked up")))
    check(fault, sample=19, step=2, module="words", op="embedding", line="self.words(ids)")
    assert fault["cause"] == "The batch holds the id 25, and the embedding words has 20 rows."


@pytest.mark.parametrize("size", [1, 8])
@pytest.mark.parametrize("positions", ["looked up", "sliced", "asserted"])
def test_a_sequence_past_the_position_table(positions, size):
    fault = fault_of(lambda: train(texts(size, r19=[1] * 13), model=Reader(positions)))
    check(fault, code="FF1301", sample=19, cause="A sequence has 13 positions, and the model takes at most 8.")


def test_a_sequence_that_is_too_short_still_gets_its_sample():
    class Convolved(Reader):
        def forward(self, ids):
            return self.head(F.conv1d(self.words(ids).mT, torch.ones(4, 4, 3)).mean(2))

    fault = fault_of(lambda: train(texts(1, r19=[1, 2]), model=Convolved("")))
    check(fault, code="FF1301", sample=19, op="conv1d")
    assert "Kernel size" in fault["cause"]


class Assuming(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(8, 4))


def squeezed(logits, y):
    return F.binary_cross_entropy_with_logits(logits[:, :1].squeeze(), y / 2)


def cut_by_hand(data):
    return ((data.tensors[0][at : at + 8], data.tensors[1][at : at + 8]) for at in range(0, len(data), 8))


@pytest.mark.parametrize("source", [lambda data: DataLoader(data, 8, shuffle=True), cut_by_hand])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (33, lambda: {"model": nn.Sequential(nn.Linear(4, CLASSES), nn.BatchNorm1d(CLASSES))}),
        (37, lambda: {"model": Assuming(4, CLASSES)}),
        (33, lambda: {"loss": squeezed}),
    ],
    ids=["batch norm", "view", "squeeze"],
)
def test_the_size_of_the_last_batch_blames_no_sample(rows, options, source):
    fault = fault_of(lambda: train(source(labelled(rows)), **options()))
    check(fault, code="FF1304", kind="exception", step=4, sample=None, sample_test=None)
    assert f"has {rows % 8} sample" in fault["cause"]


def test_a_bad_label_in_a_short_last_batch_is_not_put_down_to_its_size():
    check(fault_of(lambda: train(DataLoader(labelled(33, r32=7), 8))), code="FF1301", sample=32)


def asserting(logits, y):
    assert y.max() < CLASSES, "no such class"
    return F.cross_entropy(logits, y)


def raising(logits, y):
    largest = int(y.max())
    if largest >= CLASSES:
        raise ValueError(f"no such class: {largest}")
    return F.cross_entropy(logits, y)


def counting(logits, y):
    counts = dict.fromkeys(range(CLASSES), 0)
    labels = y.tolist()
    for label in labels:
        counts[label] += 1
    return F.cross_entropy(logits, y)


def weighing(logits, y):
    weights = [[1.0, 2.0, 0.5][label] for label in y.numpy()]
    return F.cross_entropy(logits, y) * sum(weights)


@pytest.mark.parametrize(
    ("loss", "line", "kind"),
    [
        (asserting, "assert y.max()", "AssertionError"),
        (raising, "raise ValueError", "ValueError"),
        (counting, "counts[label]", "KeyError"),
        (weighing, "weights = ", "IndexError"),
    ],
)
def test_plain_python_between_the_calls(loss, line, kind):
    fault = fault_of(lambda: train(DataLoader(labelled(r27=7), 8), loss))
    check(fault, code="FF1301", sample=27, step=3, line=line, exception_type=kind)
    assert [name for frame in fault["stack"] if "<" not in (name := frame["function"])][:2] == [loss.__name__, "train"]


def test_an_error_that_is_passed_on_as_another():
    def wrapping(logits, y):
        try:
            return F.cross_entropy(logits, y)
        except IndexError as error:
            raise RuntimeError("the step failed") from error

    check(fault_of(lambda: train(DataLoader(labelled(r27=7), 8), wrapping)), sample=27, exception_type="IndexError")


def test_a_bad_label_in_validation_saves_the_model_whose_optimizer_is_gone(tmp_path):
    def program():
        train(DataLoader(labelled(), 8), model=(model := nn.Linear(4, CLASSES)))
        with torch.no_grad():
            for x, y in DataLoader(labelled(r41=7), 16):
                F.cross_entropy(model(x), y)

    check(fault_of(program, out=tmp_path), sample=41, step=8)
    (saved,) = tmp_path.glob("attempt-1/last-good-*.pt")
    assert torch.load(saved)["model"]["weight"].shape == (CLASSES, 4)


def test_an_error_in_the_backward_pass():
    class Picky(torch.autograd.Function):
        forward = staticmethod(lambda context, logits, y: (context.save_for_backward(y), logits.sum())[1])

        @staticmethod
        def backward(context, gradient):
            return F.one_hot(*context.saved_tensors, CLASSES) * gradient, None

    check(fault_of(lambda: train(DataLoader(labelled(r27=7), 8), Picky.apply)), sample=27, phase="backward")


class Tiring(nn.Linear):
    calls, fails = 0, staticmethod(lambda calls: calls >= 4)

    def forward(self, x):
        self.calls += 1
        if self.fails(self.calls):
            raise ValueError("tired")
        return super().forward(x)


def test_errors_that_do_not_depend_on_the_batch_stay_errors():
    loader = DataLoader(labelled(), 8)
    stays_an_error(lambda: train(loader, model=nn.Linear(5, CLASSES)), RuntimeError)
    stays_an_error(lambda: train(loader, lambda logits, y: F.cross_entropy(logits, y.float())), RuntimeError)
    stays_an_error(lambda: train(loader, lambda logits, y: F.cross_entropy(logits, y).mispelt()), AttributeError)
    stays_an_error(lambda: train(loader, lambda logits, y: logits), RuntimeError)
    stays_an_error(lambda: train(loader, model=Tiring(4, CLASSES)), ValueError)
    once = Tiring(4, CLASSES)
    once.fails = lambda calls: calls == 4
    stays_an_error(lambda: train(loader, model=once), ValueError)


def test_an_index_that_the_model_makes_is_not_the_batchs():
    stays_an_error(lambda: train(DataLoader(labelled(), 8), lambda out, y: out[:, torch.tensor([5])].sum()), IndexError)


@pytest.mark.parametrize("least", [0.4, 0.5, 0.9])
def test_a_test_of_the_accuracy_is_no_samples_fault(least):
    def program():
        train(DataLoader(labelled(), 8), model=(model := nn.Linear(4, CLASSES)))
        for x, y in DataLoader(labelled(), 64):
            accuracy = (model(x).argmax(1) == y).float().mean()
            assert accuracy > max(least, accuracy.item())

    stays_an_error(program, AssertionError)


def test_an_error_before_any_training_stays_an_error():
    stays_an_error(lambda: [F.one_hot(y, CLASSES) for _, y in DataLoader(labelled(r27=7), 8)], RuntimeError)


def test_the_programs_own_exception_leaves_a_watch_block(tmp_path, capfd):
    with pytest.raises(IndexError, match="Target 7"), firstfault.watch(out=tmp_path) as watch:
        train(DataLoader(labelled(r27=7), 8))
    assert (watch.report["verdict"], watch.report["fault"]["sample"]) == ("fault", 27)
    assert "fault[FF1301]" in capfd.readouterr().err


def test_an_error_that_the_program_catches_is_not_reported():
    def forgiving(logits, y):
        try:
            return F.cross_entropy(logits, y)
        except IndexError:
            return logits.sum() * 0

    assert outcome(lambda: train(DataLoader(labelled(r27=7), 8), forgiving))[1]["verdict"] == "healthy"


def test_a_mistake_in_a_handler_is_reported_as_itself():
    def clumsy(logits, y):
        try:
            return F.cross_entropy(logits, y)
        except IndexError:
            return None + 1

    fault = fault_of(lambda: train(DataLoader(labelled(r27=7), 8), clumsy))
    check(fault, sample=27, exception_type="TypeError", line="None + 1")
    assert fault["cause"].startswith("The error was: unsupported operand")


def two_groups(**flipped):
    """A model that has learnt the sign of the first feature, and data in which these rows have the other label."""
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1))
    x[:, 0] += x[:, 0].sign()
    y = (x[:, 0] > 0).long()
    y[[int(row[1:]) for row in flipped]] ^= 1
    model = nn.Linear(4, 2, bias=False)
    model.weight.data = torch.tensor([[-2.0, 0, 0, 0], [2.0, 0, 0, 0]])
    return model, DataLoader(TensorDataset(x, y), 8)


def test_an_assertion_that_one_wrong_prediction_fails_stays_an_error():
    def demanding(logits, y):
        assert (logits.argmax(1) == y).float().mean() > 0.99
        return F.cross_entropy(logits, y)

    model, loader = two_groups(r27=True)
    stays_an_error(lambda: train(loader, demanding, model), AssertionError)


def test_a_mistake_in_code_that_logs_wrong_predictions_stays_an_error():
    def program():
        model, loader = two_groups(r27=True)
        optimizer, settings = torch.optim.SGD(model.parameters(), lr=0.01), {}
        for x, y in loader:
            loss = F.cross_entropy(logits := model(x), y)
            if (logits.argmax(1) != y).any():
                print(settings["folder"])
            loss.backward()
            optimizer.step()

    stays_an_error(program, KeyError)


def test_an_outlier_that_fails_an_assertion_whatever_the_weights_is_named():
    def bounded(logits, y):
        assert logits.abs().max() < 100
        return F.cross_entropy(logits, y)

    data = labelled()
    data.tensors[0][27] = 1e4
    check(fault_of(lambda: train(DataLoader(data, 8), bounded)), code="FF1301", sample=27)


def test_a_batch_with_only_one_class_blames_no_sample():
    def ranked(logits, y):
        assert len(set(y.tolist())) > 1
        return F.cross_entropy(logits, y)

    data = TensorDataset(torch.randn(64, 4), torch.arange(64) // 3 % CLASSES)
    data.tensors[1][:8] = 0
    check(fault_of(lambda: train(DataLoader(data, 8), ranked)), code="FF1305", sample=None, step=0)


def passed_on(batches):
    for batch in batches:  # noqa: UP028
        yield batch


@pytest.mark.parametrize("wrap", [tqdm, lambda loader: enumerate(tqdm(passed_on(loader)))], ids=["tqdm", "nested"])
def test_a_loader_that_only_a_progress_bar_holds(wrap):
    def program():
        optimizer = torch.optim.SGD((model := nn.Linear(4, CLASSES)).parameters())
        for item in wrap(DataLoader(labelled(r27=7), 8)):
            x, y = item[1] if type(item) is tuple else item
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    check(fault_of(program), code="FF1301", sample=27)


def test_a_break_out_of_a_progress_bar_frees_the_dataset():
    def program():
        for _ in tqdm(DataLoader(data := labelled(), 8)):
            alive = weakref.ref(data)
            del data
            break
        return alive() is None

    assert outcome(program)[0]


class Files(Dataset):
    def __init__(self, folder):
        self.paths = [f"{folder}/{row}.pt" for row in range(32)]
        for row, path in enumerate(self.paths):
            torch.save((torch.ones(4), 7 if row == 27 else row % CLASSES), path)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return torch.load(self.paths[row])


def test_plain_python_that_raises_inside_a_temporary_folder():
    def program():
        with tempfile.TemporaryDirectory() as folder:
            train(DataLoader(Files(folder), 8), raising)

    fault = fault_of(program)
    assert (fault["sample"], fault["data_file"].endswith("/27.pt")) == (27, True)


def test_no_advice_on_tokens_where_there_is_no_tokenizer(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", sys.modules.get("transformers", ModuleType("transformers")))
    module = SimpleNamespace(PreTrainedTokenizerBase=type("PreTrainedTokenizerBase", (), {}))
    monkeypatch.setitem(sys.modules, "transformers.tokenization_utils_base", module)
    assert not out_of_range("id", [20], 20).message.parameters["has_tokenizer"]
    module.tokenizer = type("BertTokenizer", (module.PreTrainedTokenizerBase,), {})()
    assert out_of_range("id", [20], 20).message.parameters["has_tokenizer"]


def test_an_error_whose_cause_was_never_raised_stays_an_error():
    def refusing(logits, y):
        raise RuntimeError("refused") from ValueError()

    stays_an_error(lambda: train(DataLoader(labelled(), 8), refusing), RuntimeError)


def test_the_row_behind_a_sample_of_joined_datasets_is_found(tmp_path):
    files = Files(tmp_path)
    joined = labelled(10) + Subset(files, range(20, 30))
    assert rows_of(joined, 17)[0] == {"paths[27]": files.paths[27]}


def test_plain_python_that_raises_in_a_temporary_folder_and_is_caught_changes_nothing(tmp_path):
    def logged(logits, y):
        with (tmp_path / "log").open("a") as log:
            log.write("x")
        return raising(logits + torch.rand(1), y)

    def program():
        model = nn.Linear(4, CLASSES)
        for _ in range(3):
            with contextlib.suppress(ValueError), tempfile.TemporaryDirectory() as folder:
                train(DataLoader(Files(folder), 8), logged, model)
        return model

    unharmed(program)
    assert (tmp_path / "log").read_text() == "x" * 2 * 3 * 4
