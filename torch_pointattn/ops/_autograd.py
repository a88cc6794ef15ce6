"""Build an operator's autograd kernel from its derivative rules.

``torch.library.register_autograd`` has no forward mode, so ``jvp`` would silently give zeros, and
``torch.func.grad`` refuses it. This kernel instead records a single-level function, as PyTorch's
own C++ kernels do. One registration then serves backward, forward mode and ``torch.func``, for
direct ``torch.ops`` calls and for composites too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# Per value, the length of a list, or None for anything else.
_Layout = list[int | None]


@dataclass(frozen=True)
class Derivatives:
    """An operator's derivative rules. They call registered operators only, so that they trace.

    Attributes:
        backward: ``(grad, needs, *kept)`` gives the gradients of the leading arguments. ``grad`` is
            a tuple if there are several outputs, and ``needs`` has a flag per argument.
        jvp: ``(tangents, *kept)`` gives the tangents of the outputs.
        keep: ``(output, *args)`` gives what the two rules need; by default, the arguments.
        fill_missing: whether absent gradients and tangents arrive as zeros rather than ``None``.
        constant_outputs: the positions of floating outputs that take no gradient.
    """

    backward: Callable[..., tuple[Any, ...]]
    jvp: Callable[..., Any]
    keep: Callable[..., tuple[Any, ...]] = lambda output, *args: args
    fill_missing: bool = True
    constant_outputs: Sequence[int] = ()


def bilinear_jvp(op: OpOverload, first: Sequence[int], second: Sequence[int]) -> Callable[..., Any]:
    """Return the ``jvp`` of an operator that is linear in each of two groups of arguments."""

    def jvp(tangents: Sequence[Tensor | None], *args: Any) -> Any:
        def term(group: Sequence[int]) -> Any:
            changed = list(args)
            for i in group:
                changed[i] = torch.zeros_like(args[i]) if tangents[i] is None else tangents[i]
            return op(*changed)

        a, b = term(first), term(second)
        return a + b if isinstance(a, Tensor) else tuple(map(torch.add, a, b))

    return jvp


def _flatten(values: Sequence[Any]) -> tuple[list[Any], _Layout]:
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, list) else (value,)
    return flat, [len(value) if isinstance(value, list) else None for value in values]


def _nest(flat: Sequence[Any], layout: _Layout) -> list[Any]:
    values = iter(flat)
    return [next(values) if n is None else [next(values) for _ in range(n)] for n in layout]


def _keep(ctx: Any, values: Sequence[Any]) -> None:
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.others = [None if isinstance(value, Tensor) else value for value in values]


def _kept(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


def _has_tangent(values: Sequence[Any]) -> bool:
    return any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def autograd_kernel(op: OpOverload, rules: Derivatives) -> Callable[..., Any]:
    """Return the kernel for ``op``'s Autograd key; it takes the dispatch key set first."""
    returns_list = isinstance(op._schema.returns[0].type, torch.ListType)

    def below_autograd(keys: Any, args: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, run: Callable[[], Any], args: Any, layout: _Layout, *_: Any) -> Any:
        output = run()
        ctx.layout = layout
        ctx.set_materialize_grads(rules.fill_missing)
        if rules.constant_outputs:
            ctx.mark_non_differentiable(*(output[i] for i in rules.constant_outputs))
        _keep(ctx, rules.keep(output, *args))
        return tuple(output) if returns_list else output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad[3:]
        grad = grads if returns_list or len(grads) > 1 else grads[0]
        with torch._C._DisableAutocast():  # The forward pass has settled the types.
            flat, _ = _flatten(rules.backward(grad, _nest(needs, ctx.layout), *_kept(ctx)))
        return None, None, None, *flat, *[None] * (len(needs) - len(flat))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        output = rules.jvp(_nest(tangents[3:], ctx.layout), *_kept(ctx))
        return tuple(output) if returns_list else output

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "jvp": staticmethod(jvp),
    }
    function: Any = type(op._opname, (_SingleLevelFunction,), methods)

    def record(keys: Any, args: Sequence[Any]) -> Any:
        flat, layout = _flatten(args)
        if not torch._C._are_functorch_transforms_active():
            return function.apply(lambda: below_autograd(keys, args), args, layout, *flat)
        modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

        def run() -> Any:
            # apply() turns both modes off, but the outer transforms have yet to record the call.
            with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
                return below_autograd(keys, args)

        with enable_single_level_autograd_function():
            return function.apply(run, args, layout, *flat)

    def kernel(keys: Any, *args: Any) -> Any:
        if (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)) or (
            forward_ad._current_level >= 0 and _has_tangent(_flatten(args)[0])
        ):
            output = record(keys, args)
            return list(output) if returns_list else output
        return below_autograd(keys, args)

    return kernel
