"""Every use of PyTorch's private names, each with its reason."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import OpOverload as OpOverload  # for annotations
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.fx.node import map_arg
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


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    """An operator has no public accessor for its schema."""
    return op._schema


def name_of(op: OpOverload) -> str:
    """Return an operator's name without its namespace."""
    return op._opname


def has_values(tensor: Tensor) -> bool:
    """Tell a real tensor from one that is being traced."""
    return not (tensor.is_meta or is_fake(tensor))


def below_autograd(op: OpOverload, keys: Any, args: Sequence[Any]) -> Any:
    """Go on from an autograd kernel to the next one."""
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *args)


def is_forward_mode_active() -> bool:
    """Tell whether tensors may have tangents, far faster than by asking each."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Tell whether forward mode or ``torch.func`` is on, which a plain Function cannot serve."""
    return is_forward_mode_active() or torch._C._are_functorch_transforms_active()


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


def keep_out_of_cuda_graphs(reason: str) -> None:
    """Tell Inductor, which runs a fake as it lowers, neither to capture that graph nor to cut it.

    With the public ``cudagraph_unsafe`` tag it would record the parts between the waits again for
    every size, and PyTorch 2.11 gives wrong results for a ``cat`` of tensors from several parts.
    """
    state = sys.modules.get("torch._inductor.virtualized")
    graph: Any = state and state.V.graph
    if getattr(graph, "disable_cudagraphs_reason", True) is None:
        graph.disable_cudagraphs_reason = reason
        graph.codegen = torch._inductor.config.patch("triton.cudagraphs", False)(graph.codegen)


def keep_one_graph_under_ddp() -> None:
    """Dynamo would cut the graph at DDP's buckets, and has no public switch for that."""
    torch._dynamo.config.optimize_ddp = False


def compile_for_all_sizes(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Compile whole graphs that serve every size of the axes that ``may_vary``.

    Inductor would compile again whenever a size crosses a threshold for fusing two reductions, and
    Dynamo would give up after eight cases of one function.
    """
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    compiled = torch.compile(function, fullgraph=True, options=options, **settings)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def pin_traced_floats() -> None:
    """Turn the float arguments of the call that Dynamo is tracing into guarded constants.

    A schema has no symbolic floats, so an argument such as ``s + 0.5`` ends up as a constant in the
    compiled code. The key of PyTorch's cache leaves that constant out, and a later ``s`` would run
    the code of an earlier one. A fake calls this, which also covers calls through ``torch.ops``.
    """
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo is None or (node := dynamo.get_current_node()) is None:
        return

    def pin(argument: torch.fx.Node) -> torch.fx.Node | float:
        value = argument.meta.get("example_value")
        return float(value) if isinstance(value, torch.SymFloat) else argument

    node.args, node.kwargs = map_arg((node.args, node.kwargs), pin)


def register_tensor_fields(structure: type, name: str, tensors: Sequence[str], *rest: str) -> None:
    """Do ``torch.export.register_dataclass``, which cannot leave the fields ``rest`` out."""
    _pytree.register_dataclass(
        structure, field_names=[*tensors], drop_field_names=[*rest], serialized_type_name=name
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a call of this module runs a hook of its own. There is no public way to ask."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def parts_of(model: torch.nn.Module) -> tuple[list[torch.nn.Module], list[Tensor]]:
    """Return all layers, and all parameters and buffers, ten times as fast as the public walks."""
    layers = [model]
    for layer in layers:
        layers += [part for part in layer._modules.values() if part is not None]
    held = (
        x for layer in layers for own in (layer._parameters, layer._buffers) for x in own.values()
    )
    return layers, [x for x in held if x is not None]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy many tensors, with few launches for each pair of dtypes."""
    groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source.contiguous())
    for group in groups.values():
        torch._foreach_copy_(*group)


def views_like(flat: Tensor, tensors: list[Tensor]) -> Sequence[Tensor]:
    """Cut a vector into views of these tensors' shapes, without a loop in Python."""
    return torch._C._nn.unflatten_dense_tensors(flat, tensors)


def may_vary(tensor: Tensor, axis: int) -> None:
    """Let Dynamo compile for every size along an axis, unless the code fixes it."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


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


def allow_sizes_below(program: torch.export.ExportedProgram, size: int) -> None:
    """Remove assertions such as ``n != 1``, which tracing adds wherever a size could broadcast."""
    import sympy

    assertion = torch.ops.aten._assert_scalar.default
    for node in program.graph.find_nodes(op="call_function", target=assertion):
        condition = node.args[0].meta["val"]
        relation = condition.node.expr if isinstance(condition, torch.SymBool) else None
        if isinstance(relation, sympy.Ne) and relation.rhs in range(size):
            program.graph.erase_node(node)
    program.graph_module.recompile()


def compile_package(
    program: torch.export.ExportedProgram, path: Path, metadata: dict[str, str]
) -> None:
    """AOTInductor's documented entry points are in a private module."""
    from torch._inductor import aoti_compile_and_package

    settings: dict[str, Any] = {"aot_inductor.metadata": metadata}
    if torch.__version__ < "2.12":  # The grid of a tiled kernel divides by zero for no points.
        settings["triton.max_tiles"] = 1
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)


def load_package(path: str | os.PathLike[str]) -> Any:
    """Open what ``compile_package`` wrote."""
    import torch._inductor.codecache  # PyTorch 2.10 fails to load a package without it

    return torch._inductor.aoti_load_package(os.fspath(path))


def mark_dynamic(tensor: Tensor, axis: int) -> None:
    """Have the first compilation serve every size along an axis."""
    torch._dynamo.mark_dynamic(tensor, axis)


def empty_compiler_caches() -> AbstractContextManager[None]:
    """Return a context in which a build is timed as a user's first would be."""
    from torch._inductor.utils import fresh_cache

    return fresh_cache()


def compile_beside_others() -> None:
    """Keep Inductor to one core, and from storing which settings were fastest on a shared GPU."""
    from torch._inductor import config

    config.compile_threads, config.autotune_local_cache = 1, False
