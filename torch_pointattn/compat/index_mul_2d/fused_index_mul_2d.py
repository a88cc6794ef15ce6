"""Raw entry points, each for every floating type.

They add into ``grad_in1``, and overwrite their other outputs.
"""

import torch
from torch import Tensor

from torch_pointattn.compat._adapter import adapter, deliver
from torch_pointattn.compat.index_mul_2d.index_mul_2d import index_mul_2d_backward
from torch_pointattn.ops._registration import ops


@adapter({"x": "in1", "y": "in2", "index": "idx1"}, keep_types=True)
@torch.no_grad()
def float_forward(out: Tensor, in1: Tensor, in2: Tensor, idx1: Tensor) -> None:
    ops._index_mul_into(out, in1, in2, idx1)


@adapter(keep_types=True)
@torch.no_grad()
def float_backward(
    grad_in1: Tensor, grad_in2: Tensor, grad_out: Tensor, in1: Tensor, in2: Tensor, idx1: Tensor
) -> None:
    of_in1, of_in2 = index_mul_2d_backward(in1, in2, idx1, grad_out)
    deliver([("grad_in2", grad_in2, of_in2)], add=[("grad_in1", grad_in1, of_in1)])


@adapter(
    {
        "x": "in1",
        "y": "in2",
        "index": "idx1",
        "grad": "grad_out",
        "grad_grad_x": "grad_grad_in1",
        "grad_grad_y": "grad_grad_in2",
    },
    keep_types=True,
)
@torch.no_grad()
def float_backward_backward(
    grad_grad_out: Tensor,
    grad_in1: Tensor,
    grad_in2: Tensor,
    grad_out: Tensor,
    grad_grad_in1: Tensor,
    grad_grad_in2: Tensor,
    in1: Tensor,
    in2: Tensor,
    idx1: Tensor,
) -> None:
    of_out, of_in1, of_in2 = ops._index_mul_double_backward(
        grad_grad_in1, grad_grad_in2, grad_out, in1, in2, idx1
    )
    deliver(
        overwrite=[("grad_grad_out", grad_grad_out, of_out), ("grad_in2", grad_in2, of_in2)],
        add=[("grad_in1", grad_in1, of_in1)],
    )


half_forward = float_forward
half_backward = float_backward
half_backward_backward = float_backward_backward
