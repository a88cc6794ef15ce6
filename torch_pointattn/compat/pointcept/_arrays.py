"""NumPy on (N, 3) arrays. It is ten times as fast down a column as across the short rows."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import grid_sample

# The keys that Pointcept takes to have a row for each point, unless a sample says otherwise.
_PER_POINT = "coord", "color", "normal", "superpoint", "strength", "segment", "instance"
_ROWS_AT_ONCE = 8192  # Their temporary arrays stay in the cache.
_SIDE_BY_SIDE = 512

# Once glibc has seen a block this large freed, it reuses the memory of a sample's arrays. Until
# then it hands them back to the system, and their page faults cost a fifth of the loader's time.
np.empty(30 << 20, np.uint8)


def is_usual(x: Any) -> bool:
    """Tell whether this is what our transforms are written for: some rows of three floats."""
    is_array = type(x) is np.ndarray and x.dtype in (np.float32, np.float64)
    return is_array and x.ndim == 2 and x.shape[0] > 0 and x.shape[1] == 3


def _widened(x: Any) -> tuple[Any, Any]:
    """Return a view with many rows side by side in each, for vector instructions, and the rest."""
    rows = len(x) // _SIDE_BY_SIDE * _SIDE_BY_SIDE if x.flags.c_contiguous else 0
    return x[:rows].reshape(-1, 3 * _SIDE_BY_SIDE), x[rows:]


def bounds(x: Any) -> tuple[Any, Any]:
    """Return the lowest and the highest value of each column."""
    wide, rest = _widened(x)
    if len(wide):
        x = np.concatenate([wide.min(0).reshape(-1, 3), wide.max(0).reshape(-1, 3), rest])
    return np.array([column.min() for column in x.T]), np.array([column.max() for column in x.T])


def fnv_hash(voxels: Any) -> Any:
    """Return the 64-bit FNV-1 hash of each row of int64, taking a number for each byte."""
    keys = np.full(len(voxels), 0xCBF29CE484222325, np.uint64)
    for column in voxels.view(np.uint64).T:
        keys *= np.uint64(0x100000001B3)
        keys ^= column
    return keys


def shift(x: Any, amounts: Any) -> None:
    """Add a number to each column, in place."""
    (wide, rest), amounts = _widened(x), np.broadcast_to(amounts, 3)
    wide += np.tile(amounts, _SIDE_BY_SIDE)
    for column, amount in zip(rest.T, amounts[:, None], strict=True):
        column += amount


def product(x: Any, matrix: Any) -> Any:
    """Return ``x @ matrix`` in float64.

    For a large product, BLAS starts a thread for each core in each worker. They then spin, and take
    the cores from the other workers and the trainer. A part of this size stays on one thread.
    """
    result = np.empty(x.shape)
    for first in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        np.matmul(np.asarray(x[rows], float), matrix, out=result[rows])
    return result


def normal_noise(rows: int, deviation: float) -> Any:
    """Draw (rows, 3) by PyTorch, which is five times as fast. NumPy's generator seeds it."""
    generator = torch.Generator().manual_seed(int(np.random.randint(2**32, dtype=np.int64)))
    noise = torch.empty(rows, 3, dtype=torch.float32, device="cpu").normal_(generator=generator)
    return noise.mul_(deviation).numpy()


def nearest(xyz: Any, centre: Any, count: int) -> Any:
    """Return the rows of the points that are nearest to a centre, the nearest first."""
    x, y, z = (np.square(column - at) for column, at in zip(xyz.T, centre[:, None], strict=True))
    x += y
    x += z
    return np.argsort(x)[:count]


def rows_of(x: Any, index: Any) -> Any:
    """Return ``x[index]``."""
    if type(x) is not np.ndarray or not x.flags.c_contiguous or x.dtype.hasobject:
        return x[index]
    if 4 * len(index) > len(x):  # Reading the cache lines in order first halves the whole time.
        x.reshape(-1).view(np.uint8)[::64].max(initial=0)
    return x.take(index, 0)


def keys_of_rows(sample: dict[str, Any]) -> list[str]:
    """Return the keys of all that the sample has for each point."""
    return [key for key in sample.setdefault("index_valid_keys", [*_PER_POINT]) if key in sample]


def selected(sample: dict[str, Any], index: Any) -> dict[str, Any]:
    """Return these rows of all that the sample has for each point."""
    return {key: rows_of(sample[key], index) for key in keys_of_rows(sample)}


def blurred(field: Any) -> Any:
    """Average (X, Y, Z, C) over 3 x 3 x 3 cells twice, with zeros beyond the edges."""
    for axis in (0, 1, 2) * 2:
        before = field.swapaxes(0, axis)
        after = before.copy(order="K")
        after[1:] += before[:-1]
        after[:-1] += before[1:]
        field = after.swapaxes(0, axis)
    return field / 3**6


def displace(xyz: Any, field: Any, start: Any, step: Any) -> None:
    """Add to each point the trilinear interpolation of an (X, Y, Z, 3) field, in place.

    PyTorch vectorises only the bilinear one. So the field's layers of equal x lie one below the
    other in an image, and a pixel has the channels of two neighbouring layers.
    """
    layers, (height, width) = len(field) - 1, field.shape[1:3]
    channels = torch.from_numpy(field).permute(3, 0, 1, 2).double()
    image = (
        torch.cat([channels[:, :-1], channels.diff(dim=1)]).reshape(1, 6, -1, width).contiguous()
    )
    scale_y, scale_z = 2 / (layers * height - 1), 2 / (width - 1)
    for first in range(0, len(xyz), _ROWS_AT_ONCE):
        columns = xyz[first : first + _ROWS_AT_ONCE].T
        x, y, z = cells = np.subtract(columns, start[:, None], order="C", dtype=float)
        cells *= np.array([1, scale_y, scale_z])[:, None] / step[:, None]
        layer, grid = np.minimum(np.floor(x), layers - 1), np.empty((1, 1, len(x), 2))
        np.subtract(z, 1, out=grid[0, 0, :, 0])
        np.add(y, layer * (height * scale_y) - 1, out=grid[0, 0, :, 1])
        found = grid_sample(image, torch.from_numpy(grid), "bilinear", "border", True)
        moves, slopes = found.numpy().reshape(2, 3, -1)
        slopes *= x - layer
        moves += slopes
        for column, move in zip(columns, moves, strict=True):
            column += move
