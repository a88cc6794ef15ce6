"""The dense layers of a network, fused with their norms, activations, drop paths and residuals."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_pointattn._torch_internals import OpOverload, caller_of, without_autocast
from torch_pointattn.ops import _dense_formulas as formulas
from torch_pointattn.ops._autograd import (
    Derivatives,
    gradients_through,
    is_backward_recorded,
    selection,
)
from torch_pointattn.ops._registration import Signature, autocast_type, library, ops, register

feed_forward_op = ops.feed_forward.default
linear_norm_op = ops.linear_norm.default
_feed_forward_backward = caller_of(ops._feed_forward_backward.default)
_linear_norm_backward = caller_of(ops._linear_norm_backward.default)
column_sums = caller_of(ops._column_sums.default)  # (x, widened) gives x.sum(0)
# (moments, running_mean, running_var, num_batches_tracked, momentum) moves those three.
track_moments = ops._track_moments.default

_FEED_FORWARD, _LINEAR_NORM = Signature(feed_forward_op), Signature(linear_norm_op)
_Grads = Sequence[Tensor | None]

# What the operators take as ``dtype``.
TYPE_NAMES: dict[torch.dtype | None, str] = {
    getattr(torch, name): name for name in ("float16", "bfloat16", "float32", "float64")
}


def feed_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    hidden_weight: Tensor | None = None,
    hidden_bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    noise: Tensor | None = None,
    drop_rate: float = 0.0,
    norm: str = "none",
    eps: float = 1e-5,
    activation: str = "none",
) -> Tensor:
    """Apply a linear layer, with what a transformer puts around it. Each other part is optional::

        h = layer_norm(x, norm_weight, norm_bias, eps)
        h = activation(h @ hidden_weight.T + hidden_bias)
        out = residual + drop_path(h @ weight.T + bias)

    The backward pass keeps only ``x``, and finds the rest again. The products take the type of
    ``x``, or under autocast its type. Beside a half type, every other tensor may be float32.

    Args:
        x: ``(N, C)``, floating point.
        weight: ``(C_out, C)``, or ``(C_out, C_hidden)``.
        bias: ``(C_out,)``.
        hidden_weight: ``(C_hidden, C)``.
        hidden_bias: ``(C_hidden,)``.
        norm_weight: ``(C,)``.
        norm_bias: ``(C,)``.
        residual: ``(N, C_out)``.
        noise: ``(N,)``, uniform in ``[0, 1)``. Drop path gives zeros for a row whose noise is below
            ``drop_rate``, and divides the others by ``1 - drop_rate``. It has no gradient.
        drop_rate: in ``[0, 1)``.
        norm: ``"none"`` or ``"layer"``.
        eps: is added to the variance.
        activation: of the hidden layer; ``"none"``, ``"relu"`` or ``"gelu"``.

    Returns:
        ``(N, C_out)`` in the type of the products, or in that of a wider ``residual``.

    Examples:
        >>> x, weight = torch.tensor([[1.0, -2.0]]), torch.eye(2)
        >>> feed_forward(x, weight, hidden_weight=weight, activation="relu", residual=x).tolist()
        [[2.0, -2.0]]
    """
    hidden, affine = (hidden_weight, hidden_bias), (norm_weight, norm_bias)
    return feed_forward_op(
        x, weight, bias, *hidden, *affine, residual, noise, drop_rate, norm, eps, activation
    )


def linear_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    residual: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    noise: Tensor | None = None,
    valid: Tensor | None = None,
    drop_rate: float = 0.0,
    norm: str = "layer",
    eps: float = 1e-5,
    activation: str = "none",
) -> Tensor:
    """Apply a linear layer, a norm and an activation. Each part is optional::

        h = normalise(x @ weight.T + bias) * norm_weight + norm_bias
        out = activation(residual + drop_path(h))

    Types, and the arguments that it shares with ``feed_forward``, are as there.

    Args:
        x: ``(N, C)``, floating point.
        weight: ``(C_out, C)``.
        bias: ``(C_out,)``, like the norm's parameters and statistics.
        norm_weight: with ``norm="none"`` it is a layer scale.
        norm_bias: is added after it.
        residual: ``(N, C_out)``.
        mean: for ``norm="batch"``; by default that of the valid rows.
        variance: goes with ``mean``.
        noise: ``(N,)``, for drop path.
        valid: ``(N,)`` bool. The other rows are padding, for which ``h`` is zeros.
        drop_rate: in ``[0, 1)``.
        norm: ``"layer"``, ``"batch"`` or ``"none"``.
        eps: is added to the variance.
        activation: ``"none"``, ``"relu"`` or ``"gelu"``.

    Returns:
        ``(N, C_out)``. Through ``torch.ops`` it also gives the batch's mean, variance and count as
        ``(3, C_out)``, if it has measured them.

    Examples:
        >>> linear_norm(torch.tensor([[1.0], [3.0]]), norm="batch", eps=0).tolist()
        [[-1.0], [1.0]]
    """
    tensors = x, weight, bias, norm_weight, norm_bias, residual, mean, variance, noise, valid
    return linear_norm_op(*tensors, drop_rate, norm, eps, activation)[0]


def _refuse_noise(caller: str) -> NoReturn:
    raise RuntimeError(f"{caller}: noise has no gradient, but requires one; detach it")


def _keep_feed_forward(out: Tensor, *args: Any) -> tuple[Any, ...]:
    kept = _FEED_FORWARD.complete(args)
    kept[7] = None  # The residual's gradient is that of the result.
    return tuple(kept)


def _feed_forward_gradients(
    grad: Tensor, needs: Sequence[bool], *args: Any, skip: Tensor | None = None
) -> tuple[Any, ...]:
    """``skip`` is added to the gradient of ``x``, in a pass that is not recorded."""
    own = tuple(needs[:7])
    if True in needs[8:9]:
        _refuse_noise("feed_forward")
    if True not in own:
        grads: _Grads = [None] * len(own)
    elif is_backward_recorded():
        grads = gradients_through(formulas.feed_forward, grad, own, args)
    else:
        bits, arrange = selection(own)
        grads = arrange([*_feed_forward_backward(grad, bits, *args[:7], skip, *args[8:]), None])
    return (*grads, grad) if True in needs[7:8] else tuple(grads)


def _keep_linear_norm(outputs: Sequence[Tensor], *args: Any) -> tuple[Any, ...]:
    kept = _LINEAR_NORM.complete(args)
    if kept[13] == "none":  # Without an activation, the residual's gradient is that of the result.
        kept[5] = None
    if kept[6] is not None:  # Running statistics may move before the backward pass.
        kept[6:8] = [x if x.requires_grad else x.clone() for x in kept[6:8]]
    return outputs[1], *kept


def _linear_norm_gradients(
    grads: _Grads, needs: Sequence[bool], moments: Tensor, *args: Any
) -> tuple[Any, ...]:
    if (grad := grads[0]) is None:
        return ()
    if True in needs[8:9]:
        _refuse_noise("linear_norm")
    own = [needed and x is not None for needed, x in zip(needs[:8], args, strict=False)]
    if not any(own):
        found: list[Tensor | None] = [None] * len(own)
    elif is_backward_recorded():
        found = gradients_through(lambda *x: formulas.linear_norm(*x)[0], grad, own, args)
    elif any(own[6:]):
        found = _with_statistics(grad, own, moments, args)
    else:
        found = _linear_norm_kernel(grad, moments, own, args)
    if any(needs[5:6]) and args[5] is None:
        found[5] = grad
    return tuple(found)


def _linear_norm_kernel(
    grad: Tensor, moments: Tensor, needs: list[bool], args: Sequence[Any]
) -> list[Any]:
    bits, arrange = selection((*needs, False))  # One place alone would not give a tuple.
    return [*arrange([*_linear_norm_backward(grad, moments, bits, *args), None])[:-1]]


def _with_statistics(
    grad: Tensor, needs: list[bool], moments: Tensor, args: Sequence[Any]
) -> list[Tensor | None]:
    """The gradients of a given mean and variance follow from those of the norm's parameters."""
    x, weight, bias, gain, shift, residual, mean, variance, *rest = args
    gain = torch.ones_like(mean) if gain is None else gain
    args = x, weight, bias, gain, mean * 0 if shift is None else shift, residual, mean, variance
    asked = [*needs[:3], True, True, needs[5]]
    found = _linear_norm_kernel(grad, moments, asked, (*args, *rest))
    scale = (variance + rest[4]).rsqrt()
    found += [-found[4] * gain * scale, -found[3] * gain * scale.square() / 2]
    return [x if needed else None for x, needed in zip(found, needs, strict=False)]


