"""Finding the program's objects of a class, which every diagnosis does to name them."""

import gc
import os
import resource
import sys

import pytest

from firstfault._native import find_instances


class Part:
    pass


class Wheel(Part):
    pass


def test_objects_of_every_age_and_of_subclasses_are_found_once():
    parts = []
    for generation in (2, 0, None):
        parts += [Part(), Wheel()]
        if generation is not None:
            gc.collect(generation)
    assert sorted(map(id, find_instances(Part, Wheel))) == sorted(map(id, parts))
    assert sorted(map(id, find_instances(Wheel))) == sorted(map(id, parts[1::2]))
    parts.clear()
    assert find_instances(Part) == []


def test_the_programs_own_settings_of_the_collector_change_nothing():
    part, before = Part(), gc.get_threshold()
    try:
        for thresholds in ((1, 1, 1), (0, 0, 0)):
            gc.set_threshold(*thresholds)
            assert find_instances(Part) == [part]
    finally:
        gc.set_threshold(*before)


@pytest.mark.skipif(sys.version_info[:2] == (3, 14), reason="its collector's lists are not read")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_copy_the_heap():
    heap = [[] for _ in range(1_000_000)]
    pages = len(heap) * sys.getsizeof([]) // resource.getpagesize()
    if (child := os.fork()) == 0:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        find_instances(Part)
        os._exit(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before > pages / 10)
    assert os.waitpid(child, 0)[1] == 0
