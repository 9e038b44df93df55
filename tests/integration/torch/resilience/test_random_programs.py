"""The planted fault's operation, line, module, phase, step and sample are all found."""

import os

import generated
import pytest
from verdicts import check
from watched import fault_of, unharmed


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 40))))
def test_the_origin_is_found_and_the_program_without_it_is_healthy(tmp_path, seed):
    case = generated.case(seed, tmp_path / "train.py")
    fault = fault_of(lambda: case.train([case.fault["sample"]]), on_fault="stop", capsule_limit=0)
    check(fault, confidence="reproduced", line="# planted", **case.fault)
    unharmed(lambda: case.train([]), steps=case.steps)
