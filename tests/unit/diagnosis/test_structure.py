"""One sample is compared with the others by its fields, shapes and types."""

import collections
import dataclasses

import numpy as np
import pytest

from firstfault._diagnosis.exceptions.structure import Usual, structure_of

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Clip:
    audio: object


def record(**changes):
    return {"image": np.zeros((3, 8, 8), "f4"), "ids": [1, 2, 3], "label": 1} | changes


def first_difference(sample, others, share=1.0):
    found = Usual(map(structure_of, others), share).differences(structure_of(sample))
    return found and (found[0].aspect, found[0].path, found[0].own, found[0].usual)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        (record(), []),
        (record(image=np.zeros((1, 8, 8), "f4")), ("shape", "['image']", "[1, 8, 8]", "[3, 8, 8]")),
        (record(image=np.zeros((8, 8), "f4")), ("shape", "['image']", "[8, 8]", "[3, 8, 8]")),
        (record(image=np.zeros((3, 8, 8), "u1")), ("dtype", "['image']", "uint8", "float32")),
        (record(ids=[1, 2]), ("shape", "['ids']", "[2]", "[3]")),
        (record(ids=[1, None, 3]), ("dtype", "['ids']", "a list of None and int", "a list of int")),
        (record(label="1"), ("type", "['label']", "str", "int")),
        (record(label=None, ids=[1]), ("none", "['label']", "None", "int")),
        (record(note=""), ("extra", "['note']", "", "")),
        ({"image": record()["image"], "ids": [1, 2, 3]}, ("missing", "['label']", "", "")),
        (None, ("none", "", "None", "dict")),
    ],
)
def test_the_likeliest_cause_comes_first(sample, expected):
    assert first_difference(sample, [record(), record()]) == expected


@pytest.mark.parametrize(
    ("make", "path"),
    [(lambda x: (x, 0), "[0]"), (lambda x: [x, 0], "[0]"), (lambda x: Pair(0, x), ".y"), (Clip, ".audio")],
)
def test_a_length_that_varies_among_the_others_is_no_difference(make, path):
    others = [make(np.zeros((length, 80))) for length in (5, 9, 7)]
    assert first_difference(make(np.zeros((11, 80))), others) == []
    assert first_difference(make(np.zeros((11, 40))), others) == ("shape", path, "[11, 40]", "[*, 80]")
    assert Usual(map(structure_of, others)).varying() == {path: ["[5, 80]", "[9, 80]", "[7, 80]"]}


def test_a_share_lets_the_odd_samples_be_among_the_others():
    samples = [record()] * 18 + [record(ids=[1]), record(note="")]
    assert [first_difference(sample, samples) for sample in samples[-2:]] == [[], []]
    assert [first_difference(sample, samples, 0.9)[:2] for sample in samples[-2:]] == [
        ("shape", "['ids']"),
        ("extra", "['note']"),
    ]


def test_the_wording_has_the_field_and_both_shapes():
    (found,) = Usual([structure_of(record())]).differences(structure_of(record(ids=[1])))
    assert found.message().cause == "sample['ids'] has the shape [1], and in the other samples it has [3]."
    assert (found.bad_value().problem, found.bad_value().expected) == ("shape", "[3]")


@pytest.mark.parametrize(
    ("own", "usual", "is_image"),
    [
        ((1, 8, 8), (3, 8, 8), True),
        ((8, 8), (8, 8, 3), True),
        ((8, 8, 4), (8, 8, 3), True),
        ((3, 8, 7), (3, 8, 8), False),
    ],
)
def test_an_image_with_other_channels_is_to_be_converted(own, usual, is_image):
    (found,) = Usual([structure_of(np.zeros(usual))]).differences(structure_of(np.zeros(own)))
    assert ('convert("RGB")' in found.message().fix) == is_image
