"""Operators that each take the result of the one before, as a single node for autograd.

On a GPU, recording a call costs the host more than launching its kernels. So a branch of a block is
recorded once. Compilers and ``torch.func`` see its operators one by one.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_pointattn import _torch_internals as internals
from torch_pointattn._torch_internals import OpOverload
from torch_pointattn.ops import _conv, _dense, _qkv_attention, _rotary
from torch_pointattn.ops._autograd import Derivatives, gradients_through, is_backward_recorded


class Linkable:
    """An operator whose first argument and first result are features.

    Args:
        op: the operator.
        rules: its derivatives. Their ``keep`` gives ``results`` tensors, and then the arguments.
        leaves: how many arguments after the first may want a gradient.
        results: see ``rules``.
    """

    def __init__(self, op: OpOverload, rules: Derivatives, leaves: int, results: int = 0) -> None:
        self.op, self.rules, self.leaves, self.results = op, rules, leaves, results
        self.call = internals.caller_of(op)
        types = ["Tensor"] * results + [str(x.type) for x in internals.schema_of(op).arguments]
        tensors = [i for i, name in enumerate(types) if "Tensor" in name]
        others = [i for i in range(len(types)) if i not in tensors]

        # Asking each kept value for its type would take longer than the call.
        self.tensor_count, self.sort = len(tensors), itemgetter(*tensors, *others)
        self.unsort = itemgetter(*map((tensors + others).index, range(len(types))))


FEED_FORWARD = Linkable(_dense.feed_forward_op, _dense.FEED_FORWARD, 7)
LINEAR_NORM = Linkable(_dense.linear_norm_op, _dense.LINEAR_NORM, 7, results=1)
CONV = Linkable(_conv.conv_op, _conv.CONV, 8)
ATTENTION = Linkable(_qkv_attention.qkv_attention, _qkv_attention.QKV_ATTENTION, 0, results=3)
ROTARY = Linkable(_rotary.rotary_op, _rotary.ROTARY, 0)


class Link(NamedTuple):
    """One call of a chain.

    Attributes:
        kind: its operator. The types of the features are settled.
        args: all arguments but the first.
        residual: the position of an argument that is only added to the result, or 0.
        on_results: is shown all results.
    """

    kind: Linkable
    args: tuple[Any, ...]
    residual: int = 0
    on_results: Callable[[Any], None] | None = None


def _one_by_one(
    x: Tensor, links: Sequence[Link], dtype: torch.dtype | None, is_direct: bool = False
) -> Tensor:
    x = x if dtype is None else x.to(dtype=dtype)
    for kind, args, _, on_results in links:
        results = kind.call(x, *args) if is_direct else kind.op(x, *args)
        x = results[0] if kind.results else results
        if on_results is not None:
            on_results(results)
    return x


class _Chain(internals.SingleLevelFunction):
    """A cast input is a second result, since higher derivatives reach the input through it."""

    @staticmethod
    def forward(ctx: Any, links: Sequence[Link], dtype: Any, x: Tensor, *leaves: Any) -> Any:
        kind, args, residual, _ = links[-1]
        ctx.adds_input = residual > 0 and args[residual - 1] is x
        ctx.residual = residual and residual - 1 - kind.leaves  # among the leaves, from their end
        spans = ctx.spans = []
        saved: list[Any] = []
        ctx.set_materialize_grads(False)
        cast = x = x if dtype is None else x.to(dtype=dtype)
        with internals.only_kernels():
            for kind, args, _, on_results in links:
                given = kind.rules.recorded_arguments((x, *args))
                results = kind.call(*given)
                values = kind.sort(kind.rules.keep(results, *given))
                saved += values[: kind.tensor_count]
                spans.append((kind, values[kind.tensor_count :]))
                x = results[0] if kind.results else results
                if on_results is not None:
                    on_results(results)
        ctx.save_for_backward(*saved)
        return x, None if dtype is None else cast

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        (grad, of_cast), needs, residual = given, list(ctx.needs_input_grad[2:]), ctx.residual
        if grad is None:
            return None, None, of_cast, *[None] * (len(needs) - 1)
        passes_on = residual != 0 and needs[residual]
        if passes_on:
            needs[residual] = False
        saved, skip = ctx.saved_tensors, None  # A checkpoint may run again here, and must record.
        if is_backward_recorded():
            with internals.without_autocast():
                grads = _recorded_gradients(ctx.spans, saved, grad, needs)
        else:
            skip = grad if passes_on and ctx.adds_input else None
            with internals.only_kernels():
                grads = _gradients(ctx.spans, saved, grad, needs, skip)
        if passes_on and skip is None:
            grads[residual] = grad
        if of_cast is not None and needs[0]:
            grads[0] = grads[0] + of_cast
        return None, None, *grads


_apply: Any = _Chain.apply  # type: ignore[attr-defined]
_Spans = Sequence[tuple[Linkable, tuple[Any, ...]]]  # each link's kind, and its other kept values


def _gradients(
    spans: _Spans, saved: tuple[Any, ...], grad: Any, needs: list[bool], skip: Tensor | None
) -> list[Any]:
    """``skip`` is added to the gradient of the input, if it can be by the first link's kernel."""
    grads: list[Any] = [None] * len(needs)
    end, last = len(needs), len(saved)
    for kind, others in reversed(spans):
        begin, first = end - kind.leaves, last - kind.tensor_count
        own = True in needs[:begin], *needs[begin:end]
        if True not in own:
            return grads
        values, backward = kind.unsort(saved[first:last] + others), kind.rules.backward
        if first == 0 and (kind is FEED_FORWARD or kind is CONV):
            found, skip = backward(grad, own, *values, skip=skip), None
        else:
            found = backward((grad,) if kind.results else grad, own, *values)
        grad, end, last = found[0], begin, first
        grads[begin : begin + len(found) - 1] = found[1:]
    grads[0] = grad if skip is None else skip + grad
    return grads


