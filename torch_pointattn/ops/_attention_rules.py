"""The fakes and derivatives of the attention operators, which find their arguments by name.

A backward operator takes the gradient, the three outputs, the ``wanted`` positions in ``Operands``,
and the forward's arguments. The outputs follow from those, so they count as constants.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pointattn._torch_internals import OpOverload
from torch_pointattn.ops._attention_tangents import Linearisation, Operands, add
from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import Signature, register

Named = Mapping[str, Any]
_Grads = Sequence[Tensor | None]


def _operands(named: Named) -> Operands:
    return Operands(*map(named.get, Operands._fields))


def _by_name(wanted: Sequence[int], values: _Grads) -> dict[str, Tensor | None]:
    return {Operands._fields[i]: value for i, value in zip(wanted, values, strict=True)}


def _like(values: Operands, x: Named) -> dict[str, Tensor]:
    """Give each value the dtype of its argument, and drop those that have none."""
    present = ((name, value) for name, value in values._asdict().items() if value is not None)
    return {name: value.to(x[name].dtype) for name, value in present if x.get(name) is not None}


class _Rules:
    def __init__(
        self, forward: OpOverload, backward: OpOverload, edges: Callable[[Named], Graph]
    ) -> None:
        self.backward: Callable[..., Any] = backward
        self.edges = edges
        self.of_forward, self.of_backward = Signature(forward), Signature(backward)

    def fake(self, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
        x = self.of_forward.bind(args)
        q, wide = x["q"], torch.promote_types(x["q"].dtype, torch.float32)
        out = q.new_empty(*q.shape[:2], x["v"].shape[-1])
        rest = q.new_empty(out.shape if x["with_rest"] and q.dtype != wide else (*q.shape[:2], 0))
        return out, q.new_empty(*q.shape[:2], 2, dtype=wide), rest

    def fake_backward(self, *args: Any) -> list[Tensor]:
        x = self.of_backward.bind(args)
        operands = (x[Operands._fields[i]] for i in x["wanted"])
        return [operand.new_empty(operand.shape) for operand in operands]

    def with_rest(self, args: Sequence[Any]) -> Sequence[Any]:
        return self.of_forward.arrange(self.of_forward.bind(args) | {"with_rest": True})

    def linearise(self, x: Named, tangents: Named) -> Linearisation:
        return Linearisation(_operands(x), _operands(tangents), self.edges(x), x["scale"])

    def gradients(
        self, grads: _Grads, needs: Any, out: Tensor, stats: Tensor, rest: Tensor, *args: Any
    ) -> tuple[Any, ...]:
        if grads[0] is None:
            return ()
        wanted = [i for i, needed in enumerate(_operands(self.of_forward.name(needs))) if needed]
        x = self.of_forward.bind(args)
        x.update(grad=grads[0], out=out.detach(), stats=stats, rest=rest, wanted=wanted)
        results = self.backward(*self.of_backward.arrange(x))
        return self.of_forward.arrange(_by_name(wanted, results))[: len(needs)]

    def jvp(
        self, tangents: _Grads, out: Tensor, stats: Tensor, rest: Tensor, *args: Any
    ) -> tuple[Tensor, None, None]:
        along = self.linearise(self.of_forward.bind(args), self.of_forward.name(tangents))
        return along.out_tangent().to(out.dtype), None, None

    def double_backward(self, cotangents: _Grads, needs: Any, *args: Any) -> tuple[Any, ...]:
        x, needed = self.of_backward.bind(args), self.of_backward.name(needs)
        # A Hessian is symmetric, so the cotangents of the gradients serve as a direction.
        along = self.linearise(x, _by_name(x["wanted"], cotangents))
        grads: dict[str, Any] = {}
        if needed["grad"]:
            grads["grad"] = along.out_tangent().to(x["grad"].dtype)
        if any(_operands(needed)):
            grads |= _like(along.gradient_tangents(x["grad"]), x)
        return self.of_backward.arrange(grads)[: len(needs)]

    def backward_jvp(self, tangents: _Grads, *args: Any) -> list[Tensor | None]:
        x, dx = self.of_backward.bind(args), self.of_backward.name(tangents)
        d_grad = torch.zeros_like(x["grad"]) if dx["grad"] is None else dx["grad"]
        of_grad = self.backward(*self.of_backward.arrange(x | {"grad": d_grad}))
        of_operands = _like(self.linearise(x, dx).gradient_tangents(x["grad"]), x)
        terms = _by_name(x["wanted"], of_grad).items()
        return [add(term, of_operands.get(name)) for name, term in terms]


def fold_scale(caller: str, q: Tensor, scale: Tensor | float | None) -> tuple[Tensor, float | None]:
    """Multiply ``q`` by a scale that is a tensor, which so gets its gradient and is not read."""
    if not isinstance(scale, Tensor):
        return q, scale
    if scale.numel() != 1:
        raise RuntimeError(f"{caller}: scale must be one number, got shape {tuple(scale.shape)}")
    return q * scale.reshape(()), 1.0


def register_attention(
    forward: OpOverload, backward: OpOverload, edges: Callable[[Named], Graph]
) -> Callable[..., Any]:
    """Do ``register`` for an operator and its backward; ``edges`` gives its arguments' graph."""
    rules = _Rules(forward, backward, edges)
    attention = register(
        forward,
        fake=rules.fake,
        derivatives=Derivatives(
            rules.gradients,
            rules.jvp,
            keep=lambda outputs, *args: (*outputs, *args),
            fill_missing=False,
            constant_outputs=[1, 2],
            recorded_arguments=rules.with_rest,
        ),
        features=["q", "k", "v"],
    )
    rules.backward = register(
        backward,
        fake=rules.fake_backward,
        derivatives=Derivatives(rules.double_backward, rules.backward_jvp, fill_missing=False),
    )
    return attention
