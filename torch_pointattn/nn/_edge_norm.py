"""BatchNorm over all edges, without a tensor of their values.

With its statistics, a BatchNorm is a slope and an intercept for each channel, which the kernels of
``ops/_vector_attention.py`` apply as they go.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_pointattn._torch_internals import is_transformed
from torch_pointattn._torch_internals.modules import running_statistics, weight_and_bias
from torch_pointattn.nn._norm import (
    moments_over_processes,
    peers_of,
    takes_batch_statistics,
    total,
    track,
)
from torch_pointattn.ops._arguments import widened
from torch_pointattn.ops._autograd import gradients_through, is_backward_recorded
from torch_pointattn.ops._edge_norm import (
    fold_norm,
    moments_from,
    norm_line,
    norm_line_backward,
    offset_moments,
)
from torch_pointattn.ops._grouping import group_relative
from torch_pointattn.ops._registration import autocast_type
from torch_pointattn.ops._vector_attention import Relation, gradients, partials


def in_packs(x: Tensor, *axes: int) -> Tensor:
    """Pad axes with zeros to multiples of 4, or the kernels would copy a tensor for each edge."""
    for axis in axes:
        if extra := -x.shape[axis] % 4:
            x = nn.functional.pad(x, [0, 0] * (x.dim() - 1 - axis) + [0, extra])
    return x


class Edges(NamedTuple):
    """The ``level`` of a tensor with K rows for each point."""

    valid: Tensor | None

    @staticmethod
    def of(valid: Tensor | None, slots: int) -> "Edges":
        """Take the points that are ``valid``."""
        return Edges(None if valid is None else valid[:, None].expand(-1, slots).flatten())


class Neighborhood(NamedTuple):
    """The edges from each point to its K neighbours. Layers of vector attention can share them.

    Examples:
        >>> xyz, layer = torch.rand(100, 3), pa.nn.PointTransformerLayer(8, 8)
        >>> layer(torch.randn(100, 8), xyz, Neighborhood.of(xyz, pa.knn(xyz, 16)[0])).shape
        torch.Size([100, 8])
    """

    keys: Tensor  # (K, N)
    offsets: Tensor  # (K, N, 4): the key's position less the point's, and a 1
    valid: Tensor | None  # (N,); the other points have no neighbours, and do not count
    edges: Tensor  # their number
    mean: Tensor  # of the offsets
    squares: Tensor  # (3, 3): the summed products of their deviations
    cast_offsets: Tensor  # in the type of autocast, if that was on

    @classmethod
    def of(cls, xyz: Tensor, index: Tensor, valid: Tensor | None = None) -> "Neighborhood":
        """Measure the edges of an (N, K) index."""
        (points, slots), xyz = index.shape, nn.functional.pad(widened(xyz), (0, 1))  # whole packs
        offsets = group_relative(xyz, xyz, index)
        edges = slots * (xyz.new_ones(points) if valid is None else valid.to(xyz.dtype)).sum()
        with torch.autocast(xyz.device.type, enabled=False):
            rows = offsets.flatten(1)  # A product of four columns would leave a GPU idle.
            products = (rows.T @ rows).view(slots, 4, slots, 4).diagonal(0, 0, 2).sum(2)[:3, :3]
        mean = rows.sum(0).view(slots, 4).sum(0)[:3] / edges.clamp(min=1)
        squares, one = (
            products - edges * mean[:, None] * mean,
            torch.arange(4, device=xyz.device) == 3,
        )
        offsets = offsets.transpose(0, 1).contiguous() + one
        cast = offsets.to(autocast_type(offsets) or offsets.dtype)
        return cls(index.T.contiguous(), offsets, valid, edges, mean, squares, cast)

    def offsets_as(self, dtype: torch.dtype) -> Tensor:
        """Return the offsets in the features' type."""
        return self.cast_offsets if self.cast_offsets.dtype == dtype else self.offsets.to(dtype)

    def fold(self, linear: Any, norm: Any) -> Tensor:
        """Return the (H, 4) matrix that does ``norm(linear(offset))``."""
        spread, given = (self.edges, self.mean, self.squares), _running_statistics(norm)
        if (peers := peers_of(norm))[0]:
            moments = _pooled(offset_moments(linear.weight, linear.bias, *spread), peers)
            track(norm, moments.detach())
            given = moments[0], moments[1]
        layers = *weight_and_bias(linear), *weight_and_bias(norm)
        if given[0] is not None:  # Then the result does not depend on these.
            spread = self.edges, self.mean.detach(), self.squares.detach()
        matrix, moments = fold_norm(*layers, *given, *spread, norm.eps)
        if given[0] is None:
            track(norm, moments)
        return matrix


def _running_statistics(norm: Any) -> tuple[Any, Any]:
    return (None, None) if takes_batch_statistics(norm) else running_statistics(norm)[:2]


def _pooled(moments: Tensor, peers: tuple[bool, Any]) -> Tensor:
    """Without any edges the variance is 1, lest padding be magnified."""
    if not peers[0]:
        return moments
    mean, variance, count = moments_over_processes(moments, peers[1]).unbind()
    return torch.stack([mean, variance + (count == 0), count])


