"""The sizes to which batches are padded.

Padding wastes a share of every step, and each capacity costs a few steps once, for its recording.
"""

from collections import deque
from operator import gt
from statistics import fmean, pstdev

import torch

Sizes = tuple[int, ...]

MOST_CAPACITIES = 16
_SPARE = 0.06  # of each size, in a capacity that is chosen for one batch
_WIDE_SPARE = 0.15  # in the largest, for all but the points: those sizes vary more
_DEVIATIONS = 4  # from the batches' mean, which the largest capacity aims for when it is outgrown
_MOST_WASTE = 0.15  # beyond which a batch gets a capacity of its own at once
_FIRST_REVIEW, _REMEMBERED = 16, 256  # in batches. Each further review sees new ones only.
_SPARE_IN_REVIEW = 0.01
_FIRST_GAIN, _LATER_GAIN = 0.015, 0.003  # of the mean step, for which a review adds a capacity


def _holds(capacity: Sizes, sizes: Sizes) -> bool:
    return all(map(gt, capacity, sizes))


def _with_spare(sizes: Sizes, share: float) -> Sizes:
    return tuple(size + 2 + int(share * size) for size in sizes)


def _cost(sizes: Sizes) -> float:
    """Coarser levels are wider, so a level's part of a step goes roughly with its rows' root.

    A step grows by twice the share that this does.
    """
    return sum(size**0.5 for size in sizes)


class Capacities:
    """Learns from the batches which capacities repay their recordings.

    Attributes:
        chosen: those in use. The first holds all the others.
    """

    def __init__(self) -> None:
        self.chosen: list[Sizes] = []
        self._batches: deque[Sizes] = deque(maxlen=_REMEMBERED)
        self._count = 0

    def choose(self, sizes: Sizes) -> Sizes:
        """Return the capacity for the next batch. It exceeds each of the sizes."""
        self._batches.append(sizes)
        self._count += 1
        if not (self.chosen and _holds(self.chosen[0], sizes)):
            self.chosen[:1] = [self._largest(sizes)]
        if self._count == _FIRST_REVIEW or self._count % _REMEMBERED == 0:
            self._review(_FIRST_GAIN if self._count == _FIRST_REVIEW else _LATER_GAIN)
        best = min((x for x in self.chosen if _holds(x, sizes)), key=_cost)
        own = self._within_largest(sizes, _SPARE)
        is_wasteful = _cost(best) > (1 + _MOST_WASTE / 2) * _cost(own)
        if is_wasteful and len(self.chosen) < MOST_CAPACITIES // 2:
            self.chosen.append(best := own)
        return best

    def _within_largest(self, sizes: Sizes, spare: float) -> Sizes:
        return tuple(map(min, _with_spare(sizes, spare), self.chosen[0]))

    def _largest(self, sizes: Sizes) -> Sizes:
        """Outgrowing it costs all recordings, and its spare costs memory."""
        if not self.chosen:
            return _with_spare(sizes[:1], _SPARE) + _with_spare(sizes[1:], _WIDE_SPARE)
        likely = (int(fmean(x) + _DEVIATIONS * pstdev(x)) for x in zip(*self._batches, strict=True))
        wanted = map(min, likely, _with_spare(sizes, _WIDE_SPARE))
        return tuple(map(max, wanted, _with_spare(sizes, _SPARE), self.chosen[0]))

    def _review(self, least_gain: float) -> None:
        """Add the capacities that would have saved the remembered batches the most."""
        batches = torch.tensor([*self._batches], dtype=torch.float64, device="cpu")
        # A candidate holds the smallest few batches, by one of the sizes or by all together.
        orders = torch.cat([batches, batches.sqrt().sum(1, keepdim=True)], 1).argsort(0)
        peaks = batches[orders].cummax(0).values.flatten(0, 1).long().tolist()
        candidates = [self._within_largest(x, _SPARE_IN_REVIEW) for x in {*map(tuple, peaks)}]
        rooms = batches.new_tensor(self.chosen + candidates)[:, None]
        costs = rooms.sqrt().sum(2).where((rooms > batches).all(2), torch.inf)
        now, costs = costs[: len(self.chosen)].amin(0), costs[len(self.chosen) :]
        while len(self.chosen) < MOST_CAPACITIES:
            total, best = costs.minimum(now).sum(1).min(0)
            if total > (1 - least_gain / 2) * now.sum():
                return
            self.chosen.append(candidates[best])
            now = now.minimum(costs[best])
