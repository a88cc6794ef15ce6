"""The kernels of vector attention, which give the partial derivatives of one scalar form.

``csrc/attention/vector/kernels.h`` states the form. Each result of
a forward pass is the derivative by an operand in which the form is linear. So its gradients are the
other derivatives, with the incoming gradient as that operand.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._pool import group, ungroup
from torch_pointattn.ops._registration import ops, register

# (like, groups, channels, run) gives the ``mix`` of ones at ``[c // run % groups, c]``, in the type
# of the sums of ``like``. Its rows are padded to a multiple of 4.
group_matrix = ops._group_matrix.default


class Relation(NamedTuple):
    """The operator's arguments. Tensors of edges are (K, N, ...), with the slots first."""

    edge: Any = None
    q: Any = None
    k: Any = None
    offsets: Any = None
    mix: Any = None
    affine: Any = None
    drift: Any = None
    hidden: Any = None
    encoder: Any = None
    index_: Any = None
    valid: Any = None
    form: str = "relation"
    skips_missing: bool = False


_NAMES = Relation._fields
_PLACES = {name: i for i, name in enumerate(_NAMES)}
_OPERANDS = _NAMES[: _PLACES["index_"]]


def changed(x: Relation, **operands: Any) -> Relation:
    """Do ``_replace``, which the compiler cannot trace."""
    values: list[Any] = [*x]
    for name, value in operands.items():
        values[_PLACES[name]] = value
    return Relation(*values)


def partials(x: Relation, *wanted: str) -> list[Tensor]:
    """Return the derivatives of the form by these operands."""
    return _partials(*x, [_PLACES[name] for name in wanted])


def gradients(x: Relation, *names: str) -> dict[str, Tensor]:
    """Do ``partials`` by name. The offsets' derivative has no kernel, and takes the formula."""
    fused = [name for name in names if name != "offsets"]
    found = dict(zip(fused, partials(x, *fused), strict=True)) if fused else {}
    if "offsets" in names:
        found["offsets"] = _unfused(x, {}, ["offsets"])["offsets"][0]
    return found


def _blank(x: Relation, name: str) -> Tensor:
    """Return an empty tensor like an operand, which may be absent."""
    if (given := getattr(x, name)) is not None:
        return given.new_empty(given.shape)
    slots, points = (x.k if x.index_ is None else x.index_).shape[:2]
    if name == "drift":
        return x.k.new_empty(2, x.k.shape[-1], dtype=torch.promote_types(x.k.dtype, torch.float32))
    return x.k.new_empty(
        (points, x.k.shape[-1]) if name == "q" else (slots, points, x.mix.shape[0])
    )


def _times(equation: str, a: Tensor, b: Tensor) -> Tensor:
    """Multiply two dual numbers. Each is a value stacked on its tangent."""
    product = partial(torch.einsum, equation)
    return torch.stack([product(a[0], b[0]), product(a[1], b[0]) + product(a[0], b[1])])


