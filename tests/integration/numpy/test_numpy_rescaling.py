"""NumPy federations that overflow, because of their server or of a client."""

import pytest
from integration.numpy.test_numpy_faults import federation, in_main
from support import line_of, run

SUM = "w_global = np.sum(updates, axis=0)  # here"
INLINE = (
    "own = w_global.copy()\nfor epoch in range(2):\n    own -= 0.05 * x.T @ (x @ own - y) / 20\nupdates.append(own)"
)
SOFTMAX = """
    def fit(w, x, y):
        for epoch in range(2):
            odds = np.exp(x @ w)
            w = w - 0.1 * x.T @ (odds / (1 + odds) - (y > 0)) / len(x)
        return w
"""
INFLATING = {
    "a sum": federation(SUM),
    "in a function, with inline clients": in_main(federation(SUM, INLINE)),
    "a server rate": federation("w_global = w_global - 40 * (w_global - np.mean(updates, axis=0))  # here"),
    "an exponential overflows early": federation(SUM, "updates.append(fit(w_global, x, y))", before=SOFTMAX),
}


@pytest.mark.parametrize("name", INFLATING)
def test_the_aggregation_is_blamed(tmp_path, name):
    source = INFLATING[name].replace("= 6, 4", "= 900, 4")
    fault = run(source, cwd=tmp_path).fault
    assert (fault["code"], fault["phase"], fault["client"]) == ("FF1111", "aggregate", None), fault
    assert fault["location"]["line"] == line_of(source, "# here")


def test_clients_that_diverge_slowly_blame_neither_the_server_nor_the_first_to_overflow(tmp_path):
    source = federation(client="updates.append(local_sgd(w_global, x, y, 3.0))").replace("= 6, 4", "= 900, 4")
    fault = run(source, cwd=tmp_path).fault
    assert (fault["code"], fault["client"]) == ("FF0204", None), fault
