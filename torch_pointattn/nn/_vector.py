"""The vector attention of Point Transformer v1 and v2, with the originals' state dicts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_pointattn._torch_internals.modules import children_of, is_plain, weight_and_bias
from torch_pointattn.nn._base import Layer
from torch_pointattn.nn._edge_norm import Edges, Neighborhood, in_packs, norm_relu_linear
from torch_pointattn.nn._edits import is_unedited
from torch_pointattn.nn._fused import Fused, apply_linear, fuse
from torch_pointattn.nn._norm import BATCH_NORMS, BatchNorm, PointNorm, takes_batch_statistics
from torch_pointattn.ops._arguments import widened
from torch_pointattn.ops._errors import call_as
from torch_pointattn.ops._pool import group
from torch_pointattn.ops._vector_attention import Relation, changed, group_matrix, partials

_PERCEPTRON = ((nn.Linear,), BATCH_NORMS, (nn.ReLU,), (nn.Linear,))
_WITH_BIAS = (nn.Linear, *BATCH_NORMS)


def _perceptron(inputs: int, hidden: int, outputs: int, norm: Callable[[int], nn.Module]) -> Fused:
    return Fused(nn.Linear(inputs, hidden), norm(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _as_built(layers: Any, kinds: Sequence[tuple[type, ...]]) -> list[Any] | None:
    """Return a perceptron's layers, one of each kind, if the kernels can stand for them."""
    if not is_unedited(layers, (Fused, nn.Sequential)) or len(children_of(layers)) != len(kinds):
        return None
    parts = [x.norm if is_unedited(x, (PointNorm,)) else x for x in children_of(layers)]
    for layer, kind in zip(parts, kinds, strict=True):
        if not is_unedited(layer, kind):
            return None
        if type(layer) in _WITH_BIAS and weight_and_bias(layer)[1] is None:
            return None
    return parts


def _on_edges(layers: nn.Module, x: Tensor, near: Neighborhood) -> Tensor:
    """Apply layers to (N, K, C)."""
    edges = Edges.of(near.valid, x.shape[1])
    return torch.unflatten(fuse(x.flatten(0, 1), layers, level=edges), 0, x.shape[:2])


def _encoding(layers: Any, near: Neighborhood, like: Tensor) -> tuple[Relation, Tensor]:
    """Return the operands that apply a ``_perceptron`` to the offsets, and apart its last bias."""
    first, norm, _, last = layers
    (encoder, bias), offsets = weight_and_bias(last), near.offsets_as(like.dtype)
    hidden, encoder = near.fold(first, norm), widened(encoder)
    x = Relation(
        offsets=offsets, hidden=hidden, encoder=encoder, index_=near.keys, valid=near.valid
    )
    return x, widened(bias)


def _weights(logits: Tensor, shift: Tensor, norm: Any, last: Any, near: Neighborhood) -> Tensor:
    """Return ``softmax(last(relu(norm(logits + shift))))`` over the slots, which cancels a bias."""
    x, (weight, bias) = Relation(k=logits, valid=near.valid), weight_and_bias(last)
    return norm_relu_linear(x, shift, norm, weight, near.edges, bias).softmax(0)


class VectorAttention(Layer):
    """What the two layers share. With an edited perceptron, they call their layers on all edges."""

    in_channels: int
    linear_q: nn.Module
    linear_k: nn.Module
    linear_v: nn.Module

    def forward(self, feat: Tensor, xyz: Tensor, index: Tensor | Neighborhood) -> Tensor:
        """Take ``(N, C)`` features, ``(N, 3)`` points and the ``(N, K)`` index of ``knn``."""
        self._check("feat", feat, ("N", self.in_channels), feat)
        if not isinstance(index, Neighborhood):  # A model's layers share one.
            self._check("xyz", xyz, (feat.shape[0], 3), feat)
            self._check("index", index, (feat.shape[0], "K"), feat)
            index = call_as(
                type(self).__name__, {"x": "xyz", "idx": "index"}, Neighborhood.of, xyz, index
            )
        q, k, v = self._project(feat, index)
        if None in (perceptrons := self._perceptrons()):
            keys, offsets = index.keys.T, index.offsets[..., :3].transpose(0, 1)
            relation, values = group(k, keys) - q[:, None], group(v, keys)
            offsets = offsets if torch.is_autocast_enabled(q.device.type) else offsets.to(q.dtype)
            return self._call_layers(relation, values, offsets, index).to(v.dtype)
        with torch.autocast(feat.device.type, enabled=False):
            return self._attend(q, k, v, index, *perceptrons)

    def _project(self, feat: Tensor, near: Neighborhood | None) -> list[Tensor]:
        layers = self.linear_q, self.linear_k, self.linear_v
        if is_plain(feat) and all(is_unedited(x, (nn.Linear,)) for x in layers):
            weights, biases = zip(*[weight_and_bias(x) for x in layers], strict=True)
            if all(bias is not None for bias in biases):  # One product then serves all three.
                joint = apply_linear(feat, torch.cat(weights), torch.cat(biases))
                return [*joint.split_with_sizes([x.shape[0] for x in weights], 1)]
        return [fuse(feat, x, level=near) for x in layers]

    def _perceptrons(self) -> list[Any]:
        """Return ``_as_built`` of each that acts on edges, or ``()`` for one that is absent."""
        raise NotImplementedError

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, near: Neighborhood, *layers: Any) -> Tensor:
        """Attend by the kernels, which read those layers' parameters."""
        raise NotImplementedError

    def _call_layers(
        self, relation: Tensor, values: Tensor, offsets: Tensor, near: Neighborhood
    ) -> Tensor:
        """Attend by calling them, on (N, K, C) of ``k[j] - q[i]`` and of ``v[j]``."""
        raise NotImplementedError