def _recorded_gradients(
    spans: _Spans, saved: tuple[Any, ...], grad: Tensor, needs: list[bool]
) -> list[Any]:
    """The features between the links are no part of any graph, so this finds them again."""
    calls, tensors = [], iter(saved)
    for kind, others in spans:
        values = kind.unsort((*[next(tensors) for _ in range(kind.tensor_count)], *others))
        calls.append((kind, values[kind.results :]))

    def run(x: Tensor, *flat: Any) -> Tensor:
        leaves = iter(flat)
        links = [
            Link(kind, (*[next(leaves) for _ in range(kind.leaves)], *args[1 + kind.leaves :]))
            for kind, args in calls
        ]
        return _one_by_one(x, links, None)

    flat = [leaf for kind, args in calls for leaf in args[1 : 1 + kind.leaves]]
    if not any(needs):
        return [None] * len(needs)
    return gradients_through(run, grad, needs, [calls[0][1][0], *flat])


def run_chain(x: Tensor, links: Sequence[Link], dtype: torch.dtype | None = None) -> Tensor:
    """Pass the features through the links, of which only the last may have a ``residual``.

    They are first cast to ``dtype``, which must not be their own.
    """
    if not links or torch.compiler.is_compiling() or internals.is_transformed():
        return _one_by_one(x, links, dtype)
    if torch.is_grad_enabled():
        if links[0].kind is ROTARY:  # A first link must keep its input.
            return run_chain(_one_by_one(x, links[:1], dtype), links[1:])
        leaves: list[Any] = []
        for link in links:
            leaves += link.args[: link.kind.leaves]
        if x.requires_grad or internals.any_requires_grad(*leaves):
            return _apply(links, dtype, x, *leaves)[0]
    with internals.only_kernels():
        return _one_by_one(x, links, dtype, is_direct=True)
