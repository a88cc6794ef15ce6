"""Run a sequence of layers through the fused operators, wherever those can stand for them.

Containers are first opened, down to a list of parts that each have a kind. A run of kinds that one
operator covers then becomes a link of a chain. Anything else is called.

A layer of ours takes part by defining ``_parts(*further arguments of forward)``, which lists what
its ``forward`` runs: layers, functions of the features, and links.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_pointattn._parameters import reset_children
from torch_pointattn._torch_internals.modules import (
    children_of,
    is_plain,
    running_statistics,
    weight_and_bias,
)
from torch_pointattn.nn._branches import DropPath, LayerScale
from torch_pointattn.nn._conv import SubmanifoldConv
from torch_pointattn.nn._edits import is_unedited
from torch_pointattn.nn._norm import (
    BATCH_NORMS,
    call_with_level,
    peers_of,
    synchronised_statistics,
    takes_batch_statistics,
    track,
)
from torch_pointattn.ops._chain import CONV, FEED_FORWARD, LINEAR_NORM, Link, run_chain
from torch_pointattn.ops._dense import TYPE_NAMES
from torch_pointattn.ops._kernel_map import tensors_of
from torch_pointattn.ops._registration import autocast_type


class Fused(nn.Sequential):
    """A ``Sequential`` that runs its layers through ``fuse``.

    Examples:
        >>> nn = torch.nn
        >>> mlp = Fused(nn.LayerNorm(8), nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8))
        >>> x = torch.randn(100, 8)
        >>> mlp(x, residual=x).shape
        torch.Size([100, 8])
    """

    takes_level = True

    def reset_parameters(self) -> None:
        """Draw all parameters of the layers anew."""
        reset_children(self)

    def forward(self, feat: Tensor, level: Any = None, *, residual: Tensor | None = None) -> Tensor:
        """Return ``residual + layers(feat)``; the arguments are those of ``fuse``."""
        return fuse(feat, *self, level=level, residual=residual)


_KINDS: dict[type, str] = {
    nn.Sequential: "container",
    Fused: "container",
    nn.Identity: "nothing",
    nn.Dropout: "dropout",
    nn.Linear: "linear",
    nn.LayerNorm: "layer",
    **dict.fromkeys(BATCH_NORMS, "batch"),
    LayerScale: "scale",
    nn.GELU: "gelu",
    nn.ReLU: "relu",
    DropPath: "drop",
    SubmanifoldConv: "conv",
}
_NORMS, _ACTIVATIONS = ("layer", "batch", "scale"), ("gelu", "relu")
_DEPENDS_ON_SETTINGS = "drop", "dropout", "gelu", "layer"
_ABSENT: tuple[Any, Any] = None, None


def _open(layers: Any, level: Any, kinds: list[str], parts: list[Any]) -> None:
    """Append the parts of these layers, and the kind of each."""
    for layer in layers:
        if is_unedited(layer, _KINDS):
            kind = _KINDS[type(layer)]
            if kind == "container":
                _open(children_of(layer), level, kinds, parts)
                continue
            if kind in _DEPENDS_ON_SETTINGS:
                kind = _kind_now(kind, layer)
        elif type(layer) is Link:
            kind = "link"
        else:
            # A subclass that may have another ``forward`` does not inherit its parent's parts.
            own, *args = layer if type(layer) is tuple else (layer,)
            has_parts = isinstance(own, nn.Module) and "_parts" in type(own).__dict__
            if has_parts and is_unedited(own, (type(own),)):
                _open(own._parts(*args or [level]), level, kinds, parts)
                continue
            kind = "call"
        if kind != "nothing":
            kinds.append(kind)
            parts.append(layer)


def _leave_closed(layers: Any, level: Any, kinds: list[str], parts: list[Any]) -> None:
    kinds += ["call"] * len(layers)
    parts += layers


def _kind_now(kind: str, layer: Any) -> str:
    if kind == "drop":
        return kind if layer.training and layer.drop_prob > 0 else "nothing"
    if kind == "dropout":
        return "call" if layer.training and layer.p > 0 else "nothing"
    is_known = layer.approximate == "none" if kind == "gelu" else len(layer.normalized_shape) == 1
    return kind if is_known else "call"


class _Run:
    """One call of ``fuse``. ``feat`` has yet to pass through ``links``, and then the parts.

    Each method that takes parts gets the position of the first, and returns that after the last.
    """

    def __init__(self, feat: Tensor, level: Any, kinds: list[str], parts: list[Any]) -> None:
        self.feat, self.level, self.dtype = feat, level, autocast_type(feat)
        self.type_name = TYPE_NAMES.get(self.dtype)
        self.kinds, self.parts = [*kinds, "end", "end"], parts
        self.links: list[Link] = []
        self.cast: Any = None  # the type that the first link must be given

    def result(self) -> Tensor:
        """Run all parts."""
        i = 0
        while i < len(self.parts):
            first, second, third = self.kinds[i : i + 3]
            ends_early = second in _NORMS or (second in _ACTIVATIONS and third != "linear")
            if (first == "linear" and not ends_early) or (first == "layer" and second == "linear"):
                i = self._feed_forward(i)
            elif first == "linear" or first in _NORMS:
                i = self._linear_norm(i)
            else:
                self._run_one(first, self.parts[i])
                i += 1
        return self._flush()

    def _run_one(self, kind: str, part: Any) -> None:
        if kind == "add":
            self.feat = part + self._flush()
        elif kind not in ("link", "conv"):
            self.feat = _call(part, self._flush(), self.level)
        else:
            if kind == "conv":
                weight, bias = weight_and_bias(part)
                part = Link(CONV, (weight, *tensors_of(part._map_of(self.level)), False, bias))
            # Autocast does not reach into a chain, whose links hand on its type.
            if self.dtype is not None and (not self.links or self.links[-1].kind is LINEAR_NORM):
                self.cast = self.dtype if self._flush().dtype != self.dtype else None
            self.links.append(part)

    def _flush(self) -> Tensor:
        if self.links:
            self.feat = run_chain(self.feat, self.links, self.cast)
            self.links, self.cast = [], None
        return self.feat

    def _end_of_branch(self, i: int) -> tuple[int, Any, float, Any]:
        """Take a drop path and a residual. Return the noise, the rate and the residual too."""
        noise, rate = None, 0.0
        if self.kinds[i] == "drop":
            noise, rate, i = self.parts[i]._noise(self.feat), self.parts[i].drop_prob, i + 1
        return (
            (i + 1, noise, rate, self.parts[i])
            if self.kinds[i] == "add"
            else (i, noise, rate, None)
        )

    def _feed_forward(self, i: int) -> int:
        kinds, parts = self.kinds, self.parts
        affine, hidden, settings, activation = _ABSENT, _ABSENT, ("none", 0.0), "none"
        if kinds[i] == "layer":
            affine, settings, i = weight_and_bias(parts[i]), ("layer", parts[i].eps), i + 1
        if kinds[i + 1] in _ACTIVATIONS and kinds[i + 2] == "linear":
            hidden, activation, i = weight_and_bias(parts[i]), kinds[i + 1], i + 2
        linear = weight_and_bias(parts[i])
        i, noise, rate, residual = self._end_of_branch(i + 1)
        args = *linear, *hidden, *affine, residual, noise, rate, *settings, activation
        self._add(Link(FEED_FORWARD, (*args, self.type_name), 0 if residual is None else 7))
        return i

    def _linear_norm(self, i: int) -> int:
        kinds, parts = self.kinds, self.parts
        linear, norm, kind, activation = None, parts[i], "none", "none"
        if kinds[i] == "linear":
            linear, i = parts[i], i + 1
        if kinds[i] in _NORMS:
            norm, kind, i = parts[i], kinds[i], i + 1
        statistics, valid, on_results = _ABSENT, None, None
        if kind == "batch":
            valid = getattr(self.level, "valid", None)
            if peers_of(norm)[0]:
                self.feat = self._flush() if linear is None else fuse(self._flush(), linear)
                linear, statistics = None, synchronised_statistics(norm, self.feat, valid)
            elif takes_batch_statistics(norm):
                on_results = partial(_track_results, norm)
            else:
                statistics = running_statistics(norm)[:2]

        # The result has the type that the layers themselves would give under autocast.
        widens = kind == "scale" or (kind == "layer" and self.feat.is_cuda)
        if linear is None and self.dtype is not None and not widens:
            widens = self._flush().dtype != self.dtype
        weights = _ABSENT if linear is None else weight_and_bias(linear)
        if kind in ("layer", "batch"):
            affine, settings = weight_and_bias(norm), (kind, norm.eps)
        else:
            affine, settings = (norm.gamma if kind == "scale" else None, None), ("none", 0.0)
        i, noise, rate, residual = self._end_of_branch(i)
        if kinds[i] in _ACTIVATIONS:
            activation, i = kinds[i], i + 1
        tensors = *weights, *affine, residual, *statistics, noise, valid
        args = *tensors, rate, *settings, activation, widens and self.dtype is not None
        added = 5 if residual is not None and activation == "none" else 0
        self._add(Link(LINEAR_NORM, (*args, self.type_name), added, on_results))
        return i

    def _add(self, link: Link) -> None:
        self.links.append(link)
        if link.residual:
            self._flush()


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what ``fuse`` does for a ``Linear`` with these parameters."""
    args = weight, bias, *[None] * 6, 0.0, "none", 0.0, "none", TYPE_NAMES.get(autocast_type(x))
    return run_chain(x, [Link(FEED_FORWARD, args)])


