"""The one helper of torch_scatter that other code imports."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """Expand an index to the shape of ``other``. A vector lies along ``dim``."""
    leading = dim % other.dim() if src.dim() == 1 else 0
    shape = [1] * leading + list(src.shape)
    return src.reshape(shape + [1] * (other.dim() - len(shape))).expand(other.shape)
