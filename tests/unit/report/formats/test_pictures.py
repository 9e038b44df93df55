"""The charts, the heat map and the federation's grid: what they show, and how large they get."""

import math
import random
import struct

import pytest

import firstfault
from firstfault import _native
from firstfault._report.formats import _charts, _heat, html, markdown
from firstfault._report.formats._axes import Axis
from firstfault._runtime import process

LIMIT = 2_000_000


def entry(steps, **series):
    return {"pid": 1, "rank": None, "steps": list(steps), "layers": {}, **series}


@pytest.mark.slow
def test_the_loss_rises_from_the_mark_of_the_onset(runs, browse):
    tab = browse(html.render(runs["divergence"]))
    assert tab.each(".plot.line b")[:3] == ["Loss", "Gradient norm", "Learning rate"]
    assert tab.each("text.onset")[0] == "onset, step 60" and tab.each("text.fault")[0].startswith("last finite step")
    onset = float(tab.each("line.onset", "e.getAttribute('x1')")[0].removesuffix("%"))
    points = [
        tuple(map(float, pair.split(","))) for pair in tab.each(".series", "e.getAttribute('d')")[0][1:-2].split()
    ]
    assert min(y for x, y in points if x <= onset) > 80 and points[-1][1] < 20
    assert tab.each(".heat bdi") == ["0", "1"] and tab.each(f".heat .h{_heat.LEGEND.index('NaN, Inf') - 1}") != []


@pytest.mark.slow
def test_a_late_fault_gets_a_close_view_too(runs, browse):
    tab = browse(html.render(runs["late_nan"]))
    assert tab.each("#history h3") == ["Steps 620 to 650", "The whole run"]
    assert tab.each("text.fault") == ["fault, step 650"] * 2


@pytest.mark.slow
def test_skipped_steps_and_bad_values_are_marked(runs):
    (view,), _ = _charts.views(runs["skips"])
    assert [mark.step for mark in view.marks if mark.sort == "skip"] == [
        skip["step"] for skip in runs["skips"]["skips"]
    ]
    line = _charts.line_of("Loss", _charts.points(entry(range(3), loss=[1.0, None, "nan"]), "loss"), Axis(0, 2))
    assert line.bad == [100]


@pytest.mark.slow
def test_the_fault_of_one_process_is_not_marked_on_another(runs):
    report = runs["nan"]
    report["history"].append({**report["history"][0], "pid": 1, "rank": 7})
    own, other = _charts.views(report)[0]
    assert (len(own.marks), other.marks, other.title) == (1, [], "Rank 7")


@pytest.mark.parametrize(
    "values",
    [
        [0.0, 0.0],
        [5.0],
        [-1e308, 1e308],
        [5e-324, 1.7e308],
        [0.0, 1e-300],
        [-3.0, -3.0],
        [1.0, 1.0 + 1e-15],
        [0.0, 1, 1e9],
    ],
)
def test_any_finite_values_stay_inside_the_chart(values):
    axis = Axis.around(values)
    labels = [label for _, label in axis.ticks()]
    assert all(0 <= axis.at(value) <= 100 for value in values) and len(set(labels)) == len(labels) >= 1


def test_one_spike_in_a_long_line_is_kept():
    values = [(step, 100.0 if step == 54_321 else 1.0) for step in range(100_000)]
    path = _charts.path_of(values, Axis(0, 100_000), Axis(0, 100))
    assert "54.32,0" in path and len(path) < 10_000


def test_the_heat_map_shows_which_layer_left_its_usual_range():
    layers = {"calm": [1e-6] * 4, "wild": [50.0, 50.0, 1e4, "inf"], "dead": [1.0, 1.0, 0.0, 0.0]}
    paths = _heat.heat_map(entry(range(4), layers=layers), Axis(0, 3), trouble=2).paths
    cells = {_heat.LEGEND[level]: path.split("h")[0] for level, path in paths.items()}
    assert cells == {"usual": "M0 0", "\u00d7100": "M60 1", "NaN, Inf": "M100 1", "0": "M60 2"}


@pytest.mark.slow
def test_the_grid_and_the_durations(runs, browse):
    tab = browse(html.render(runs["rounds"]))
    where = "[e.parentNode.firstChild.textContent, e.cellIndex, e.className]"
    expected = [["site-0", 8, "died"], ["site-1", 3, "late"], ["site-2", 5, "rejected"]]
    assert tab.each(".grid td:not(.answered)", where) == expected
    assert tab.each(".bar text") == ["limit, 60 s"]
    (late,), limit = (tab.each(selector, "e.getBoundingClientRect().right") for selector in ("rect.late", ".bar line"))
    assert late == pytest.approx(limit[0], abs=2) and len(tab.each(".series.limit")) == 2


@pytest.mark.slow
def test_a_thousand_clients_keep_their_one_late_answer_in_sight(runs, browse):
    report = {**runs["rounds"], "federation": runs.federation(1000, 300, {(177, 873): "late"})}
    page = html.render(report)
    assert len(page) < LIMIT and len(markdown.render(report)) < 65_536
    tab = browse(page, width=340)
    assert tab.each(".grid td.late", "e.getBoundingClientRect().right < innerWidth") == [True]
    assert tab.each(".grid td.late", "e.parentNode.firstChild.textContent") == ["site-873"]
    assert tab.each(".grid tbody th")[-1] == "994 others"


@pytest.mark.slow
def test_a_million_steps_stay_small(tmp_path):
    random.seed(0)
    norms = [struct.pack("4d", *(math.exp(random.gauss(0, 3)) for _ in range(4))) for _ in range(997)]
    with firstfault.watch(out=tmp_path) as watch:
        session, steps = process.current(), _native.History()
        session.record("torch").steps = 1_000_000
        session.metadata.attach(steps, [f"layer{number}.weight" for number in range(4)])
        for step in range(1_000_000):
            steps.add(step, 1.0, 0.1, 1.0, None, norms[step % 997])
    page = html.render(watch.report)
    assert len(page) < LIMIT and "500,000" in page and "layer3" in page


@pytest.mark.slow
def test_the_worst_of_everything_at_once_stays_small(runs):
    random.seed(0)

    def noise():
        return [math.exp(random.gauss(0, 6)) for _ in range(200)]

    report, long = runs["skips"], "&" * 4000
    layers = {f"{number}{long}": noise() for number in range(48)}
    report["history"] = [entry(range(200), loss=noise(), gradient_norm=noise(), layers=layers)] * 16
    for fault in (report["fault"], report["stopped_by"]):
        fault["notes"] = [f"{number}{long}" for number in range(20)]  # as much as an event log takes
    report["warnings"] = [{"code": "FF0702", "message": long, "step": 1, "location": None}] * 5000
    report["coverage"]["unwatched"] = report["run"]["command"] = [long] * 1000
    report["skips"] *= 4000
    report["federation"] = runs.federation(1000, 30, {})
    assert len(html.render(report)) < LIMIT and len(markdown.render(report)) < 65_536
