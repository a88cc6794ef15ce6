"""Time and memory of a call. Times are medians, in milliseconds."""

import statistics
import time
from collections.abc import Callable
from itertools import accumulate

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def _median(sample: Callable[[], float], seconds: float) -> float:
    """Take three samples at least, and more until the time is used up."""
    deadline = time.perf_counter() + seconds
    samples: list[float] = []
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(sample())
    return statistics.median(samples)


def _between_events(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def wall_time(call: Call, repeats: int = 1, seconds: float = 2.0) -> float:
    """Return the time that the host spends in a call."""

    def sample() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) * 1e3 / repeats

    call()
    return _median(sample, seconds)


def eager_time(call: Call) -> float:
    """Return the time between CUDA events around one call on an idle GPU, Python's included."""
    call()
    return _median(lambda: _between_events(call, 1), 0.1)


def replay_time(call: Call) -> float:
    """Return the GPU's time alone, from a CUDA graph of the call. Needs a non-default stream."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return _median(lambda: _between_events(graph.replay, 5), 0.1)


def peak_megabytes(call: Call, device: str) -> float:
    """Return the most memory that a call holds beyond what existed before it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0)) / 1e6


def _kernel_times(call: Call, device: str) -> list[tuple[str, float]]:
    """Return the kernels of one call, or on the CPU its operators, in order."""
    call()
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as trace:
        call()
        if device == "cuda":
            torch.cuda.synchronize()
    events = sorted(trace.events() or [], key=lambda event: event.time_range.start)
    if device == "cuda":
        return [(e.name, e.device_time / 1e3) for e in events if e.device_type == DeviceType.CUDA]
    return [(e.name, e.self_cpu_time_total / 1e3) for e in events if e.self_cpu_time_total > 300]


def print_kernels(title: str, call: Call, device: str) -> None:
    """List the times of one call's kernels."""
    print(title)
    for name, duration in _kernel_times(call, device):
        for noise in ("void ", "pointattn::", "(anonymous namespace)::", "at::native::"):
            name = name.replace(noise, "")
        print(f"  {duration:8.3f}  {name.partition('(')[0][:80]}")


def format_time(milliseconds: float) -> str:
    """Round to about three digits."""
    return f"{milliseconds:.{3 if milliseconds < 1 else 2 if milliseconds < 10 else 0}f}"
