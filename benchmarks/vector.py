"""The layers of vector attention from q, k and v on, in training, and search beyond knn in 3-D."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_pointattn as pa
from benchmarks import measure, vector_formula
from benchmarks.measure import Call, Job, Row, Setup
from benchmarks.scans import load_scan
from torch_pointattn.nn._edge_norm import Neighborhood

# Each layer, and the share of the rooms' points that it gets.
LAYERS: dict[str, tuple[Callable[[], Any], float]] = {
    "v2, rooms, C = 48": (partial(pa.nn.GroupedVectorAttention, 48, 6), 1),
    "v2, a tenth of the rooms, C = 192": (partial(pa.nn.GroupedVectorAttention, 192, 24), 0.1),
    "v1, rooms, C = 64": (partial(pa.nn.PointTransformerLayer, 64, 64), 1),
}


def _ours(layer: Any, q: Tensor, k: Tensor, v: Tensor, xyz: Tensor, index: Tensor) -> Tensor:
    return layer._attend(q, k, v, Neighborhood.of(xyz, index), *layer._perceptrons())


def _formula(layer: Any, q: Tensor, *rest: Tensor) -> Tensor:
    with torch.autocast(q.device.type, torch.bfloat16, q.is_cuda, cache_enabled=False):
        return vector_formula.attend(layer, q, *rest).to(q.dtype)


def layer_passes(name: str, function: Callable[..., Tensor], setup: Setup) -> list[Call]:
    """A GPU takes bfloat16 features, and the CPU float32."""
    (make, share), (xyz, ptr) = LAYERS[name], load_scan(setup.data, "rooms", setup.device)
    if share < 1:
        kept, ptr = pa.farthest_point_sample(xyz, ptr, ratio=share)
        xyz = xyz[kept]
    layer, index = make().to(setup.device), pa.knn(xyz, 16, ptr)[0]
    dtype = torch.bfloat16 if xyz.is_cuda else torch.float32
    features = [
        xyz.new_empty(len(xyz), layer.in_channels, dtype=dtype).normal_().requires_grad_()
        for _ in "qkv"
    ]
    used = [
        x
        for key, x in layer.named_parameters()
        if not key.startswith(("linear_q", "linear_k", "linear_v"))
    ]
    return measure.passes(lambda *_: function(layer, *features, xyz, index), [*features, *used])


def _measure_layer(name: str, setup: Setup) -> Row:
    torch.compiler.reset()
    ways: dict[str, Callable[..., Tensor]] = {
        "Ours, eager": _ours,
        "Ours": torch.compile(_ours, fullgraph=True, dynamic=False),
    }
    if setup.with_peers:
        ways["Compiled"] = torch.compile(_formula, fullgraph=True, dynamic=False)
    row: Row = {}
    for way, function in ways.items():
        calls = layer_passes(name, function, setup)
        row[way] = [*map(measure.timer(setup.device), calls)]
        row[f"{way}, MB"] = measure.peak_megabytes(calls[1], setup.device)
    return row


def _feature_search(k: int, setup: Setup) -> tuple[Call, Call]:
    x = torch.randn(32, 1024, 64, device=setup.device)
    ptr = torch.arange(33, device=setup.device) * 1024
    return partial(pa.knn, x.flatten(0, 1), k, ptr), lambda: torch.cdist(x, x).topk(
        k, largest=False
    )


def _measure_search(k: int, setup: Setup) -> Row:
    times = map(measure.timer(setup.device), _feature_search(k, setup))
    return dict(zip(("Ours", "`cdist` and `topk`"), times, strict=True))


def _radius_call(scan: str, setup: Setup) -> Call:
    xyz, ptr = load_scan(setup.data, scan, setup.device)
    return partial(pa.radius_graph, xyz, 0.1, ptr)


def _measure_radius(scan: str, setup: Setup) -> Row:
    return {"Ours": measure.timer(setup.device, waits=True)(_radius_call(scan, setup))}


def _longest_pass(name: str, setup: Setup) -> Call:
    return layer_passes(name, _ours, setup)[1]


def layer_jobs(setup: Setup) -> Iterator[Job]:
    for name in LAYERS:
        yield Job(name, partial(_measure_layer, name, setup), partial(_longest_pass, name, setup))


def search_jobs(setup: Setup) -> Iterator[Job]:
    for k in (20, 40):
        yield Job(f"`knn`, k = {k}, 32 clouds of 1,024, D = 64", partial(_measure_search, k, setup))
    for scan in ("rooms", "street"):
        case = scan, setup
        yield Job(
            f"`radius_graph`, 0.1, {scan}",
            partial(_measure_radius, *case),
            partial(_radius_call, *case),
        )
