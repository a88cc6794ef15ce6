"""The ``ptr`` converters."""

import torch
from torch import Tensor


def ptr_from_offset(offset: Tensor) -> Tensor:
    """(B,) -> (B + 1,)."""
    return torch.cat([offset.new_zeros(1), offset])


def ptr_from_batch(batch: Tensor, num_clouds: int) -> Tensor:
    """(N,) -> (num_clouds + 1,)."""
    clouds = torch.arange(num_clouds + 1, dtype=batch.dtype, device=batch.device)
    return torch.searchsorted(batch.contiguous(), clouds).to(batch.dtype)


def batch_from_ptr(ptr: Tensor, num_points: int) -> Tensor:
    """(B + 1,) -> (num_points,)."""
    return torch.repeat_interleave(ptr.diff(), output_size=num_points)