def _fake_feed_forward(*args: Any) -> Tensor:
    given = _FEED_FORWARD.bind(args)
    dtype = formulas.result_type(given["x"], given["residual"], False, given["dtype"])
    return given["x"].new_empty(given["x"].shape[0], given["weight"].shape[0], dtype=dtype)


def _fake_linear_norm(*args: Any) -> tuple[Tensor, Tensor]:
    given = _LINEAR_NORM.bind(args)
    x, weight, dtype = given["x"], given["weight"], given["dtype"]
    width = x.shape[1] if weight is None else weight.shape[0]
    out_type = formulas.result_type(x, given["residual"], given["widened"], dtype)
    rows = 3 if given["norm"] == "batch" and given["mean"] is None else 0
    moments = x.new_empty(rows, width, dtype=formulas.result_type(x, None, True, dtype))
    return x.new_empty(x.shape[0], width, dtype=out_type), moments


def _fake_gradients(wanted: int, *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for i, x in enumerate(args) if wanted >> i & 1]


def _under_autocast(op: OpOverload, signature: Signature, x: Tensor, *rest: Any) -> Any:
    """The kernels cast as they read, so they only need to learn the type."""
    *args, dtype = signature.complete((x, *rest))
    dtype = TYPE_NAMES.get(autocast_type(x)) if dtype is None else dtype
    with without_autocast():
        return op(*args, dtype)