_INPUTS = ("q", "k", "offsets", "hidden", "encoder", "index_", "valid")


def _relation(inputs: Sequence[Any], edge: Any = None, *weights: Any) -> Relation:
    """``weights`` are ``mix``, ``affine`` and ``drift``, if there are any."""
    q, k, offsets, *rest = inputs
    return Relation(edge, q, k, offsets, *weights or (None, None, None), *rest)


def _normalised(eps: float, peers: Any, *tensors: Any) -> tuple[Tensor, Tensor]:
    """Return the result of ``norm_relu_linear`` and the moments, by differentiable steps."""
    mix, cancelled, bias, gain, shift, mean, variance, count, *inputs = tensors
    if cancelled is not None:
        mix = torch.add(mix, in_packs(cancelled, 0)[:, None], alpha=0)
    if mean is None:
        halves, sums = partials(_relation(inputs), "drift")[0][:, : len(gain)].unbind()
        own = sums / count.to(sums.dtype).clamp(min=1)
        moments = _pooled(moments_from(count, own + bias, 2 * halves - own * sums), peers)
    else:
        moments = widened(torch.stack([mean, variance, variance]))
    slope = gain * (moments[1] + eps).rsqrt()
    line = in_packs(torch.stack([slope, shift - slope * (moments[0] - bias)]), 1)
    return partials(_relation(inputs, None, mix, line, None), "edge")[0], moments.detach()


class _Normalised(torch.autograd.Function):
    """That in few launches. One sweep also serves the gradients' way through the statistics."""

    @staticmethod
    def forward(ctx: Any, eps: float, peers: Any, *tensors: Any) -> tuple[Tensor, Tensor]:
        mix, cancelled, *vectors, mean, variance, count = tensors[:8]
        inputs = tensors[8:]
        sums = partials(_relation(inputs), "drift")[0] if mean is None else None
        line, moments = norm_line(*vectors, mean, variance, count, eps, sums)
        if peers[0]:
            moments = _pooled(moments, peers)
            line = norm_line(*vectors, moments[0], moments[1], count, eps, None)[0]
        ctx.eps, ctx.peers, ctx.measures = eps, peers, mean is None
        ctx.save_for_backward(line, moments, mix, cancelled, *vectors, count, *inputs)
        ctx.mark_non_differentiable(moments)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return partials(_relation(inputs, None, mix, line, None), "edge")[0], moments

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        grad, needs = grads[0], ctx.needs_input_grad
        if grad is None:
            return (None,) * len(needs)
        line, moments, mix, cancelled, bias, gain, shift, count, *inputs = ctx.saved_tensors
        if not torch.compiler.is_compiling() and is_backward_recorded():
            given = (None, None) if ctx.measures else moments[:2].unbind()
            args = ctx.eps, ctx.peers, mix, cancelled, bias, gain, shift, *given, count, *inputs
            return tuple(gradients_through(lambda *x: _normalised(*x)[0], grad, needs, args))
        of_mix, of_line = partials(_relation(inputs, grad, mix, line, None), "mix", "affine")
        norm = bias, gain, shift, moments, ctx.eps
        of_vectors, drift = norm_line_backward(of_line, ctx.measures, None, *norm)
        if ctx.peers[0]:
            drift = norm_line_backward(of_line, True, total(of_vectors, *ctx.peers), *norm)[1]
        x = _relation(inputs, grad, mix, line, drift if ctx.measures else None)
        found = gradients(x, *[name for i, name in enumerate(_INPUTS) if needs[10 + i]])
        of_inputs = [found.get(name) for name in _INPUTS]
        zeros = 0 * of_mix[: cancelled.shape[0], 0] if needs[3] else None
        return None, None, of_mix, zeros, *of_vectors.unbind(), None, None, None, *of_inputs


def norm_relu_linear(
    x: Relation, bias: Tensor, norm: Any, weight: Tensor, count: Tensor, cancelled: Any = None
) -> Tensor:
    """Return ``relu(norm(k[j] - q[i] + d + bias)) @ weight.T`` for all ``count`` edges.

    The channels of ``x`` and of the result are ``in_packs``. The mean of ``k[j] - q[i] + d`` must
    not dwarf its deviation, since one sweep sums both. ``cancelled`` is a bias of the result that
    the caller has no use for, and gets a gradient of zeros.
    """
    given, compiles = _running_statistics(norm), torch.compiler.is_compiling()
    is_composed = torch.compiler.is_exporting() or (not compiles and is_transformed())
    if given[0] is not None:
        is_composed = is_composed or given[0].requires_grad or given[1].requires_grad
    mix = in_packs(widened(weight), 0, 1)
    out, moments = (_normalised if is_composed else _Normalised.apply)(
        *(norm.eps, peers_of(norm), mix, cancelled, bias, *weight_and_bias(norm), *given, count),
        *(x.q, x.k, x.offsets, x.hidden, x.encoder, x.index_, x.valid),
    )
    if given[0] is None:
        track(norm, moments)
    return out
