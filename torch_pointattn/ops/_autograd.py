"""Build an operator's autograd kernel from its derivative rules.

``torch.library.register_autograd`` has no forward mode, so ``jvp`` would silently give zeros, and
``torch.func.grad`` refuses it. This kernel instead records a single-level function, as PyTorch's
own C++ kernels do. One registration then serves backward, forward mode and ``torch.func``, for
direct ``torch.ops`` calls and for composites too.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress, zip_longest
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_pointattn import _torch_internals as internals
from torch_pointattn._torch_internals import OpOverload

# Per value, the length of a list, or None for anything else.
_Layout = list[int | None]


@dataclass(frozen=True)
class Derivatives:
    """An operator's derivative rules. They call registered operators only, so that they trace.

    Attributes:
        backward: ``(grad, needs, *kept)`` gives the gradients of the leading arguments. ``grad`` is
            a tuple if there are several outputs, and ``needs`` has a flag per argument.
        jvp: ``(tangents, *kept)`` gives the tangents of the outputs. A ``formula`` needs none.
        keep: ``(output, *args)`` gives what the two rules need; by default, the arguments.
        fill_missing: whether absent gradients and tangents arrive as zeros rather than ``None``.
        constant_outputs: the positions of floating outputs that take no gradient.
        recorded_arguments: changes the arguments of a call that is being recorded.
        formula: the operator, composed of others. Forward mode and ``torch.func`` take it instead,
            and ``backward`` does when it is recorded, so ``backward`` needs no derivatives.
    """

    backward: Callable[..., tuple[Any, ...]]
    jvp: Any = None
    keep: Callable[..., tuple[Any, ...]] = lambda output, *args: args
    fill_missing: bool = True
    constant_outputs: Sequence[int] = ()
    recorded_arguments: Callable[[Sequence[Any]], Sequence[Any]] = lambda args: args
    formula: Callable[..., Any] | None = None


def bilinear_jvp(
    op: Callable[..., Any], first: Sequence[int], second: Sequence[int]
) -> Callable[..., Any]:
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


def is_backward_recorded() -> bool:
    """Tell whether the gradients that are being found will be differentiated in turn."""
    return torch.is_grad_enabled() or internals.is_forward_mode_active()


@cache
def selection(needs: tuple[bool, ...]) -> tuple[int, Any]:
    """Return the bits that ask for these gradients, and what puts them and a None in order."""
    wanted = [i for i, needed in enumerate(needs) if needed]
    places = [wanted.index(i) if needed else -1 for i, needed in enumerate(needs)]
    return sum(1 << i for i in wanted), itemgetter(*places)


def gradients_through(
    function: Callable[..., Tensor], grad: Tensor, needs: Sequence[bool], args: Sequence[Any]
) -> list[Tensor | None]:
    """Return the differentiable gradients of ``function(*args)`` in the arguments that need one."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view keeps apart what reaches one tensor through several arguments.
        own = [x.view_as(x) if needed else x for x, needed in zip_longest(args, needs)]
        wanted = [*compress(own, needs)]
        grads = iter(torch.autograd.grad(function(*own), wanted, grad, create_graph=creates_graph))
    return [next(grads) if needed else None for needed in needs]


def _flatten(values: Sequence[Any]) -> tuple[list[Any], _Layout]:
    flat: list[Any] = []
    for value in values:
        flat += value if isinstance(value, list) else (value,)
    return flat, [len(value) if isinstance(value, list) else None for value in values]


def _nest(flat: Sequence[Any], layout: _Layout | None) -> Sequence[Any]:
    if layout is None:
        return flat
    values = iter(flat)
    return [next(values) if n is None else [next(values) for _ in range(n)] for n in layout]


def keep(ctx: Any, values: Sequence[Any]) -> None:
    """Save tensors and other values for ``kept``."""
    tensors = [value if isinstance(value, Tensor) else None for value in values]
    ctx.save_for_backward(*tensors)
    if internals.is_transformed():
        ctx.save_for_forward(*tensors)
    ctx.others = [value if x is None else None for x, value in zip(tensors, values, strict=True)]


def kept(ctx: Any) -> list[Any]:
    """Return what ``keep`` saved."""
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


def _has_tangent(values: Sequence[Any]) -> bool:
    return any(
        isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
        for value in values
    )


def _is_tensor_list(kind: Any) -> bool:
    return isinstance(kind, torch.ListType) and isinstance(kind.getElementType(), torch.TensorType)


def autograd_kernel(op: OpOverload, rules: Derivatives) -> Callable[..., Any]:
    """Return the kernel for ``op``'s Autograd key.

    It takes the dispatch key set first, or None for a call that has not come from the dispatcher.
    """
    schema, call = internals.schema_of(op), internals.caller_of(op)
    returns_list = _is_tensor_list(schema.returns[0].type)
    takes_list = any(_is_tensor_list(argument.type) for argument in schema.arguments)

    def run(keys: Any, args: Sequence[Any]) -> Any:
        if keys is not None:
            return internals.below_autograd(op, keys, args)
        with internals.only_kernels():
            return call(*args)

    def forward(ctx: Any, run: Callable[[], Any], args: Any, layout: _Layout, *_: Any) -> Any:
        output = run()
        ctx.layout = layout
        ctx.set_materialize_grads(rules.fill_missing)
        if rules.constant_outputs:
            ctx.mark_non_differentiable(*(output[i] for i in rules.constant_outputs))
        keep(ctx, rules.keep(output, *args))
        return tuple(output) if returns_list else output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        needs, values = ctx.needs_input_grad[3:], kept(ctx)  # A checkpoint may run again here.
        grad = grads if returns_list or len(grads) > 1 else grads[0]
        with internals.without_autocast():  # The forward pass has settled the types.
            found = rules.backward(grad, _nest(needs, ctx.layout), *values)
        flat = _flatten(found)[0] if takes_list else found
        return None, None, None, *flat, *[None] * (len(needs) - len(flat))

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        output = rules.jvp(_nest(tangents[3:], ctx.layout), *kept(ctx))
        return tuple(output) if returns_list else output

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "jvp": staticmethod(jvp),
    }
    function: Any = type(internals.name_of(op), (internals.SingleLevelFunction,), methods)

    def kernel(keys: Any, *args: Any) -> Any:
        if rules.formula and internals.is_transformed():
            return rules.formula(*args)
        if not (torch.is_grad_enabled() and internals.any_requires_grad(*args)) and not (
            internals.is_forward_mode_active() and _has_tangent(_flatten(args)[0])
        ):
            return run(keys, args)
        flat, layout = _flatten(args) if takes_list else (args, None)
        recorded = partial(run, keys, rules.recorded_arguments(args))
        output = internals.apply_single_level(function, recorded, args, layout, *flat)
        return list(output) if returns_list else output

    return kernel
