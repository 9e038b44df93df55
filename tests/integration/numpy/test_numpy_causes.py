"""The code and the cause that each kind of NumPy warning gets from the rules."""

import runpy

import pytest
from support import script
from verdicts import outcome

from firstfault._runtime import integration

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

PRELUDE = """
import numpy as np
zero, one, minus, inf, huge = (np.full(3, value) for value in (0.0, 1.0, -2.0, np.inf, 1e308))
half, two = np.full(3, 6e4, np.float16), np.full(3, 2.0)
"""
# An expression with a place for each operand, the operands, and the code.
OPERATIONS = [
    ("np.log({})", ["zero"], "FF0101"),
    ("np.log10({})", ["minus"], "FF0102"),
    ("np.log1p({})", ["minus"], "FF0102"),
    ("np.sqrt({})", ["minus"], "FF0103"),
    ("{} ** {}", ["minus", "0.3"], "FF0104"),
    ("np.arccos({})", ["two"], "FF0105"),
    ("np.arccosh({})", ["zero"], "FF0105"),
    ("np.arctanh({})", ["one"], "FF0106"),
    ("{} ** {}", ["zero", "minus"], "FF0106"),
    ("{} / {}", ["zero", "zero"], "FF0107"),
    ("{} / {}", ["1", "zero"], "FF0108"),
    ("np.reciprocal({})", ["zero"], "FF0108"),
    ("np.exp({})", ["huge"], "FF0201"),
    ("{} * {}", ["half", "2"], "FF0202"),
    ("{} * {}", ["huge", "two"], "FF0204"),
    ("{} + {}", ["huge", "huge"], "FF0204"),
    ("{} / {}", ["huge", "0.1"], "FF0204"),
    ("{} - {}", ["inf", "inf"], "FF0205"),
    ("{} * {}", ["inf", "zero"], "FF0206"),
    ("{} / {}", ["inf", "inf"], "FF0207"),
]
OTHERS = [
    ("np.log1p(-one)", "FF0101"),
    ("huge.astype(np.float32)", "FF0202"),
    ("huge.sum()", "FF0204"),
    ("huge @ huge", "FF0204"),
    ("huge ** 2", "FF0204"),
    ("np.concatenate([inf, -inf]).sum()", "FF0205"),
    ("zero[:0].mean()", "FF0209"),
    ("one[:1].std(ddof=1)", "FF0210"),
    ("np.ldexp(huge, 5)", "FF0204"),
    ("np.float_power(zero, minus)", "FF0106"),
    ("np.float_power(minus, 0.5)", "FF0001"),
]


def finding_for(expression, folder):
    path = folder / script(f"{PRELUDE}result = {expression}\nprint(end='')", folder)
    return outcome(lambda: integration.origin_of_given(runpy.run_path(str(path))["result"], []))[0]


@pytest.mark.parametrize(("form", "operands", "code"), OPERATIONS)
def test_the_code_is_the_same_whether_or_not_the_operands_can_be_read(tmp_path_factory, form, operands, code):
    read = finding_for(form.format(*operands), tmp_path_factory.mktemp("read"))
    unread = finding_for(form.format(*(f"({name} + 0)" for name in operands)), tmp_path_factory.mktemp("unread"))
    assert (read.code, read.message.key) == (code, "numpy.with_operands")
    assert (unread.code, unread.message.key) == (code, "numpy.warning")
    assert read.fix and unread.fix


@pytest.mark.parametrize(("expression", "code"), OTHERS)
def test_reductions_casts_and_operations_with_no_rule(tmp_path, expression, code):
    assert finding_for(expression, tmp_path).code == code


def test_the_cause_gives_real_values_and_never_those_of_an_example(tmp_path_factory):
    read, unread = (finding_for(f"np.log({x})", tmp_path_factory.mktemp("log")) for x in ("minus", "3 * minus"))
    warning = 'NumPy warned "invalid value encountered in log"'
    assert read.cause.startswith("log is given -2 at [0] (3 of 3 values)") and read.cause.endswith(f"{warning}.")
    assert unread.cause == f"{warning}: logarithm of a negative number."


def test_the_advice_is_in_numpys_words(tmp_path):
    assert "np.maximum(" in finding_for("np.sqrt(minus)", tmp_path).fix
