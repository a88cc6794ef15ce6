"""The kernels of vector attention, which give the partial derivatives of one scalar form.

``csrc/attention/relation/kernels.h`` states the form, and ``_form`` here repeats it. Each result of
a forward pass is the derivative by an operand in which the form is linear. So its gradients are the
other derivatives, with the incoming gradient as that operand.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._pool import group
from torch_pointattn.ops._registration import ops, register

_partials = ops._relation_partials.default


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
_OPERANDS = _NAMES[: _NAMES.index("index_")]


def changed(x: Relation, **operands: Any) -> Relation:
    """Do ``_replace``, which the compiler cannot trace."""
    return Relation(
        *[operands[name] if name in operands else x[i] for i, name in enumerate(_NAMES)]
    )


def partials(x: Relation, *wanted: str) -> list[Tensor]:
    """Return the derivatives of the form by these operands."""
    return _partials(*x, [_NAMES.index(name) for name in wanted])


def gradients(x: Relation, *names: str) -> dict[str, Tensor]:
    """Do ``partials`` by name. The offsets' derivative has no kernel, and takes the formula."""
    fused = [name for name in names if name != "offsets"]
    found = dict(zip(fused, partials(x, *fused), strict=True)) if fused else {}
    return found | _formula_partials(x, ["offsets"]) if "offsets" in names else found


def _form(x: Relation) -> Tensor:
    dtype = torch.promote_types(x.k.dtype, torch.float32)
    x = Relation(
        *[
            v.to(dtype) if v is not None and n in _OPERANDS else v
            for n, v in zip(_NAMES, x, strict=True)
        ]
    )
    keys, q = x.k if x.index_ is None else group(x.k, x.index_), 0 if x.q is None else x.q
    d = 0 if x.offsets is None else (x.offsets @ x.hidden.T).relu() @ x.encoder.T
    w = keys.new_zeros(()) if x.edge is None else x.edge @ x.mix
    if x.skips_missing and x.index_ is not None:
        w = w.where(x.index_[..., None] >= 0, 0)
    if x.form != "relation":
        return (w * ((keys - q) * d if x.form == "product" else q * (keys + d))).sum()
    z = keys - q + d
    total = (w * (z if x.affine is None else (x.affine[0] * z + x.affine[1]).relu())).sum()
    if x.drift is None:
        return total
    z = z if x.valid is None else z.where(x.valid[:, None], 0)
    return total + (x.drift[0] * z.square() / 2 + x.drift[1] * z).sum()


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


def _operands(x: Relation, names: Sequence[str]) -> dict[str, Tensor]:
    return {n: _blank(x, n).zero_() if getattr(x, n) is None else getattr(x, n) for n in names}


def _formula_partials(x: Relation, names: Sequence[str]) -> dict[str, Tensor]:
    return torch.func.grad(lambda given: _form(changed(x, **given)))(_operands(x, names))


def _curvature(x: Relation, along: Mapping[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    """Multiply a direction by the form's Hessian. That is symmetric, so it serves both modes."""

    def slope(given: dict[str, Tensor]) -> Any:
        first = _formula_partials(changed(x, **given), [*along])
        return sum((first[name].double() * along[name]).sum() for name in along)

    return torch.func.grad(slope)(_operands(x, names))


def _backward(grads: Sequence[Tensor | None], needs: Sequence[Any], *args: Any) -> tuple[Any, ...]:
    x = Relation(*args[:-1])
    along = {_NAMES[i]: grad for i, grad in zip(args[-1], grads, strict=True) if grad is not None}
    names = [name for name, is_needed in zip(_OPERANDS, needs, strict=False) if is_needed]
    if not along:
        return ()
    without = {"edge": {"drift": None}, "drift": {"edge": None}} | (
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


register(
    _partials,
    fake=lambda *args: [_blank(Relation(*args[:-1]), _NAMES[i]) for i in args[-1]],
    derivatives=Derivatives(_backward, _jvp, fill_missing=False),
)
