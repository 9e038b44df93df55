"""The default policy in PyTorch: a run stops only where going on is useless."""

import concurrent.futures
import copy
import functools
import math

import pytest
import torch
import watched
from torch import nn
from torch.nn import functional as F
from verdicts import check
from watched import Net, batches, identical, seed, train

import firstfault
from firstfault._runtime import damage

BAD = {"r21": -1.0}
# Writing a capsule takes most of a test's time, so only those that look at what was saved have one.
outcome, report_of = (functools.partial(run, capsule_limit=0) for run in (watched.outcome, watched.report_of))
SAVING = {"capsule_limit": "2GB"}
pytestmark = pytest.mark.usefixtures("either_path")


def goes_on(program, codes, **options):
    """The program ends as it does unwatched, with these findings. Returns the report."""
    seed()
    plain = program()
    result, report = outcome(program, **options)
    found = [finding["code"] for finding in report["findings"]]
    assert (report["verdict"], found) == ("suspect", codes), report["fault"]
    assert identical(result, plain)
    return report


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def test_a_program_that_shows_nothing_is_stopped_before_the_damage():
    seed()
    model, twin = Net(), Net()
    twin.load_state_dict(model.state_dict())
    report = report_of(lambda: train(model, batches(**BAD)))
    check(report["fault"], op="log", step=2, weights_intact=True)
    assert identical(model, train(twin, batches()[:2]))
    assert report["findings"] == []


def test_a_bad_loss_that_harms_nothing_is_one_finding():
    def program():
        return train(Net(), batches(), loss=lambda out, y: F.mse_loss(out, y) + y.sum() / 0)

    report = goes_on(program, ["FF0108"], **SAVING)
    check(report["findings"][0], op="div", step=0, confidence="reproduced")
    assert report["saved"] == []


def rolling_back(restore):
    model = Net()
    saved, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.05)
    for data in (batches(**BAD), batches()):
        if not math.isfinite(sum(step(model, optimizer, x, y) for x, y in data)):
            restore(model, saved)
    return model


def copy_in(model, saved):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(saved[name])


@pytest.mark.parametrize("restore", [nn.Module.load_state_dict, copy_in])
def test_damage_that_the_program_undoes_is_a_finding_with_the_last_good_weights(restore):
    report = goes_on(lambda: rolling_back(restore), ["FF0102"], **SAVING)
    check(report["findings"][0], op="log", step=2)
    assert [saved["kind"] for saved in report["saved"]] == ["capsule", "checkpoint"]


def test_damage_that_the_program_leaves_is_a_fault_at_its_end():
    report = report_of(lambda: rolling_back(lambda *_: None))
    check(report["fault"], op="log", step=2, weights_intact=False)
    assert (report["findings"], report["coverage"]["steps"]) == ([], 16)
    assert "no sound model" in report["fault"]["notes"][-1]


def test_weights_that_are_restored_beside_a_damaged_optimizer_are_still_the_first_fault():
    def program():
        model = Net()
        saved, optimizer = copy.deepcopy(model.state_dict()), torch.optim.Adam(model.parameters())
        for x, y in batches(**BAD):
            if math.isnan(step(model, optimizer, x, y)):
                model.load_state_dict(saved)
        step(model, optimizer, x, y)

    check(report_of(program)["fault"], op="log", step=2)


def test_a_later_fault_is_found_after_a_repair():
    def program():
        model = rolling_back(nn.Module.load_state_dict)
        train(model, batches(), loss=lambda out, y: (out - out).sqrt().sum())

    report = report_of(program)
    check(report["fault"], op="sqrt", phase="backward", step=16, weights_intact=True)
    assert [finding["code"] for finding in report["findings"]] == ["FF0102"]


@pytest.mark.parametrize("bad", [0, 2])
def test_one_trial_of_a_grid_may_fail(bad):
    def program():
        return [train(Net(), batches(**(BAD if trial == bad else {}))) for trial in range(3)][1]

    check(goes_on(program, ["FF0102"])["findings"][0], step=8 * bad + 2)


def test_a_grid_in_which_every_trial_fails_is_a_fault():
    report = report_of(lambda: [train(Net(), batches(**BAD)) for _ in range(3)])
    assert (report["fault"]["op"], report["coverage"]["steps"]) == ("log", 24)


