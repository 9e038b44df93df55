"""`firstfault run` on a Keras program that knows nothing of it."""

import pytest
from support import line_of, run

RENTS = """
    import io, sys
    sys.modules["tensorflow"] = None  # Keras would spend seconds on importing it
    import keras, numpy as np

    rows = [f"{n % 7},{'' if n == 37 else n % 5},{n}" for n in range(64)]
    table = np.genfromtxt(io.StringIO("\\n".join(rows)), delimiter=",", dtype="float32") / 64
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
    model.compile("adam", "mae")
    try:
        model.fit(table[:, :2], table[:, 2:], batch_size=8, shuffle=False, verbose=0)
    except Exception:
        print("swallowed")
    model.save("rents.keras")
"""


@pytest.mark.any_backend
def test_an_empty_field_stops_the_run_before_it_saves(tmp_path):
    result = run(RENTS, cwd=tmp_path)
    fault = result.fault
    assert (result.status, result.stdout, result.report["coverage"]["unwatched"]) == (3, "", [])
    assert (fault["kind"], fault["phase"], fault["step"], fault["sample"]) == ("nan", "input", 4, 37)
    assert fault["location"]["line"] == line_of(RENTS, "model.fit(")
    assert not (tmp_path / "rents.keras").exists()
    assert "model.load_weights(" in result.stderr
