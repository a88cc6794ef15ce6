"""Every use of PyTorch's private names, each with its reason."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_arg
from torch.utils import _pytree

_ASSERT = torch.ops.aten._assert_scalar.default


def pin_traced_floats() -> None:
    """Turn the float arguments of the call that Dynamo is tracing into guarded constants.

    A schema has no symbolic floats, so an argument such as ``s + 0.5`` ends up as a constant in the
    compiled code. The key of PyTorch's cache leaves that constant out, and a later ``s`` would run
    the code of an earlier one. A fake calls this, which also covers calls through ``torch.ops``.
    """
    dynamo = sys.modules.get("torch._dynamo.utils")
    if (node := dynamo and dynamo.get_current_node()) is None:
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


def assert_on_device(holds: Tensor, message: str) -> None:
    """Stop unless a bool scalar is true. No public check avoids a wait, or survives compiling."""
    torch._assert_async(holds, message)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply a function to the tensors of nested arguments. Pytrees have no public name."""
    return _pytree.tree_map_only(Tensor, function, tree)


def named_leaves(tree: Any, whole: tuple[type, ...] = ()) -> list[tuple[str, Any]]:
    """Flatten nested arguments, except those of the types ``whole``. Each leaf gets its path."""
    leaves, _ = _pytree.tree_flatten_with_path(tree, is_leaf=lambda x: isinstance(x, whole))
    return [(_pytree.keystr(path), leaf) for path, leaf in leaves]


def allow_sizes_below(program: torch.export.ExportedProgram, size: int) -> None:
    """Remove assertions such as ``n != 1``, which tracing adds wherever a size could broadcast."""
    import sympy

    for node in program.graph.find_nodes(op="call_function", target=_ASSERT):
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

    settings = {"aot_inductor.metadata": metadata}
    aoti_compile_and_package(program, package_path=str(path), inductor_configs=settings)


def load_package(path: str | os.PathLike[str]) -> Any:
    """Open what ``compile_package`` wrote."""
    import torch._inductor.codecache  # PyTorch 2.10 fails to load a package without it

    return torch._inductor.aoti_load_package(os.fspath(path))
