"""apex's ``contrib.index_mul_2d``, and its extension ``fused_index_mul_2d``."""

from torch_pointattn.compat.index_mul_2d.fused_index_mul_2d import (
    float_backward,
    float_backward_backward,
    float_forward,
    half_backward,
    half_backward_backward,
    half_forward,
)
from torch_pointattn.compat.index_mul_2d.index_mul_2d import (
    IndexMul2d_,
    IndexMul2dBackward_,
    index_mul_2d,
    index_mul_2d_backward,
)

__all__ = [
    "IndexMul2dBackward_",
    "IndexMul2d_",
    "float_backward",
    "float_backward_backward",
    "float_forward",
    "half_backward",
    "half_backward_backward",
    "half_forward",
    "index_mul_2d",
    "index_mul_2d_backward",
]
