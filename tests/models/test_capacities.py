"""The sizes that ``Replayed`` pads to hold their batches, and become few and tight."""

import random
from statistics import mean

import pytest

from torch_pointattn.models._capacities import MOST_CAPACITIES, Capacities


def batches(count, spread):
    draw = random.Random(0)
    for _ in range(count):
        scale = draw.uniform(1 - spread, 1 + spread)
        yield (*(int(x * scale * draw.uniform(0.97, 1.03)) for x in (128_000, 38_000, 700)), 5)


@pytest.mark.parametrize(("spread", "most_waste"), [(0, 0.03), (0.15, 0.05), (0.6, 0.12)])
def test_capacities_hold_their_batches_and_settle(spread, most_waste):
    capacities, used, wastes = Capacities(), set(), []
    for sizes in batches(600, spread):
        capacity = capacities.choose(sizes)
        assert all(map(int.__gt__, capacity, sizes))
        assert all(map(int.__le__, capacity, capacities.chosen[0]))
        used.add(capacity), wastes.append(capacity[0] / sizes[0] - 1)
    assert len(capacities.chosen) <= MOST_CAPACITIES
    assert len(used) < MOST_CAPACITIES + 6
    assert mean(wastes[300:]) < most_waste


def test_empty_batches_among_others():
    capacities = Capacities()
    for sizes in [(0, 0, 0), (90, 7, 1), (0, 0, 1), (5000, 5000, 2)] * 5:
        assert all(map(int.__gt__, capacities.choose(sizes), sizes))
