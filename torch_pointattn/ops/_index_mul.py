"""Gather and multiply, with fused first and second derivatives."""

from collections.abc import Sequence

from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives, bilinear_jvp
from torch_pointattn.ops._registration import ops, register

_mul = ops.index_mul.default
_backward = ops._index_mul_backward.default
_double_backward = ops._index_mul_double_backward.default

_Grads = tuple[Tensor | None, ...]


def index_mul(x: Tensor, y: Tensor, index: Tensor) -> Tensor:
    """Return ``x[index] * y`` without storing ``x[index]``.

    Args:
        x: ``(N, ...)``, floating point.
        y: ``(E, ...)``, same trailing sizes, dtype and device; nothing is broadcast.
        index: ``(E,)`` in ``[0, N)``.

    Returns:
        The shape of ``y``; differentiable in ``x`` and ``y``.

    Examples:
        >>> x, y = torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [4.0], [5.0]])
        >>> index_mul(x, y, torch.tensor([0, 0, 1])).tolist()
        [[3.0], [4.0], [10.0]]
    """
    return _mul(x, y, index)


def _first(grad: Tensor, needs: Sequence[bool], x: Tensor, y: Tensor, index: Tensor) -> _Grads:
    return _backward(grad, x, y, index) if needs[0] else (None, _mul(x, grad, index))


def _second(
    grads: _Grads, needs: Sequence[bool], grad: Tensor, x: Tensor, y: Tensor, index: Tensor
) -> _Grads:
    grad_grad_x, grad_grad_y = grads
    if grad_grad_x is not None and grad_grad_y is not None:
        return _double_backward(grad_grad_x, grad_grad_y, grad, x, y, index)
    if grad_grad_x is not None:
        return _mul(grad_grad_x, y, index), None, _mul(grad_grad_x, grad, index)
    if grad_grad_y is not None:
        grad_x, grad_grad = _backward(grad_grad_y, x, grad, index)
        return grad_grad, grad_x
    return ()


def _third(
    grads: Sequence[Tensor],
    needs: Sequence[bool],
    grad_grad_x: Tensor,
    grad_grad_y: Tensor,
    grad: Tensor,
    x: Tensor,
    y: Tensor,
    index: Tensor,
) -> _Grads:
    # With F(x, y, g) = sum(x[index] * y * g), whose derivatives in x and y _backward gives, this is
    # the gradient of F(ggx, y, a) + F(x, ggy, a) + F(b, ggy, grad) + F(ggx, c, grad).
    a, b, c = grads
    of_ggx, of_y = _backward(a, grad_grad_x, y, index)
    of_x, of_ggy = _backward(a, x, grad_grad_y, index)
    more_of_ggx, more_of_ggy = _backward(grad, b, c, index)
    of_grad = _mul(b, grad_grad_y, index) + _mul(grad_grad_x, c, index)
    return of_ggx + more_of_ggx, of_ggy + more_of_ggy, of_grad, of_x, of_y


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


register(
    _mul,
    fake=lambda x, y, index: y.new_empty(y.shape),
    derivatives=Derivatives(_first, bilinear_jvp(_mul, [0], [1])),
    features=["x", "y"],
)
register(ops._index_mul_into.default, fake=lambda out, x, y, index: None)
register(
    _backward,
    fake=lambda grad, x, y, index: _like(x, y),
    derivatives=Derivatives(_second, bilinear_jvp(_backward, [0], [1, 2]), fill_missing=False),
)
register(
    _double_backward,
    fake=lambda grad_grad_x, grad_grad_y, grad, x, y, index: _like(y, x, y),
    derivatives=Derivatives(_third, bilinear_jvp(_double_backward, [0, 1], [2, 3, 4])),
)
