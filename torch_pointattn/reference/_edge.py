"""Edge operators and ``index_mul``."""

import torch
from torch import Tensor

from torch_pointattn.reference._ptr import batch_from_ptr


def look_up(table: Tensor, rel: Tensor) -> Tensor:
    """(A, L, H, D), (E, A) -> (E, H, D)."""
    rows = [table[axis][rel[:, axis].long()] for axis in range(table.shape[0])]
    return sum(rows[1:], rows[0])


def sum_rows(terms: Tensor, row: Tensor, num_rows: int) -> Tensor:
    """(E, ...), (E,) -> (num_rows, ...)."""
    return terms.new_zeros(num_rows, *terms.shape[1:]).index_add(0, row.long(), terms)


def padded(x: Tensor) -> Tensor:
    """Append a row of zeros, which index -1 then picks."""
    return torch.cat([x, x.new_zeros(1, *x.shape[1:])])


def rows_at(x: Tensor, index: Tensor) -> Tensor:
    """Return ``x[index]``. Index -1 picks a row for the caller to mask, also if ``x`` has none."""
    return (x if x.shape[0] else padded(x))[index]


def edge_dot(q: Tensor, k: Tensor, row: Tensor, col: Tensor) -> Tensor:
    """(N, H, D), (M, H, D), (E,), (E,) -> (E, H)."""
    return (padded(q)[row] * padded(k)[col]).sum(-1)


def edge_aggregate(weight: Tensor, v: Tensor, row: Tensor, col: Tensor, num_rows: int) -> Tensor:
    """(E, H), (M, H, D), (E,), (E,) -> (num_rows, H, D)."""
    return sum_rows(weight[..., None] * padded(v)[col], row + 1, num_rows + 1)[1:]


def edge_table_dot(x: Tensor, table: Tensor, index: Tensor, rel: Tensor) -> Tensor:
    """(N, H, D), (A, L, H, D), (E,), (E, A) -> (E, H)."""
    return (padded(x)[index] * look_up(table, rel)).sum(-1)


def edge_table_aggregate(
    weight: Tensor, table: Tensor, index: Tensor, rel: Tensor, num_rows: int
) -> Tensor:
    """(E, H), (A, L, H, D), (E,), (E, A) -> (num_rows, H, D)."""
    return sum_rows(weight[..., None] * look_up(table, rel), index + 1, num_rows + 1)[1:]


def edge_softmax(logits: Tensor, ptr: Tensor) -> Tensor:
    """(E, H), (N + 1,) -> (E, H)."""
    row, num_rows = batch_from_ptr(ptr, logits.shape[0]).long(), ptr.shape[0] - 1
    lowest = logits.new_full((num_rows, logits.shape[1]), torch.finfo(logits.dtype).min)
    highest = lowest.scatter_reduce(0, row[:, None].expand_as(logits), logits.detach(), "amax")
    powers = (logits - highest[row]).exp()
    sums = sum_rows(powers, row, num_rows)
    return powers / sums.masked_fill(sums == 0, 1)[row]


def index_mul(x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    """(N, ...), (E, ...), (E,) -> (E, ...)."""
    return x[index] * y
