"""Time a Case beside its formula under torch.compile, after checking that the two agree."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.adapters import adapter_cases
from benchmarks.measure import Call, Job, Row, Setup
from benchmarks.pooling import pooling_cases
from benchmarks.workloads import Case, attention_cases, other_cases
from torch_pointattn.testing.compare import differentiable, find_operator, find_reference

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


def _measure(case: Case, setup: Setup) -> Row:
    ours = case.function or find_operator(case.operator)
    formula = case.formula or find_reference(case.operator)
    args = case.arguments()
    error = measure.checked_error(setup, ours, formula, args)
    calls = _passes(case, ours, ours, args)
    timer = measure.timer(setup.device, waits=case.function is not None)  # Adapters may wait.
    row: Row = {"Ours": [*map(timer, calls)]}
    peaks: Row = {"Our peak, MB": measure.peak_megabytes(calls[:2][-1], setup.device)}
    for name, peer in {"Compiled": formula, "Dense": case.dense}.items():
        if peer and setup.with_peers:
            torch.compiler.reset()
            peer_calls = _passes(case, torch.compile(peer, fullgraph=True), peer, args)
            row[name] = [*map(timer, peer_calls)]
            peak = measure.peak_megabytes(peer_calls[:2][-1], setup.device)
            peaks.setdefault("Compiled peak, MB", peak)
    if setup.device == "cuda":
        row["Ours, eager"] = [*map(measure.eager_time, calls)]
        torch.use_deterministic_algorithms(True)
        row["Ours, deterministic"] = [*map(timer, calls)]
        torch.use_deterministic_algorithms(False)
    return row | peaks | {"Error": error}


def _longest_pass(case: Case) -> Call:
    ours = case.function or find_operator(case.operator)
    return _passes(case, ours, ours, case.arguments())[:2][-1]


def _jobs(cases: Iterable[Case], setup: Setup) -> Iterator[Job]:
    for case in cases:
        name = f"`{case.operator}`, {case.workload}"
        yield Job(name, partial(_measure, case, setup), partial(_longest_pass, case))


def attention_jobs(setup: Setup) -> Iterator[Job]:
    return _jobs(attention_cases(setup.data, setup.device, setup.grow), setup)


def other_jobs(setup: Setup) -> Iterator[Job]:
    return _jobs(other_cases(setup.data, setup.device, setup.grow), setup)


def pooling_jobs(setup: Setup) -> Iterator[Job]:
    return _jobs(pooling_cases(setup.data, setup.device), setup)


def adapter_jobs(setup: Setup) -> Iterator[Job]:
    return _jobs(adapter_cases(setup.data, setup.device), setup)