def _unfused(x: Relation, along: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """Return derivatives in stock PyTorch, as dual numbers with their tangents along a direction.

    The form's Hessian is symmetric, so those tangents serve the backward pass too.
    """

    def dual(name: str) -> Tensor:
        value = _blank(x, name).zero_() if getattr(x, name) is None else getattr(x, name)
        pair = torch.stack([value, along.get(name, torch.zeros_like(value))])
        return pair.to(torch.promote_types(x.k.dtype, torch.float32))

    each, by_channel = partial(_times, "snc,snc->snc"), partial(_times, "snc,c->snc")
    keys = dual("k") if x.index_ is None else torch.stack([group(k, x.index_) for k in dual("k")])
    q, found = dual("q")[:, None].expand_as(keys), {}
    d = w = torch.zeros_like(keys)
    everywhere = torch.ones_like(keys[0, ..., :1], dtype=torch.bool)
    has_weight = (
        x.index_[..., None] >= 0 if x.skips_missing and x.index_ is not None else everywhere
    )
    if x.offsets is not None:
        z = _times("sna,ha->snh", dual("offsets"), dual("hidden"))
        active = z.where(z[0] > 0, 0)
        d = _times("snh,ch->snc", active, dual("encoder"))
    if x.mix is not None:
        edge = dual("edge").where(has_weight, 0)
        w = _times("sng,gc->snc", edge, dual("mix"))

    if x.form == "weighted":
        value, by_key, by_query = each(q, keys + d), each(w, q), each(w, keys + d)
    elif x.form == "product":
        value, by_key = each(keys - q, d), each(w, d)
    else:
        value = relation = keys - q + d
        by_key, is_counted = w, everywhere if x.valid is None else x.valid[:, None]
        if x.affine is not None:
            slope, intercept = dual("affine").unbind(1)
            value = by_channel(relation, slope) + intercept[:, None, None]
            value, gated = value.where(value[0] > 0, 0), w.where(value[0] > 0, 0)
            by_key = by_channel(gated, slope)
            found["affine"] = torch.stack([each(gated, relation), gated], 1).sum((2, 3))
        counted, (slope, intercept) = relation.where(is_counted, 0), dual("drift").unbind(1)
        by_key = by_key + (by_channel(relation, slope) + intercept[:, None, None]).where(
            is_counted, 0
        )
        found["drift"] = torch.stack([each(counted, counted) / 2, counted], 1).sum((2, 3))

    found["q"], found["k"] = (by_query if x.form == "weighted" else -by_key).sum(1), by_key
    if x.index_ is not None:
        found["k"] = torch.stack([ungroup(terms, x.k.shape, x.index_) for terms in by_key])
    if x.mix is not None:
        found["edge"] = _times("snc,gc->sng", value, dual("mix")).where(has_weight, 0)
        found["mix"] = _times("sng,snc->gc", edge, value)
    if x.offsets is not None:
        by_position = each(w, keys - q) if x.form == "product" else by_key
        by_z = _times("snc,ch->snh", by_position, dual("encoder")).where(z[0] > 0, 0)
        found["encoder"] = _times("snc,snh->ch", by_position, active)
        found["hidden"] = _times("snh,sna->ha", by_z, dual("offsets"))
        found["offsets"] = _times("snh,ha->sna", by_z, dual("hidden"))
    return {name: found[name].to(_blank(x, name).dtype) for name in names}


def _curvature(x: Relation, along: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    return {name: pair[1] for name, pair in _unfused(x, along, names).items()}


def _backward(grads: Sequence[Tensor | None], needs: Sequence[Any], *args: Any) -> tuple[Any, ...]:
    x = Relation(*args[:-1])
    along = {_NAMES[i]: grad for i, grad in zip(args[-1], grads, strict=True) if grad is not None}
    names = [name for name, is_needed in zip(_OPERANDS, needs, strict=False) if is_needed]
    if not along:
        return ()
    without: dict[str, dict[str, None]] = {"edge": {"drift": None}, "drift": {"edge": None}} | (
        {"q": {}} if x.form == "weighted" else {}
    )
    if len(along) == 1 and (own := next(iter(along))) in without:
        # The result depends neither on its own operand, nor on the terms without that.
        rest = [name for name in names if name != own and name not in without[own]]
        found = gradients(changed(x, **along, **without[own]), *rest)
    else:
        found = _curvature(x, along, names)
    return tuple(map(found.get, _OPERANDS))


def _jvp(tangents: Sequence[Tensor | None], *args: Any) -> list[Tensor]:
    along = {name: x for name, x in zip(_OPERANDS, tangents, strict=False) if x is not None}
    return [*_curvature(Relation(*args[:-1]), along, [_NAMES[i] for i in args[-1]]).values()]


_partials = register(
    ops._relation_partials.default,
    fake=lambda *args: [_blank(Relation(*args[:-1]), _NAMES[i]) for i in args[-1]],
    derivatives=Derivatives(_backward, _jvp, fill_missing=False),
)
register(
    group_matrix,
    fake=lambda like, groups, channels, _: like.new_empty(
        (groups + 3) // 4 * 4, channels, dtype=torch.promote_types(like.dtype, torch.float32)
    ),
)
