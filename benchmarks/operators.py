"""Time a Case beside its formula under torch.compile, after checking that the two agree."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.measure import Call
from benchmarks.workloads import Case
from torch_pointattn._compare import differentiable, find_operator, find_reference

Function = Callable[..., Tensor]


def _passes(case: Case, function: Function, twice: Function, args: Sequence[Any]) -> list[Call]:
    """Return the calls to time; ``twice`` stands in for ``function`` in the second derivative."""
    calls = measure.passes(function, args, case.spread)
    if case.second_derivative:
        leaves, leaf_grad = differentiable(args), torch.randn_like(function(*args)).requires_grad_()
        grad_grads = [torch.randn_like(leaf) for leaf in leaves]

        def second() -> object:
            grads = torch.autograd.grad(twice(*args), leaves, leaf_grad, create_graph=True)
            return torch.autograd.grad(grads, [*leaves, leaf_grad], grad_grads)

        calls.append(second)
    return calls


def case_columns(case: Case, device: str, with_peer: bool) -> dict[str, str]:
    """Return the case's row of the table."""
    ours = case.function or find_operator(case.operator)
    formula = case.formula or find_reference(case.operator)
    args = case.arguments()
    error = measure.checked_error(ours, formula, args)
    calls = _passes(case, ours, ours, args)
    on_gpu = measure.eager_time if case.function else measure.replay_time  # Adapters may wait.
    timer = on_gpu if device == "cuda" else measure.wall_time
    columns = {
        "Operator": f"`{case.operator}`, {case.workload}",
        "Ours": measure.times(timer, calls),
    }
    peaks = [measure.peak_megabytes(calls[:2][-1], device)]
    if with_peer:
        torch.compiler.reset()
        peer_calls = _passes(case, torch.compile(formula, fullgraph=True), formula, args)
        columns["Compiled"] = measure.times(timer, peer_calls)
        peaks.append(measure.peak_megabytes(peer_calls[:2][-1], device))
    if device == "cuda":
        columns["Ours, eager"] = measure.times(measure.eager_time, calls)
        torch.use_deterministic_algorithms(True)
        columns["Ours, deterministic"] = measure.times(timer, calls)
        torch.use_deterministic_algorithms(False)
    columns["Peak MB"] = " vs ".join(f"{peak:.0f}" for peak in peaks)
    return columns | {"Error": f"{error:.0e}"}


def profile_case(case: Case, device: str) -> None:
    """List the kernels of the longest pass."""
    ours = case.function or find_operator(case.operator)
    measure.print_kernels(case.name, _passes(case, ours, ours, case.arguments())[-1], device)