def test_many_failed_trials_are_not_all_diagnosed(monkeypatch):
    from firstfault._integrations.torch.checks.diagnoser import Diagnoser

    diagnoses, investigate = [], Diagnoser._investigate
    monkeypatch.setattr(Diagnoser, "_investigate", lambda *given: diagnoses.append(1) or investigate(*given))
    monkeypatch.setattr("firstfault._diagnosis.policy.handler._SHARE_OF_TIME", 0.0)
    goes_on(lambda: [train(Net(), batches(**({} if trial == 1 else BAD))) for trial in range(9)][1], ["FF0102"])
    assert len(diagnoses) == 3


def test_trials_on_threads_do_not_hide_each_other():
    def trial(data):
        return train(Net(), data, epochs=3)

    def program():
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(trial, [batches(**BAD), batches()]))

    _, report = outcome(program)
    assert (report["verdict"], [finding["op"] for finding in report["findings"]]) == ("suspect", ["log"])


def test_a_grid_with_updates_by_hand_goes_on():
    def trial(data):
        weight = torch.zeros(4, 1, requires_grad=True)
        for x, y in data:
            ((torch.log(x) @ weight - y) ** 2).mean().backward()
            weight = (weight - 0.1 * weight.grad).detach().requires_grad_()
        return [weight]

    goes_on(lambda: [trial(data) for data in (batches(**BAD), batches())][1], ["FF0102"])


def load_mean(server, clients):
    states = [client.state_dict() for client in clients]
    server.load_state_dict({name: sum(state[name] for state in states) / len(states) for name in states[0]})


def write_mean(server, clients):
    with torch.no_grad():
        for mine, *theirs in zip(server.parameters(), *(client.parameters() for client in clients), strict=True):
            mine.copy_(torch.stack(theirs).mean(0))


@pytest.mark.parametrize("average", [load_mean, write_mean])
@pytest.mark.parametrize("bad", [0, 2])
def test_damage_that_is_averaged_into_another_model_stops_the_run(average, bad):
    def program():
        server = Net()
        for t in range(3):
            data = [batches(**(BAD if (t, k) == (1, bad) else {})) for k in range(3)]
            average(server, [train(copy.deepcopy(server), own) for own in data])

    report = report_of(program)
    check(report["fault"], op="log", step=24 + 8 * bad + 2)
    assert report["coverage"]["steps"] == 48
    assert "reached another model" in report["fault"]["notes"][-1]


def test_a_damaged_model_that_is_trained_for_a_long_time_stops_the_run(monkeypatch):
    monkeypatch.setattr(damage, "SHORT_SECONDS", 0.0)

    def program():
        model, data = nn.Linear(4, 1), batches(r21=math.nan)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _epoch in range(1000):
            for x, y in data:
                math.isnan(step(model, optimizer, x, y))

    report = report_of(program)
    assert 1000 <= report["coverage"]["steps"] < 1200
    check(report["fault"], step=2)


def test_a_range_test_with_no_test_for_nan_goes_on():
    def program():
        model = nn.Linear(4, 1)
        saved, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=1e-4)
        for x, y in batches() * 12:
            step(model, optimizer, x, y)
            optimizer.param_groups[0]["lr"] *= 1.25
        model.load_state_dict(saved)
        return model

    goes_on(program, ["FF0701"])


def test_a_divergence_whose_loss_overflows_first_is_a_fault():
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for number, (x, y) in enumerate(batches() * 9):
            optimizer.param_groups[0]["lr"] = 0.01 if number < 20 else 0.2
            step(model, optimizer, x, y)

    fault = report_of(program)["fault"]
    assert fault["kind"] == "divergence" and "mse_loss" in fault["notes"][0]


def leaving(data):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for x, y in data:
        loss = F.mse_loss(model(x), y)
        if not torch.isfinite(loss):
            break
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("policy", ["auto", "stop", "skip"])
def test_a_program_that_gives_up_is_a_fault(policy):
    fault = report_of(lambda: leaving(batches(**BAD)), on_fault=policy)["fault"]
    check(fault, op="log", step=2, ended_by_program=True)


def test_a_trial_that_gives_up_beside_a_sound_one_is_a_finding():
    goes_on(lambda: [leaving(data) for data in (batches(), batches(**BAD))][-2], ["FF0102"])