def _track_results(norm: Any, results: Sequence[Tensor]) -> None:
    track(norm, results[1])


def _call(layer: Any, feat: Tensor, level: Any) -> Tensor:
    if type(layer) is tuple:
        return layer[0](feat, *layer[1:])
    return call_with_level(layer, feat, level)


def fuse(
    feat: Tensor,
    *layers: Any,
    level: Any = None,
    residual: Tensor | None = None,
    then: nn.Module | None = None,
) -> Tensor:
    """Return ``then(residual + layers(feat))``, by as few operators as can stand for the layers.

    Those are ``Linear``, ``LayerNorm``, BatchNorm, ``GELU``, ``ReLU``, ``LayerScale``,
    ``DropPath``, ``SubmanifoldConv`` and our attention layers, also inside a ``Sequential``. Any
    other layer is called, and so is one that ``is_unedited`` rejects. Its neighbours stay fused.

    Args:
        feat: ``(N, C)``. For another shape, every layer is called.
        layers: modules or functions. A tuple is a layer followed by its further arguments.
        level: the geometry of the points, such as a ``VoxelLevel``. It tells a convolution its
            kernel map, ``PDNorm`` its condition, and BatchNorm which rows are padding. A layer
            whose attribute ``takes_level`` is true is called with it.
        residual: is added to the result of the layers, and has its shape.
        then: an activation after that sum.

    Examples:
        >>> linear, norm, x = torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.randn(100, 8)
        >>> torch.allclose(fuse(x, linear, norm, residual=x), x + norm(linear(x)), atol=1e-5)
        True
    """
    kinds: list[str] = []
    parts: list[Any] = []
    append = _open if feat.dim() == 2 and is_plain(feat) else _leave_closed
    append(layers, level, kinds, parts)
    if residual is not None:
        kinds.append("add")
        parts.append(residual)
    if then is not None:
        append((then,), level, kinds, parts)
    return _Run(feat, level, kinds, parts).result()
