"""A training step of StratifiedUNet at its S3DIS sizes on the rooms, and its inference."""

import copy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch._inductor.utils import fresh_cache

import torch_pointattn as pa
from benchmarks import measure
from benchmarks.scans import load_scan

CLASSES = 13


class InHalves(torch.nn.Module):
    """An exported program holds only the autocast that is inside it."""

    def __init__(self, model: torch.nn.Module, enabled: bool) -> None:
        super().__init__()
        self.model, self.enabled = model, enabled

    def forward(self, feat: Tensor, xyz: Tensor, ptr: Tensor) -> Tensor:
        with torch.autocast(feat.device.type, torch.float16, enabled=self.enabled):
            return self.model(feat, xyz, ptr).float()


def _seconds(call: measure.Call) -> str:
    start = time.perf_counter()
    call()
    return f"{time.perf_counter() - start:.0f}"


def _package(
    model: torch.nn.Module, inputs: tuple[Tensor, ...]
) -> tuple[Callable[..., Tensor], str]:
    """Return the loaded AOTInductor package, and the seconds that it took to build."""
    points = torch.export.Dim("points")
    sizes = {0: points}, {0: points}, {0: torch.export.Dim("boundaries", min=3)}
    with torch.no_grad(), fresh_cache(), tempfile.TemporaryDirectory() as folder:
        program, path = torch.export.export(model, inputs, dynamic_shapes=sizes), f"{folder}/a.pt2"
        seconds = _seconds(
            lambda: torch._inductor.aoti_compile_and_package(program, package_path=path)
        )
        return torch._inductor.aoti_load_package(path), seconds


def report_step(data: Path, device: str, profile: bool) -> None:
    """Print a table, or with ``profile`` the operators of a compiled step.

    A GPU trains under float16 autocast with a gradient scaler, and the CPU in float32.
    """
    on_gpu = device == "cuda"
    xyz, ptr = load_scan(data, "rooms", device)
    inputs = torch.cat([xyz, torch.rand_like(xyz)], 1), xyz, ptr
    labels = torch.randint(CLASSES, (len(xyz),), device=device)
    model = InHalves(pa.nn.StratifiedUNet(6, CLASSES, drop_path=0.2), on_gpu).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device, enabled=on_gpu)

    def training(network: Callable[..., Tensor]) -> measure.Call:
        def step() -> None:
            loss = torch.nn.functional.cross_entropy(network(*inputs), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return step

    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    compiled = training(torch.compile(model, fullgraph=True))
    with fresh_cache():
        compile_seconds = _seconds(compiled)
    if profile:
        with torch.profiler.profile() as trace:
            compiled()
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        print(trace.key_averages().table(sort_by=order, row_limit=30))
        return

    served = copy.deepcopy(model).eval()
    package, package_seconds = _package(served, inputs)
    runs: dict[str, tuple[measure.Call, str]] = {
        "Step, eager": (training(model), ""),
        "Step, compiled": (compiled, compile_seconds),
        "Inference, eager": (torch.no_grad()(lambda: served(*inputs)), ""),
        "Inference, AOTInductor": (lambda: package(*inputs), package_seconds),
    }
    for row, (name, (call, build)) in enumerate(runs.items()):
        milliseconds = measure.eager_time(call, seconds=2) if on_gpu else measure.wall_time(call)
        peak = measure.peak_megabytes(call, device)
        columns = {"Run": name, "ms": measure.format_time(milliseconds), "Peak MB": f"{peak:.0f}"}
        measure.print_row(columns | {"Build, s": build}, with_header=row == 0)