class PointTransformerLayer(VectorAttention):
    """The vector attention of Point Transformer v1, which stores no C floats for an edge.

    With ``d = linear_p(xyz[j] - xyz[i])`` and ``w = softmax_j(linear_w(k[j] - q[i] + d))``, point i
    gets ``sum_j w[c % G] * (v[j] + d)[c]`` in channel c. BatchNorm takes its training statistics
    over all N * K slots. As in Pointcept, a slot of -1 takes part with zeros for its key, its value
    and its offset.

    Args:
        in_planes: the channels of the features.
        out_planes: those of the result.
        share_planes: how many channels share one of the G weights.

    Examples:
        >>> xyz, index = torch.rand(100, 3), torch.randint(100, (100, 16))
        >>> PointTransformerLayer(6, 32)(torch.randn(100, 6), xyz, index).shape
        torch.Size([100, 32])
    """

    def __init__(self, in_planes: int, out_planes: int, share_planes: int = 8) -> None:
        super().__init__()
        self._require_positive(
            in_planes=in_planes, out_planes=out_planes, share_planes=share_planes
        )
        fits = out_planes % share_planes == 0
        self._require(
            fits, f"share_planes must divide the {out_planes} channels, got {share_planes}"
        )
        self.in_channels, self.groups = in_planes, out_planes // share_planes
        self.linear_q, self.linear_k, self.linear_v = (
            nn.Linear(in_planes, out_planes) for _ in range(3)
        )
        self.linear_p = _perceptron(3, 3, out_planes, BatchNorm)
        weigher = _perceptron(out_planes, self.groups, self.groups, BatchNorm)
        self.linear_w = Fused(BatchNorm(out_planes), nn.ReLU(), *weigher)

    def _perceptrons(self) -> list[Any]:
        weigher = BATCH_NORMS, (nn.ReLU,), *_PERCEPTRON
        return [_as_built(self.linear_p, _PERCEPTRON), _as_built(self.linear_w, weigher)]

    def _call_layers(
        self, relation: Tensor, values: Tensor, offsets: Tensor, near: Neighborhood
    ) -> Tensor:
        d = _on_edges(self.linear_p, offsets, near)
        weights = _on_edges(self.linear_w, relation + d, near).softmax(1)
        shares = torch.unflatten(values + d, 2, (values.shape[2] // self.groups, self.groups))
        return (shares * weights[:, :, None]).sum(1).flatten(1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, near: Neighborhood, *layers: Any) -> Tensor:
        encoding, (first_norm, _, first, second_norm, _, second) = layers
        (x, bias), (mix, mix_bias) = _encoding(encoding, near, q), weight_and_bias(first)
        shift = bias
        is_wide = q.element_size() > 2  # Half types have lost more already than centring saves.
        if takes_batch_statistics(first_norm) and is_wide:
            centre = (k - q).detach().sum(0) / torch.sym_max(q.shape[0], 1)
            q, shift = q + centre, bias + centre
        relation = changed(x, q=in_packs(q, 1), k=in_packs(k, 1), encoder=in_packs(x.encoder, 0))
        logits = norm_relu_linear(relation, shift, first_norm, mix, near.edges)
        weights = _weights(logits, widened(mix_bias), second_norm, second, near)
        shares = group_matrix(q, self.groups, v.shape[1], 1)
        out = partials(changed(x, edge=weights, k=v, mix=shares, form="weighted"), "q")[0]
        bias = bias if near.keys.shape[0] else 0 * bias  # The weights sum to 1, if there are any.
        return out + bias.to(out.dtype)


class GroupedLinear(nn.Module):
    """A factor for each channel, and a sum in each group."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight, self.bias = nn.Parameter(torch.empty(1, channels)), None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(x * self.weight, 1, (self.groups, x.shape[1] // self.groups)).sum(2)


class GroupedVectorAttention(VectorAttention):
    """The vector attention of Point Transformer v2, which stores no C floats for an edge.

    With ``d`` and ``m`` from perceptrons of ``xyz[j] - xyz[i]``, and
    ``w = softmax_j(weight_encoding((k[j] - q[i]) * m + d))``, point i gets
    ``sum_j w[c // (C / G)] * (v[j] + d)[c]`` in channel c. BatchNorm takes its training statistics
    over all N * K slots. As in Pointcept, a slot of -1 enters those and the softmax with zeros for
    its key and its offset, and then loses its weight.

    Args:
        embed_channels: C.
        groups: G, which divides C.
        pe_multiplier: whether there is an ``m``, as in PT-v2m1.
        pe_bias: whether there is a ``d``.
        grouped_linear: whether ``weight_encoding`` begins within each group, as in PT-v2m1.
        qkv_bias: whether the three projections have biases.

    Examples:
        >>> xyz, index = torch.rand(100, 3), torch.randint(100, (100, 16))
        >>> GroupedVectorAttention(48, 6)(torch.randn(100, 48), xyz, index).shape
        torch.Size([100, 48])
    """

    def __init__(
        self,
        embed_channels: int,
        groups: int,
        *,
        pe_multiplier: bool = False,
        pe_bias: bool = True,
        grouped_linear: bool = False,
        qkv_bias: bool = True,
    ) -> None:
        super().__init__()
        self._require_positive(embed_channels=embed_channels, groups=groups)
        width = self.in_channels = embed_channels
        self._require(width % groups == 0, f"groups must divide the {width} channels, got {groups}")
        self.groups = groups
        self.linear_q, self.linear_k = (
            Fused(nn.Linear(width, width, qkv_bias), PointNorm(width), nn.ReLU()) for _ in range(2)
        )
        self.linear_v = nn.Linear(width, width, qkv_bias)
        self.linear_p_multiplier, self.linear_p_bias = (
            _perceptron(3, width, width, PointNorm) if wanted else None
            for wanted in (pe_multiplier, pe_bias)
        )
        self.weight_encoding = _perceptron(width, groups, groups, PointNorm)
        if grouped_linear:
            self.weight_encoding[0] = GroupedLinear(width, groups)

    def _perceptrons(self) -> list[Any]:
        weigher = (nn.Linear, GroupedLinear), *_PERCEPTRON[1:]
        encodings = self.linear_p_multiplier, self.linear_p_bias
        found = [() if x is None else _as_built(x, _PERCEPTRON) for x in encodings]
        return [*found, _as_built(self.weight_encoding, weigher)]

    def _call_layers(
        self, relation: Tensor, values: Tensor, offsets: Tensor, near: Neighborhood
    ) -> Tensor:
        if self.linear_p_multiplier is not None:
            relation = relation * _on_edges(self.linear_p_multiplier, offsets, near)
        if self.linear_p_bias is not None:
            d = _on_edges(self.linear_p_bias, offsets, near)
            relation, values = relation + d, values + d
        weights = _on_edges(self.weight_encoding, relation, near).softmax(1)
        weights = weights * (near.keys.T >= 0)[..., None]
        shares = torch.unflatten(values, 2, (self.groups, values.shape[2] // self.groups))
        return (shares * weights[..., None]).sum(1).flatten(1)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, near: Neighborhood, *layers: Any) -> Tensor:
        multiplier, encoding, (first, norm, _, second) = layers
        shares = group_matrix(q, self.groups, self.in_channels, self.in_channels // self.groups)
        if type(first) is GroupedLinear:
            mix, shift = first.weight * shares, shares.new_zeros(shares.shape[0])
        else:
            mix, shift = [in_packs(widened(x), 0) for x in weight_and_bias(first)]

        # The first layer is linear, so it can be applied to each term by itself: to q and k once
        # for each point, and to the last layer of d.
        x = narrow = Relation(index_=near.keys)
        if encoding:
            x, bias = _encoding(encoding, near, q)
            narrow, shift = changed(x, encoder=mix @ x.encoder), torch.addmv(shift, mix, bias)
            v = v + bias.to(v.dtype)
        products, per_point = None, mix
        if multiplier:
            factors, factor = _encoding(multiplier, near, q)
            products = partials(changed(factors, q=q, k=k, mix=mix, form="product"), "edge")[0]
            per_point = mix * factor
        same = group_matrix(q, mix.shape[0], mix.shape[0], 1)
        q, k = apply_linear(q, per_point), apply_linear(k, per_point)
        logits = partials(changed(narrow, q=q, k=k, mix=same), "edge")[0]

        logits = logits if products is None else logits + products
        shift = shift if shift.shape[0] == self.groups else shift[: self.groups]
        weights = _weights(logits, shift, norm, second, near)
        x = changed(x, edge=weights, k=v, mix=shares, form="weighted", skips_missing=True)
        return partials(x, "q")[0]
