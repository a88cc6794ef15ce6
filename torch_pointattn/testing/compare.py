"""Compare an operator with its reference, for the self-check, the tests and the benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import torch_pointattn
from torch_pointattn import Graph, KernelMap, Patches, Windows, reference
from torch_pointattn._torch_internals import map_tensors, tree_leaves
from torch_pointattn.testing.inputs import TERMS

# The largest error allowed, as a share of a tensor's largest magnitude. For the half types it is a
# few roundings: composites round their intermediate results.
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 1e-4, torch.float64: 1e-11}


def _with_schema_arguments(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a function that takes a structure be called as its registered operator is."""

    def neighbor_attention(*args: Any) -> Tensor:
        options = dict(zip((*TERMS, "scale"), args[6:], strict=False))
        return function(*args[:3], Graph(*args[3:6]), **options)

    def window_attention(*args: Any) -> Tensor:
        options = dict(zip((*TERMS[:-1], "scale"), args[6:], strict=False))
        windows, (*of_keys, start) = Windows(*args[3:6]), args[12:] or [None] * 4
        keys = windows if of_keys[0] is None else Windows(*of_keys)
        if start is not None:
            keys = Patches(keys.ptr, keys.order, keys.coords, key_start=start)
        if of_keys[0] is None:
            return function(*args[:3], keys, **options)
        return function(*args[:3], windows, key_windows=keys, **options)

    def sparse_conv(*args: Any) -> Tensor:
        return function(*args[:2], KernelMap(*args[2:7]), args[8], transposed=args[7])

    def pool(x: Tensor, *args: Any) -> Tensor:
        if isinstance(args[0], Tensor):
            args = Graph(*args[:2]), *args[2:]
        return function(x, *args)

    adapters: dict[str, Any] = {
        "neighbor_attention": neighbor_attention,
        "window_attention": window_attention,
        "sparse_conv": sparse_conv,
        "pool": pool,
        "unpool": pool,
    }
    return adapters.get(getattr(function, "__name__", ""), function)


def find_operator(name: str) -> Callable[..., Tensor]:
    """Return the public function, or the registered operator where there is none."""
    function = getattr(torch_pointattn, name, None) or getattr(torch.ops.torch_pointattn, name)
    return _with_schema_arguments(function)


def find_reference(name: str) -> Callable[..., Tensor]:
    """Return the twin in stock PyTorch of ``find_operator(name)``."""
    return _with_schema_arguments(getattr(reference, name))


def place(args: Sequence[Any], device: torch.device | str, dtype: torch.dtype) -> Any:
    """Copy the tensors to ``device``; the floating ones become leaves of ``dtype``."""

    def copy(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device)
        return tensor.detach().to(device, dtype, copy=True).requires_grad_()

    return map_tensors(copy, args)


def differentiable(args: Sequence[Any]) -> list[Tensor]:
    """Return the tensors among ``args`` that require a gradient."""
    return [arg for arg in tree_leaves(args) if isinstance(arg, Tensor) and arg.requires_grad]


def output_and_gradients(function: Callable[..., Tensor], args: Sequence[Any]) -> list[Tensor]:
    """Run forward, then backward from a seeded gradient that every dtype holds exactly."""
    output, leaves = function(*args), differentiable(args)
    if not leaves:
        return [output]
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    grad = ((grad * 32).round() / 32).to(output.device, output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def identical(actual: Any, expected: Any) -> bool:
    """Tell whether two results hold the same tensors, in dtype and in every value."""
    ours, theirs = tree_leaves(actual), tree_leaves(expected)
    return len(ours) == len(theirs) and all(
        a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu()) if isinstance(a, Tensor) else a is b
        for a, b in zip(ours, theirs, strict=True)
    )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest difference as a share of the largest magnitude; NaN counts as infinite."""
    if actual.shape != expected.shape:
        return torch.inf
    if expected.numel() == 0:
        return 0.0
    difference = (actual.to(expected.device, torch.float64) - expected).abs().max()
    share = difference / expected.abs().max().double().clamp(min=1e-300)
    return share.nan_to_num(torch.inf, torch.inf).item()