def test_a_program_that_skips_its_last_batch_has_not_given_up():
    def program():
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for x, y in batches(r63=-1.0):
            if (loss := F.mse_loss(model(x), y)).isnan():
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return model

    goes_on(program, ["FF0102"])


def test_a_program_that_gives_up_at_its_validation_loss_is_a_fault():
    def program():
        model, (x, y) = Net(), batches(r1=-1.0)[0]
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _epoch in range(3):
            train(model, batches(), optimizer)
            with torch.no_grad():
                loss = F.mse_loss(model(x), y).item()
            if math.isnan(loss):
                break

    check(report_of(program)["fault"], op="log", step=8, ended_by_program=True)


def skipping(data, check_gradients=False, leave=False):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _epoch in range(2):
        for x, y in data:
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), y)).backward()
            if check_gradients and not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                continue
            if leave and loss.isnan():
                break
            if not loss.isnan():
                optimizer.step()
    optimizer.zero_grad()
    return model


@pytest.mark.parametrize("check_gradients", [False, True])
def test_a_program_that_discards_every_step_has_a_fault(check_gradients):
    data = batches(**{f"r{row}": -1.0 for row in range(0, 64, 8)})
    check(report_of(lambda: skipping(data, check_gradients))["fault"], op="log", step=0)


def test_leaving_each_epoch_at_a_bad_batch_is_not_giving_up():
    assert outcome(lambda: skipping(batches(r43=-1.0), leave=True))[1]["fault"] is None


def test_an_earlier_model_of_another_loop_is_no_sound_trial():
    def program():
        train(nn.Linear(4, 1), batches())
        for _ in range(2):
            train(Net(), batches(**BAD))

    check(report_of(program)["fault"], op="log")


def test_early_stopping_may_go_back_to_a_copy_of_its_best_model():
    def program():
        model, best = Net(), None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for data in (batches(), batches(**BAD), batches()):
            if not sum(step(model, optimizer, x, y) for x, y in data) < 1e3:
                break
            best = copy.deepcopy(model)
        with torch.no_grad():
            return [best(batches()[0][0])]

    goes_on(program, ["FF0102"])


def test_a_sweep_may_reuse_its_model_and_its_optimizer():
    def program():
        model, scores = Net(), []
        start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.SGD(model.parameters(), lr=0.05)
        for data in (batches(), batches(**BAD)):
            model.load_state_dict(start)
            scores.append(train(model, data, optimizer).head.bias.detach().clone())
        return scores

    goes_on(program, ["FF0102"])


def test_an_exception_that_the_damage_causes_is_its_fault():
    def program():
        for data in (batches(), batches(**BAD)):
            model = Net()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            for x, y in data:
                step(model, optimizer, x, y)
                torch.distributions.Normal(model.head.bias, 1.0, validate_args=True)  # compiling turns it off

    fault = report_of(program)["fault"]
    check(fault, op="log", step=10)
    assert "ValueError" in fault["notes"][-1]


def test_a_block_that_is_one_trial_does_not_end_the_grid(tmp_path):
    verdicts = []
    for data in (batches(**BAD), batches()):
        with firstfault.watch(out=tmp_path, capsule_limit=0) as watch:
            train(Net(), data)
        verdicts.append(watch.report["verdict"])
    assert verdicts == ["suspect", "healthy"]


def test_a_loop_that_catches_the_stop_is_no_sign(tmp_path):
    intact = []
    for data in (batches(**BAD), batches()):
        try:
            with firstfault.watch(out=tmp_path, capsule_limit=0):
                train(Net(), data)
        except firstfault.Fault as fault:
            intact.append(fault.report["fault"]["weights_intact"])
    assert intact == [True]


@pytest.mark.parametrize("rule", ["FF01*", "watched.py", "features"])
def test_fail_on_makes_a_fault_of_a_finding(rule):
    report = report_of(lambda: rolling_back(nn.Module.load_state_dict), fail_on=rule)
    check(report["fault"], op="log", step=2, weights_intact=True)


def test_fail_on_leaves_other_findings_alone():
    _, report = outcome(lambda: rolling_back(nn.Module.load_state_dict), fail_on="FF02*")
    assert report["verdict"] == "suspect"
