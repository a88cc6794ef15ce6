"""Every use of PyTorch's private names, each with its reason. This file serves operators."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload as OpOverload  # for annotations
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree

# Nested arguments. PyTorch's pytrees have no public name.
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map

# Tells the tracer a fact about symbolic sizes, and checks it when they are known.
assume = torch._check

# An operator's autograd kernel records such a function, as PyTorch's C++ kernels do. The public
# register_autograd gives silent zeros under jvp, and fails under torch.func.grad.
SingleLevelFunction = _SingleLevelFunction
any_requires_grad = torch._C._any_requires_grad

# Guards that a dispatch kernel needs. They cost a fraction of what torch.autocast does.
without_autocast, without_keys = torch._C._DisableAutocast, torch._C._ExcludeDispatchKeyGuard
without_autograd = torch._C._AutoDispatchBelowAutograd
_BEFORE_KERNELS = "AutogradFunctionality", "AutogradOther", "AutocastCPU", "AutocastCUDA"
only_kernels = partial(
    without_keys,
    reduce(or_, [torch.DispatchKeySet(getattr(torch.DispatchKey, x)) for x in _BEFORE_KERNELS]),
)


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """An operator has no public accessor for its schema."""
    return op._schema


def name_of(op: OpOverload) -> str:
    """Return an operator's name without its namespace."""
    return op._opname


def caller_of(op: OpOverload) -> Callable[..., Any]:
    """Return a cheaper way into the dispatcher. Dynamo and ``__torch_function__`` do not see it."""
    return partial(torch._C._dispatch_call_boxed, op._handle)


def has_values(tensor: Tensor) -> bool:
    """Tell a real tensor from one that is being traced."""
    return not (tensor.is_meta or is_fake(tensor))


def below_autograd(op: OpOverload, keys: Any, args: Sequence[Any]) -> Any:
    """Go on from an autograd kernel to the next one."""
    with without_autograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def is_forward_mode_active() -> bool:
    """Tell whether tensors may have tangents, far faster than by asking each."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Tell whether forward mode or ``torch.func`` is on, which a plain Function cannot serve."""
    return is_forward_mode_active() or torch._C._are_functorch_transforms_active()


def is_traced(args: Sequence[Any]) -> bool:
    """Tell whether a compiler, a transform or an override must see a call of an operator."""
    return (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch.overrides.has_torch_function(args)
        or torch._C._is_tracing()
    )


def apply_single_level(function: Any, run: Callable[[], Any], *args: Any) -> Any:
    """Apply a ``SingleLevelFunction`` whose forward calls ``run``, also under ``torch.func``."""
    if not torch._C._are_functorch_transforms_active():
        return function.apply(run, *args)
    modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()

    def run_in_outer_modes() -> Any:
        # apply() turns both modes off, but the outer transforms have yet to record the call.
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            return run()

    with enable_single_level_autograd_function():
        return function.apply(run_in_outer_modes, *args)


def register_tensor_fields(structure: type, name: str, tensors: Sequence[str], *rest: str) -> None:
    """Do ``torch.export.register_dataclass``, which cannot leave the fields ``rest`` out."""
    _pytree.register_dataclass(
        structure, field_names=[*tensors], drop_field_names=[*rest], serialized_type_name=name
    )


def assert_on_device(holds: Tensor, message: str) -> None:
    """Stop unless a bool scalar is true. No public check avoids a wait, or survives compiling."""
    torch._assert_async(holds, message)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply a function to the tensors of nested arguments."""
    return _pytree.tree_map_only(Tensor, function, tree)


def named_leaves(tree: Any, whole: tuple[type, ...] = ()) -> list[tuple[str, Any]]:
    """Flatten nested arguments, except those of the types ``whole``. Each leaf gets its path."""
    leaves, _ = _pytree.tree_flatten_with_path(tree, is_leaf=lambda x: isinstance(x, whole))
    return [(_pytree.keystr(path), leaf) for path, leaf in leaves]
