"""Private names that look into modules, and that record them as CUDA graphs."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn.modules import module as module_file

_PLAIN_TYPES = (nn.Parameter, type(None), Tensor, FakeTensor, FunctionalTensor)
_REGISTRIES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BOOKKEEPING = len(vars(nn.Module()))  # So many attributes come before a module's own.


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a call of this module runs a hook. There is no public way to ask."""
    own = module.__dict__  # A module's attributes take three times as long.
    return bool(
        own["_forward_pre_hooks"]
        or own["_forward_hooks"]
        or own["_backward_pre_hooks"]
        or own["_backward_hooks"]
        or module_file._global_forward_pre_hooks
        or module_file._global_forward_hooks
        or module_file._global_backward_pre_hooks
        or module_file._global_backward_hooks
    )


def is_plain(tensor: Tensor) -> bool:
    """Tell a tensor, or its stand-in while tracing, from a subclass with operators of its own."""
    return type(tensor) in _PLAIN_TYPES


def is_called_plainly(module: nn.Module) -> bool:
    """Tell whether a module has no hook, no patched ``forward``, and ``is_plain`` parameters."""
    kind = type(module)
    for parameter in module._parameters.values():  # five times as fast as the public walk
        if type(parameter) not in _PLAIN_TYPES:
            return False
    if has_hooks(module) or "forward" in module.__dict__:
        return False
    # A class is patched if its forward was written elsewhere than it and its bases.
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    for base in kind.__mro__:  # noqa: SIM110  # A generator takes longer than all the rest.
        if base.__module__ == home:
            return True
    return False


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """Return those attributes, without ``Module``'s slow search for them where that can be."""
    own = layer._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return layer.weight, layer.bias


def running_statistics(norm: Any) -> tuple[Any, Any, Any]:
    """Do the same for a BatchNorm's running mean and variance, and its count of batches."""
    own = norm._buffers
    if "running_mean" in own and "running_var" in own and "num_batches_tracked" in own:
        return own["running_mean"], own["running_var"], own["num_batches_tracked"]
    return norm.running_mean, norm.running_var, norm.num_batches_tracked


def children_of(module: nn.Module) -> Collection[Any]:
    """Return a container's layers. Unlike ``children``, this keeps one that comes twice."""
    return module._modules.values()


class Snapshot:
    """All objects that a model's layers hold at one moment: parts, tensors, settings, hooks, code.

    A trainer that waits for the GPU at each step leaves it idle while its model is inspected. So
    ``is_of`` runs no Python for each layer.

    Attributes:
        layers: the model, and then all others.
        tensors: their parameters and buffers.
    """

    def __init__(self, model: nn.Module) -> None:
        self.layers = [model]
        for layer in self.layers:
            self.layers += [part for part in layer._modules.values() if part is not None]
        tensors = (x for own in self._tables("_parameters", "_buffers") for x in own.values())
        self.tensors: list[Tensor] = [x for x in tensors if x is not None]
        tables = self._tables("_modules", "_parameters", "_buffers", *_HOOKS)
        tables += [getattr(module_file, f"_global{name}") for name in _HOOKS]
        self._empty, self._filled = [x for x in tables if not x], [x for x in tables if x]
        bases = (base for kind in dict.fromkeys(map(type, self.layers)) for base in kind.__mro__)
        self._classes = [base for base in dict.fromkeys(bases) if base not in nn.Module.__mro__]
        self._sizes, self._objects = self._read()
        self._members = self.class_members()

    def _tables(self, *names: str) -> list[dict[Any, Any]]:
        return [*chain.from_iterable(map(attrgetter(*names), self.layers))]

    def _read(self) -> tuple[list[int], list[Any]]:
        tables = [*map(vars, self.layers), *self._filled]
        values = chain.from_iterable(map(methodcaller("values"), tables))
        kinds = map(type, chain(self.layers, self.tensors))
        return [*map(len, tables)], [*kinds, *values]

    def class_members(self) -> list[Any]:
        """Return the methods and constants of the layers' classes, but not what Python adds."""
        members = chain.from_iterable(vars(kind).items() for kind in self._classes)
        return [x for name, x in members if name[:2] != "__" or name == "__call__"]

    def is_of(self, model: nn.Module) -> bool:
        """Tell whether this model holds the same objects now. They may have changed in place."""
        if model is not self.layers[0] or any(self._empty):
            return False
        sizes, objects = self._read()
        return (
            sizes == self._sizes and all(map(is_, objects, self._objects)) and self.has_same_code()
        )

    def has_same_code(self) -> bool:
        """Tell whether the layers' classes have the same members now."""
        members = self.class_members()
        return len(members) == len(self._members) and all(map(is_, members, self._members))

    def settings(self) -> list[Any]:
        """Return the layers' plain attributes, without what ``Module`` keeps there."""
        return [
            x for layer in self.layers for x in islice(vars(layer).values(), _BOOKKEEPING, None)
        ]


def share_parts(wrapper: nn.Module, model: nn.Module) -> None:
    """Let a wrapper have the model's children, parameters and buffers, under the same names."""
    vars(wrapper).update({name: vars(model)[name] for name in _REGISTRIES})


def twin_of(module: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Copy a module with its present settings, and with other parameters and buffers."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, (dict, list, set)):
            vars(twin)[name] = copy.copy(value)
    for own in (twin._parameters, twin._buffers):
        own.update({name: replace(x) for name, x in own.items() if x is not None})
    twin._modules.update(
        {name: twin_of(part, replace) for name, part in twin._modules.items() if part is not None}
    )
    return twin


def is_intercepted() -> bool:
    """Tell whether something watches or changes operators or saved tensors, like a checkpoint."""
    modes = torch.overrides._get_current_function_mode_stack()
    return bool(
        torch._C._len_torch_dispatch_stack()
        or any(type(mode).__name__ != "DeviceContext" for mode in modes)
        or torch._C._autograd._top_saved_tensors_default_hooks(False)
    )


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Let a capture allocate cuBLAS's workspace in its own pool, as Inductor's captures do.

    Any other workspace may be freed, by Inductor for one, while the graph still uses it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def compile_for_all_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile whole graphs that serve every size of the axes that ``may_vary``.

    Inductor would compile again whenever a size crosses a threshold for fusing two reductions, and
    Dynamo would give up after eight cases of one function.
    """
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    return torch._dynamo.config.patch(recompile_limit=256)(compiled)


def may_vary(tensor: Tensor, axis: int) -> None:
    """Let Dynamo compile for every size along an axis, unless the code fixes it."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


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
