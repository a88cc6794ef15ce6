"""The fakes and derivatives of the attention operators.

Both take q, k and v, three tensors of structure, their optional terms in the order of ``Operands``,
and the scale. A backward operator takes the gradient, the three outputs, the ``wanted`` positions
in ``Operands``, and the same arguments. The outputs follow from those, so they count as constants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_pointattn.ops._attention_tangents import Linearisation, Operands, add
from torch_pointattn.ops._autograd import Derivatives
from torch_pointattn.ops._graph import Graph
from torch_pointattn.ops._registration import register

_Edges = Callable[[Sequence[Any]], Graph]


def _spread(wanted: Sequence[int], values: Sequence[Tensor | None]) -> Operands:
    return Operands(*map(dict(zip(wanted, values, strict=True)).get, range(len(Operands._fields))))


class _Rules:
    def __init__(self, forward: OpOverload, backward: OpOverload, edges: _Edges) -> None:
        self.backward, self.edges = backward, edges
        self.count = len(forward._schema.arguments)

    def complete(self, args: Sequence[Any]) -> list[Any]:
        """Restore the trailing defaults, which the dispatcher drops."""
        return [*args, *[None] * (self.count - len(args))]

    def operands(self, args: Sequence[Any]) -> Operands:
        """Pick the floating arguments, or what stands in their places."""
        return Operands(*args[:3], *self.complete(args)[6:-1])

    def as_arguments(self, x: Operands) -> tuple[Tensor | None, ...]:
        return *(*x[:3], None, None, None, *x[3:])[: self.count - 1], None

    def linearise(self, args: Sequence[Any], tangents: Operands) -> Linearisation:
        return Linearisation(self.operands(args), tangents, self.edges(args), args[-1])

    def like(self, values: Operands, args: Sequence[Any]) -> Operands:
        """Give each value the dtype of its argument, and drop those that have none."""
        pairs = zip(values, self.operands(args), strict=True)
        return Operands(*(None if a is None or b is None else a.to(b.dtype) for a, b in pairs))

    def gradients(
        self, grads: Sequence[Tensor | None], needs: Sequence[bool], out: Tensor, *kept: Any
    ) -> tuple[Tensor | None, ...]:
        if grads[0] is None:
            return ()
        stats, rest, *args = kept
        wanted = [position for position, needed in enumerate(self.operands(needs)) if needed]
        results = self.backward(grads[0], out.detach(), stats, rest, wanted, *args)
        return self.as_arguments(_spread(wanted, results))[: len(needs)]

    def jvp(self, tangents: Sequence[Any], out: Tensor, *kept: Any) -> tuple[Tensor, None, None]:
        along = self.linearise(kept[-self.count :], self.operands(tangents))
        return along.out_tangent().to(out.dtype), None, None

    def double_backward(
        self, cotangents: Sequence[Tensor | None], needs: Sequence[Any], grad: Tensor, *kept: Any
    ) -> tuple[Any, ...]:
        _, _, _, wanted, *args = kept
        # A Hessian is symmetric, so the cotangents of the gradients serve as a direction.
        along = self.linearise(args, _spread(wanted, cotangents))
        grad_grad = along.out_tangent().to(grad.dtype) if needs[0] else None
        grads: tuple[Tensor | None, ...] = ()
        if any(needs[-self.count :]):
            grads = self.as_arguments(self.like(along.gradient_tangents(grad), args))
        return grad_grad, None, None, None, [None] * len(wanted), *grads

    def backward_jvp(
        self, tangents: Sequence[Any], grad: Tensor, *kept: Any
    ) -> list[Tensor | None]:
        _, _, _, wanted, *args = kept
        of_grad = self.backward(
            torch.zeros_like(grad) if tangents[0] is None else tangents[0], *kept
        )
        along = self.linearise(args, self.operands(tangents[-self.count :]))
        of_operands = self.like(along.gradient_tangents(grad), args)
        return [add(term, of_operands[i]) for i, term in zip(wanted, of_grad, strict=True)]

    def fake_backward(
        self, grad: Tensor, out: Tensor, stats: Tensor, rest: Tensor, wanted: list[int], *args: Any
    ) -> list[Tensor]:
        operands: Sequence[Any] = self.operands(args)
        return [operands[i].new_empty(operands[i].shape) for i in wanted]


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(q.dtype, torch.float32)
    rest = q.new_empty(*q.shape[:2], 0) if q.dtype == wide else q.new_empty(q.shape)
    return q.new_empty(q.shape), q.new_empty(*q.shape[:2], 2, dtype=wide), rest


def fold_scale(caller: str, q: Tensor, scale: Tensor | float | None) -> tuple[Tensor, float | None]:
    """Multiply ``q`` by a scale that is a tensor, which so gets its gradient and is not read."""
    if not isinstance(scale, Tensor):
        return q, scale
    if scale.numel() != 1:
        raise RuntimeError(f"{caller}: scale must be one number, got shape {tuple(scale.shape)}")
    return q * scale.reshape(()), 1.0


def register_attention(forward: OpOverload, backward: OpOverload, edges: _Edges) -> None:
    """Register an operator and its backward; ``edges`` turns its arguments into a graph."""
    rules = _Rules(forward, backward, edges)
    register(
        forward,
        fake=_fake,
        derivatives=Derivatives(
            rules.gradients,
            rules.jvp,
            keep=lambda outputs, *args: (*outputs, *rules.complete(args)),
            fill_missing=False,
            constant_outputs=[1, 2],
        ),
        features=["q", "k", "v"],
    )
    register(
        backward,
        fake=rules.fake_backward,
        derivatives=Derivatives(rules.double_backward, rules.backward_jvp, fill_missing=False),
    )
