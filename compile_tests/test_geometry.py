"""From raw coordinates to attention in one graph, through sizes that depend on the data."""

import io

import pytest
import torch
from torch.export import Dim

import torch_pointattn as pa
from compile_tests.test_compile import assert_same_as_eager, compiled
from tests.samples import assert_matches
from torch_pointattn._compare import identical, place
from torch_pointattn._inputs import GEOMETRY, draw_clouds

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Chain(torch.nn.Module):
    """Two stages of a U-Net, which between them call every operator of geometry and pooling."""

    def forward(self, x, table, xyz, ptr):
        samples, coarse_ptr = pa.farthest_point_sample(xyz, ptr, count=ptr.diff() // 4 + 1)
        graph = pa.stratified_graph(xyz, 0.16, samples, ptr, shift=0.5, step=0.01, origin=(0, 0, 0))
        x = pa.neighbor_attention(x, x, x, graph, table_q=table)

        coarse_xyz = xyz[samples]
        index, _ = pa.knn(xyz, 8, ptr, queries=coarse_xyz, query_ptr=coarse_ptr, radius=0.4)
        y = pa.pool(x, pa.Graph.from_neighbors(index), "max") + pa.group(x, index).sum(1)
        cells = pa.voxel_windows(coarse_xyz, 0.5, coarse_ptr, bins=4)
        graph = pa.relative_bins(coarse_xyz, cells.to_graph(), 0.64, 0.02)
        y = pa.neighbor_attention(y, y, y, graph, table_v=table)
        y = pa.window_attention(y, y, y, cells, table_k=table)

        fewer, fewer_ptr = pa.farthest_point_sample(coarse_xyz, coarse_ptr, ratio=0.5)
        patches = pa.curve_windows(coarse_xyz[fewer], 0.05, 4, fewer_ptr, curve="z-trans")
        z = pa.unpool(pa.pool(pa.group(y, fewer), patches, "mean"), patches)
        return x + pa.interpolate(
            z, *pa.knn(coarse_xyz[fewer], 3, fewer_ptr, queries=xyz, query_ptr=ptr)
        )


def chain_inputs(device, *sizes):
    xyz, ptr = draw_clouds(*sizes)
    torch.manual_seed(0)
    features = torch.randn(len(xyz), 2, 16), torch.randn(3, 64, 2, 16)
    return *place(features, device, torch.float32), xyz.to(device), ptr.to(device)


def test_chain_compiles_once_with_its_backward(device):
    function = compiled(Chain(), dynamic=True)
    assert_same_as_eager(function, Chain(), chain_inputs(device, 90, 0, 50, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in ((300, 211), (0, 2)):
            assert_same_as_eager(function, Chain(), chain_inputs(device, *sizes))


def package(module, inputs, sizes, folder):
    program, file = torch.export.export(module, inputs, dynamic_shapes=sizes), io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    path = str(folder / "package.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.load(file), package_path=path)
    return torch._inductor.aoti_load_package(path)


@torch.no_grad()
def test_chain_runs_from_a_package_at_other_sizes(device, tmp_path):
    points = Dim("points")
    sizes = {0: points}, None, {0: points}, {0: Dim("boundaries", min=3)}
    run = package(Chain(), chain_inputs(device, 90, 0, 50, 7), sizes, tmp_path)
    for inputs in (chain_inputs(device, 300, 211), chain_inputs(device, 1, 2, 1)):
        assert_matches([run(*inputs)], [Chain()(*inputs)], torch.float32)


class Defaults(torch.nn.Module):
    """Takes and returns Windows, and leaves the operators' optional arguments out."""

    def forward(self, xyz, windows):
        sums = pa.knn(xyz, 2)[0].sum(1), pa.pool(xyz, windows, "sum")
        samples, _ = pa.farthest_point_sample(xyz, count=xyz.shape[0] // 2)
        found = pa.voxel_windows(xyz, 2), pa.curve_windows(xyz.int(), None, 3)
        return *sums, *found, pa.stratified_graph(xyz, 2, samples)


def test_defaults_and_windows_in_a_package(device, tmp_path):
    def inputs(size):
        xyz = torch.arange(size, device=device)[:, None] * torch.eye(3, device=device)[0]
        return xyz, pa.voxel_windows(xyz, 2, bins=2)

    points = Dim("points", min=4)
    sizes = {0: points}, [{0: Dim("boundaries", min=3)}, {0: points}, {0: points}]
    run = package(Defaults(), inputs(8), sizes, tmp_path)
    for size in (5, 13):
        actual = run(*inputs(size))
        assert actual[0].tolist() == [1, *range(1, 2 * size - 1, 2)]
        assert identical(actual, Defaults()(*inputs(size)))


@pytest.mark.parametrize("name", GEOMETRY)
def test_one_graph_serves_every_size(name, device):
    def eager(xyz, ptr):
        return GEOMETRY[name](getattr(pa, name), xyz, ptr)

    function = compiled(eager, dynamic=True, backend="aot_eager")
    for stance, sizes in (("default", (30, 11, 5)), ("fail_on_recompile", (200, 0, 7, 90))):
        xyz, ptr = (x.to(device) for x in draw_clouds(*sizes))
        with torch.compiler.set_stance(stance):
            assert identical(function(xyz, ptr), eager(xyz, ptr))
