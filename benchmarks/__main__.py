"""Time each operator beside its formula under torch.compile, after checking that the two agree.

A cell reads forward / forward + backward, in milliseconds. A third figure goes on to the second
derivative, where the formula runs uncompiled because torch.compile has none.
"""

import argparse
import os
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.adapters import adapter_cases
from benchmarks.growth import report_growth
from benchmarks.operators import case_columns, profile_case
from benchmarks.overhead import report_overhead
from benchmarks.plot import report_plot
from benchmarks.pooling import pooling_cases
from benchmarks.spatial import SCANS, report_scaling, report_scans
from benchmarks.step import report_step
from benchmarks.windows import report_windows
from benchmarks.workloads import cases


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
    parser.add_argument("--growth", action="store_true", help="time cases at ten times their size")
    parser.add_argument("--plot", type=Path, help="time the README's cases, and draw this picture")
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
    reports = "geometry", "scaling", "windows", "step", "growth", "plot"
    on_scans = any(getattr(options, report) for report in reports)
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
    if options.growth:
        report_growth(options.data, device, wanted)
    if options.plot:
        report_plot(options.data, device, hardware, options.plot)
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
            profile_case(case, device)
        else:
            columns = case_columns(case, device, with_peer=not options.no_peer)
            measure.print_row(columns, with_header=case is chosen[0])


if __name__ == "__main__":
    main()
