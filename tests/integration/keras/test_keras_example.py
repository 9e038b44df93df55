"""The federation in examples/keras, whose three planted causes end in the same NaN."""

import json

import pytest
from paths import ROOT
from support import line_of, run

EXAMPLE = ROOT / "examples/keras/fedavg.py"
# One process for all of them, as TensorFlow takes seconds to import. The broken kernel stays, so it comes last.
ALL_CAUSES = f"""
    import json, sys, firstfault
    sys.path.insert(0, {str(EXAMPLE.parent)!r})
    import fedavg

    def report_of(cause):
        try:
            with firstfault.watch(out=f"watch-{{cause}}", capsule_limit=0) as watch:
                fedavg.main(cause)
        except firstfault.Fault:
            pass
        return watch.report

    print(json.dumps(list(map(report_of, [None, "data", "rate", "kernel"]))))
"""


@pytest.mark.backend("tensorflow")
def test_three_causes_are_told_apart(tmp_path):
    result = run(ALL_CAUSES, cwd=tmp_path, timeout=900)
    healthy, *others = json.loads(result.stdout.splitlines()[-1])
    data, rate, kernel = (report["fault"] for report in others)
    assert (healthy["verdict"], healthy["warnings"], healthy["coverage"]["steps"]) == ("healthy", [], 192)

    assert (data["kind"], data["phase"], data["op"]) == ("nan", "input", "div")
    assert (data["round"], data["client"], data["sample"]) == (3, "20", 13)
    assert data["location"]["line"] == line_of(EXAMPLE, "images / images.max(")

    assert (rate["kind"], rate["round"], rate["sample"]) == ("divergence", 2, None)
    assert 48 <= rate["step"] <= 50 and "learning rate" in rate["cause"]

    assert (kernel["code"], kernel["op"], kernel["module"]) == ("FF1209", "conv", "lenet/c1")
    assert (kernel["step"], kernel["client"], kernel["sample"]) == (0, None, None)
