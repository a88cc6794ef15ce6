"""Time each operator beside its formula under torch.compile, after checking that the two agree.

A cell reads forward / forward + backward, in milliseconds. A third figure goes on to the second
derivative, where the formula runs uncompiled because torch.compile has none.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import measure
from benchmarks.adapters import adapter_cases
from benchmarks.measure import Call
from benchmarks.overhead import report_overhead
from benchmarks.pooling import pooling_cases
from benchmarks.spatial import SCANS, report_scaling, report_scans
from benchmarks.step import report_step
from benchmarks.windows import report_windows
from benchmarks.workloads import Case, cases
from torch_pointattn._compare import (
    differentiable,
    find_operator,
    find_reference,
)

Function = Callable[..., Tensor]


def passes(case: Case, function: Function, twice: Function, args: Sequence[Any]) -> list[Call]:
    """Return the calls to time; ``twice`` stands in for ``function`` in the second derivative."""
    leaves = differentiable(args)
    if not leaves:
        return [lambda: function(*args)]
    grad = torch.randn_like(function(*args))
    if case.spread:
        grad *= (case.spread * torch.randn_like(grad[:, :1, :1])).exp()
    calls: list[Call] = [
        lambda: function(*args),
        lambda: torch.autograd.grad(function(*args), leaves, grad),
    ]
    if case.second_derivative:
        leaf_grad = grad.detach().requires_grad_()
        grad_grads = [torch.randn_like(leaf) for leaf in leaves]

        def second() -> object:
            grads = torch.autograd.grad(twice(*args), leaves, leaf_grad, create_graph=True)
            return torch.autograd.grad(grads, [*leaves, leaf_grad], grad_grads)

        calls.append(second)
    return calls


def _columns(case: Case, device: str, with_peer: bool) -> dict[str, str]:
    ours = case.function or find_operator(case.operator)
    formula = case.formula or find_reference(case.operator)
    args = case.arguments()
    error = measure.checked_error(ours, formula, args)
    calls = passes(case, ours, ours, args)
    on_gpu = measure.eager_time if case.function else measure.replay_time  # Adapters may wait.
    timer = on_gpu if device == "cuda" else measure.wall_time
    columns = {
        "Operator": f"`{case.operator}`, {case.workload}",
        "Ours": measure.times(timer, calls),
    }
    peaks = [measure.peak_megabytes(calls[:2][-1], device)]
    if with_peer:
        torch.compiler.reset()
        peer_calls = passes(case, torch.compile(formula, fullgraph=True), formula, args)
        columns["Compiled"] = measure.times(timer, peer_calls)
        peaks.append(measure.peak_megabytes(peer_calls[:2][-1], device))
    if device == "cuda":
        columns["Ours, eager"] = measure.times(measure.eager_time, calls)
        torch.use_deterministic_algorithms(True)
        columns["Ours, deterministic"] = measure.times(timer, calls)
        torch.use_deterministic_algorithms(False)
    columns["Peak MB"] = " vs ".join(f"{peak:.0f}" for peak in peaks)
    return columns | {"Error": f"{error:.0e}"}


def _profile(case: Case, device: str) -> None:
    ours = case.function or find_operator(case.operator)
    measure.print_kernels(case.name, passes(case, ours, ours, case.arguments())[-1], device)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("TORCH_POINTATTN_DATA", "data"),
        help="the folder with the scans (default: $TORCH_POINTATTN_DATA, or data)",
    )
    parser.add_argument("--threads", type=int, help="CPU threads (default: PyTorch's)")
    parser.add_argument("--no-peer", action="store_true", help="time our operators alone")
    parser.add_argument("--profile", action="store_true", help="list our kernels' times instead")
    parser.add_argument("--overhead", action="store_true", help="time tiny calls instead")
    parser.add_argument("--windows", action="store_true", help="time window attention instead")
    parser.add_argument("--adapters", action="store_true", help="time compat's adapters instead")
    parser.add_argument("--step", action="store_true", help="time the whole model instead")
    parser.add_argument("--geometry", action="store_true", help="time search and windows instead")
    parser.add_argument("--scaling", action="store_true", help="time those on large, odd clouds")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    device, on_gpu = options.device, options.device == "cuda"
    if options.threads:
        torch.set_num_threads(options.threads)
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, PyTorch {torch.__version__}")
    if options.overhead:
        return report_overhead(device)
    on_scans = options.geometry or options.scaling or options.windows or options.step
    has_scans = all((options.data / f"{scan}.npz").exists() for scan in SCANS)
    if (on_scans or options.adapters) and not has_scans:
        raise SystemExit(f"rooms.npz and street.npz must be in {options.data}; see --data")
    wanted = options.names or [""]
    torch.manual_seed(0)
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # CUDA graphs cannot capture the default one.
    if options.windows:
        report_windows(options.data, device, wanted, not options.no_peer, options.profile)
    if options.step:
        report_step(options.data, device, options.profile)
    if options.geometry:
        report_scans(options.data, device, not options.no_peer, options.profile)
    if options.scaling:
        report_scaling(options.data, device)
    if on_scans:
        return None

    known = *cases(options.data, device), *pooling_cases(options.data, device)
    if options.adapters:
        known = tuple(adapter_cases(options.data, device))
    chosen = [case for case in known if any(n in case.name for n in wanted)]
    if not (options.data / "rooms.npz").exists():
        print(f"Skipping the rooms: there is no rooms.npz in {options.data}; see --data")
        chosen = [case for case in chosen if not case.workload.startswith("room")]
    for case in chosen:
        if options.profile:
            _profile(case, device)
        else:
            columns = _columns(case, device, with_peer=not options.no_peer)
            measure.print_row(columns, with_header=case is chosen[0])


if __name__ == "__main__":
    main()
