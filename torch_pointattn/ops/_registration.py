"""Complete an operator whose schema and kernels come from C++: fake, autograd, autocast, vmap."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_pointattn import _torch_internals as internals
from torch_pointattn._libraries import HAS_CUDA
from torch_pointattn._torch_internals import OpOverload, compiler, name_of, schema_of, tree_map
from torch_pointattn.ops._autograd import Derivatives, autograd_kernel

ops: Any = torch.ops.torch_pointattn
library = torch.library.Library("torch_pointattn", "IMPL")


class Signature:
    """An operator's arguments by the names in its schema."""

    def __init__(self, op: OpOverload) -> None:
        arguments = schema_of(op).arguments
        self.names = [argument.name for argument in arguments]
        self._defaults = [argument.default_value for argument in arguments]

    def complete(self, args: Sequence[Any]) -> list[Any]:
        """Restore the trailing defaults, which the dispatcher drops."""
        return [*args, *self._defaults[len(args) :]]

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """Name the arguments of a call."""
        return dict(zip(self.names, self.complete(args), strict=True))

    def name(self, values: Sequence[Any]) -> dict[str, Any]:
        """Name what stands in the places of the first arguments, such as their tangents."""
        return dict(zip(self.names, values, strict=False))

    def arrange(self, values: Mapping[str, Any]) -> tuple[Any, ...]:
        """Put values in the order of the arguments, with ``None`` for those that are missing."""
        return tuple(map(values.get, self.names))


def register(
    op: OpOverload,
    *,
    fake: Callable[..., Any],
    derivatives: Derivatives | None = None,
    features: Collection[str] = (),
    needs_host: bool = False,
    on_host: Collection[str] = (),
) -> Callable[..., Any]:
    """Register everything but the kernels, and return a cheaper way to call the operator.

    Args:
        op: the operator.
        fake: gives its outputs' shapes and dtypes, without branching on a count.
        derivatives: its rules, unless its outputs are integers.
        features: the arguments that autocast casts; tables and coordinates are not among them.
        needs_host: whether it may wait for a size.
        on_host: the tensors that it reads on the CPU, wherever the others are.
    """
    if needs_host or on_host:
        fake = partial(_fake_without_cuda_graphs, op, fake)
    torch.library.register_fake(op, partial(_checked_fake, op, fake, on_host), lib=library)
    compiler.watch_tracing(op, library)
    torch.library.register_vmap(op, partial(_loop_over_batch, op), lib=library)
    names = Signature(op).names
    places = [names.index(name) for name in features]
    for device in ("cpu", "cuda") if features else ():
        _register_autocast(op, places, device)
    if not HAS_CUDA:
        library.impl(op, partial(_refuse_cuda, op), "CUDA")
    if derivatives is None:
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        return op
    kernel = autograd_kernel(op, derivatives)
    library.impl(op, kernel, "Autograd", with_keyset=True)

    def call(*args: Any) -> Any:
        """The dispatcher would convert all arguments for each kernel in Python, and back."""
        if internals.is_traced(args):
            return op(*args)
        return kernel(None, *_cast(args, places) if places else args)

    return call


def _checked_fake(
    op: OpOverload, fake: Callable[..., Any], on_host: Collection[str], *args: Any
) -> Any:
    """One meta tensor sends a whole call here, whose result would pass for a computed one."""
    tensors = [
        (argument.name, tensor)
        for argument, value in zip(schema_of(op).arguments, args, strict=False)
        for tensor in (value if isinstance(value, list) else [value])
        if isinstance(tensor, Tensor) and argument.name not in on_host
    ]
    (lead_name, lead), *others = tensors
    for name, tensor in others:
        if tensor.device != lead.device:
            raise RuntimeError(
                f"{name_of(op)}: {name} must be on {lead.device} like {lead_name}, "
                f"got {tensor.device}"
            )
    return fake(*args)


def _fake_without_cuda_graphs(op: OpOverload, fake: Callable[..., Any], *args: Any) -> Any:
    compiler.keep_out_of_cuda_graphs(f"{op}, which needs the host")
    return fake(*args)


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Return the type to which autocast would cast these features, or None."""
    device = "cuda" if x.is_cuda else "cpu"
    casts = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if casts else None


def _cast(args: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """Do what autocast does to the arguments in these places."""
    args = [*args]
    for i in places:
        if isinstance(x := args[i], list):
            args[i] = _cast(x, range(len(x)))
        elif isinstance(x, Tensor) and x.is_floating_point():
            dtype = autocast_type(x) or x.dtype
            args[i] = x if x.dtype == dtype else x.to(dtype=dtype)
    return args


def _register_autocast(op: OpOverload, places: Sequence[int], device: str) -> None:
    key = f"Autocast{device.upper()}"
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))

    def kernel(*args: Any) -> Any:
        cast = _cast(args, places)
        with internals.without_keys(keys):
            return op(*cast)

    library.impl(op, kernel, key)


def _loop_over_batch(op: OpOverload, info: Any, dims: Any, *args: Any) -> tuple[Any, Any]:
    def select(value: Any, dim: Any, i: int) -> Any:
        if isinstance(dim, list):
            return [select(item, d, i) for item, d in zip(value, dim, strict=True)]
        if dim is None:
            return value
        # An empty batch sums to zeros, on which one call shows the shapes of the outputs.
        return value.select(dim, i) if size else value.sum(dim, dtype=value.dtype)

    size = info.batch_size
    results = [op(*select(args, list(dims), i)) for i in range(max(size, 1))]
    stacked = tree_map(lambda *outputs: torch.stack(outputs)[:size], *results)
    return stacked, tree_map(lambda _: 0, stacked)


def _refuse_cuda(op: OpOverload, *args: Any) -> NoReturn:
    raise RuntimeError(
        f"{name_of(op)}: got a CUDA tensor, but torch_pointattn was built without CUDA; with nvcc "
        "on the PATH or CUDA_HOME set, run `TORCH_POINTATTN_CUDA=1 pip install .` in its checkout"
    )
