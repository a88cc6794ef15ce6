"""Sparse convolution. It and its two gradients are each other's derivatives, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import caller_of
from torch_pointattn.ops._autograd import Derivatives, bilinear_jvp, is_backward_recorded, selection
from torch_pointattn.ops._dense import column_sums
from torch_pointattn.ops._kernel_map import KernelMap, tensors_of
from torch_pointattn.ops._registration import Signature, ops, register

conv_op = ops.sparse_conv.default
_input_grad = ops._sparse_conv_input_grad.default
_weight_grad = ops._sparse_conv_weight_grad.default
_all_grads = caller_of(ops._sparse_conv_backward.default)  # It has no derivatives.
_CONV, _WEIGHT_GRAD = Signature(conv_op), Signature(_weight_grad)

# The arguments that say who reads whom, in the order that all three operators share.
_ROUTE = "order", "neighbors", "repeats", "coarse_order", "coarse_neighbors", "transposed"


def sparse_conv(
    x: Tensor,
    weight: Tensor,
    kernel_map: KernelMap,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """Convolve: ``out[i] = bias + sum over the taps t of weight[:, t] @ x[the row that t reads]``.

    Args:
        x: ``(N, C_in)``, floating point; a row for each voxel of the map's input.
        weight: ``(C_out, k0, k1, k2, C_in)``, in the dtype of ``x``. Beside a half type it may be
            float32, and its gradient is then float32 too.
        kernel_map: from ``submanifold_map`` or ``strided_map``. A tap without a voxel adds nothing.
        bias: ``(C_out,)``, in a dtype that ``weight`` may have.
        transposed: go from a strided map's output back to its input, through the same taps. ``x``
            then has a row for each output, and every row of a repeated voxel gets the same result.

    Returns:
        ``C_out`` channels for each row, in the dtype of ``x``; differentiable in ``x``, ``weight``
        and ``bias``.

    Examples:
        >>> from torch_pointattn import submanifold_map
        >>> kernel_map = submanifold_map(torch.tensor([[0, 0, 0], [1, 0, 0]]), (3, 1, 1))
        >>> weight = torch.tensor([1.0, 10, 100]).view(1, 3, 1, 1, 1)
        >>> sparse_conv(torch.tensor([[1.0], [2.0]]), weight, kernel_map).tolist()
        [[210.0], [21.0]]
    """
    if not isinstance(kernel_map, KernelMap):
        raise TypeError(
            f"sparse_conv: kernel_map must be a KernelMap, got {type(kernel_map).__name__}; "
            "see submanifold_map, and the first result of strided_map"
        )
    return _conv(x, weight, *tensors_of(kernel_map), transposed, bias)


def _route(signature: Signature, args: Sequence[Any]) -> list[Any]:
    named = signature.bind(args)
    return [named[name] for name in _ROUTE]


def _of_weight(grad: Tensor, x: Tensor, route: Sequence[Any], weight: Tensor) -> Tensor:
    return _weight_grad(grad, x, *route, weight.dtype != x.dtype)


def _conv_backward(
    grad: Tensor, needs: Sequence[bool], *args: Any, skip: Tensor | None = None
) -> tuple[Any, ...]:
    """``skip`` is added to the gradient of ``x``, in a pass that is not recorded."""
    x, weight, *route, bias = given = _CONV.complete(args)
    own = needs[0], needs[1], bias is not None and needs[-1]
    if is_backward_recorded():
        of_x = _input_grad(grad, weight, *route) if own[0] else None
        of_weight = _of_weight(grad, x, route, weight) if own[1] else None
        of_bias = column_sums(grad, bias.dtype != grad.dtype) if own[2] else None
    else:
        bits, arrange = selection(own)
        of_x, of_weight, of_bias = arrange([*_all_grads(grad, bits, skip, *given), None])
    return (of_x, of_weight, *[None] * len(route), of_bias) if own[2] else (of_x, of_weight)


def _conv_jvp(tangents: Sequence[Any], x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    route, along = _route(_CONV, (x, weight, *rest)), _CONV.name(tangents)
    return conv_op(along["x"], weight, *route, along.get("bias")) + conv_op(
        x, along["weight"], *route
    )


def _input_grad_backward(
    grad_x: Tensor, needs: Sequence[bool], grad: Tensor, weight: Tensor, *route: Any
) -> tuple[Tensor | None, ...]:
    return (
        conv_op(grad_x, weight, *route) if needs[0] else None,
        _of_weight(grad, grad_x, route, weight) if needs[1] else None,
    )


def _weight_grad_backward(
    weight: Tensor, needs: Sequence[bool], grad: Tensor, x: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    route = _route(_WEIGHT_GRAD, (grad, x, *rest))
    return (
        conv_op(x, weight, *route) if needs[0] else None,
        _input_grad(grad, weight, *route) if needs[1] else None,
    )


def _fake_conv(*args: Any) -> Tensor:
    given = _CONV.bind(args)
    is_coarse = given["coarse_order"] is not None and not given["transposed"]
    rows = given["coarse_order" if is_coarse else "order"].shape[0]
    return given["x"].new_empty(rows, given["weight"].shape[0])


def _fake_input_grad(grad: Tensor, weight: Tensor, *route: Any) -> Tensor:
    given = dict(zip(_ROUTE, route, strict=True))
    rows = given["coarse_order" if given["transposed"] else "order"].shape[0]
    return grad.new_empty(rows, weight.shape[4])


def _fake_weight_grad(*args: Any) -> Tensor:
    given = _WEIGHT_GRAD.bind(args)
    x, size = given["x"], given["neighbors"].shape[:3]
    dtype = torch.promote_types(x.dtype, torch.float32) if given["widened"] else x.dtype
    return x.new_empty(given["grad"].shape[1], *size, x.shape[1], dtype=dtype)


def _fake_all_grads(grad: Tensor, wanted: int, skip: Any, x: Tensor, *rest: Any) -> list[Tensor]:
    likes = x if skip is None else skip, rest[0], rest[-1]
    return [like.new_empty(like.shape) for i, like in enumerate(likes) if wanted >> i & 1]


CONV = Derivatives(_conv_backward, _conv_jvp)
_conv = register(conv_op, fake=_fake_conv, derivatives=CONV, features=["x"])
register(ops._sparse_conv_backward.default, fake=_fake_all_grads)
register(
    _input_grad,
    fake=_fake_input_grad,
    derivatives=Derivatives(_input_grad_backward, bilinear_jvp(_input_grad, [0], [1])),
)
register(
    _weight_grad,
    fake=_fake_weight_grad,
    derivatives=Derivatives(_weight_grad_backward, bilinear_jvp(_weight_grad, [0], [1])),
)