FEED_FORWARD = Derivatives(
    _feed_forward_gradients, keep=_keep_feed_forward, formula=formulas.feed_forward
)
LINEAR_NORM = Derivatives(
    _linear_norm_gradients,
    keep=_keep_linear_norm,
    fill_missing=False,
    constant_outputs=[1],
    formula=formulas.linear_norm,
)
register(feed_forward_op, fake=_fake_feed_forward, derivatives=FEED_FORWARD)
register(linear_norm_op, fake=_fake_linear_norm, derivatives=LINEAR_NORM)
register(ops._feed_forward_backward.default, fake=lambda grad, *args: _fake_gradients(*args))
register(
    ops._linear_norm_backward.default, fake=lambda grad, moments, *args: _fake_gradients(*args)
)
register(track_moments, fake=lambda *_: None)
register(
    ops._column_sums.default,
    fake=lambda x, widened: x.new_empty(
        x.shape[1], dtype=formulas.result_type(x, None, widened, None)
    ),
    derivatives=Derivatives(
        lambda grad, needs, shape, _: (grad.expand(shape),),
        lambda tangents, _, widened: column_sums(tangents[0], widened),
        keep=lambda out, x, widened: (x.shape, widened),
    ),
)
for _key in ("AutocastCPU", "AutocastCUDA"):
    library.impl(feed_forward_op, partial(_under_autocast, feed_forward_op, _FEED_FORWARD), _key)
    library.impl(linear_norm_op, partial(_under_autocast, linear_norm_op, _LINEAR_NORM), _key)
