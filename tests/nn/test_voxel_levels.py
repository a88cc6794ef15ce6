"""Voxels from points, and the levels that merge them."""

from itertools import pairwise

import pytest
import torch

import torch_pointattn as pa
from tests.helpers.models import voxel_batch
from torch_pointattn.nn import CURVES, VoxelPyramid, voxelize


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_voxels_count_from_the_minimum_of_each_cloud(dtype, device):
    _, xyz, ptr, _ = voxel_batch(60, 0, 1, 40, device=device)
    xyz = 160 * xyz.to(dtype) - 80  # a sweep around the origin
    with torch.autocast(device, torch.bfloat16):
        voxels = voxelize(xyz, 0.0625, ptr)
    assert voxels.dtype == torch.int32
    for begin, end in ((0, 60), (60, 61), (61, 101)):
        cloud = xyz[begin:end]
        assert torch.equal(voxels[begin:end], ((cloud - cloud.amin(0)) / 0.0625).int())
        assert torch.equal(voxels[begin:end], voxelize(cloud, 0.0625))
    assert voxelize(xyz[:0], 0.0625).shape == (0, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(size=0), "size must be positive, got 0"),
        (dict(size=-0.1), "size must be positive, got -0.1"),
        (dict(size=torch.nan), "size must be positive, got nan"),
        (dict(xyz=torch.rand(5, 2)), r"xyz must have shape \(N, 3\)"),
        (dict(xyz=torch.full((5, 3), torch.inf)), "xyz must be finite"),
        (dict(ptr=torch.tensor([2, 5])), "ptr must"),
    ],
)
def test_bad_argument_of_voxelize(changes, message):
    with pytest.raises((ValueError, RuntimeError), match=f"^voxelize: {message}"):
        voxelize(**dict(xyz=torch.rand(5, 3), size=0.1) | changes)


def test_levels_merge_cubes_of_eight_and_follow_the_curves(device):
    _, xyz, ptr, voxels = voxel_batch(200, 0, 1, 90, device=device)
    pyramid = VoxelPyramid.of(voxels, xyz, ptr, 3)
    depths = torch.tensor([4, 3, 2], device=device)[:, None].expand(3, 4)
    levels = pyramid.levels(CURVES, depths, [[16]] * 3, [True] * 3)
    assert torch.equal(pyramid.unsort(levels[0].voxels).long(), voxels)
    assert torch.equal(pyramid.unsort(pyramid.sort(xyz)), xyz)

    def with_clouds(level):
        clouds = pa.batch_from_ptr(level.ptr, len(level.voxels))
        return torch.cat([clouds[:, None], level.voxels], 1)

    for fine, coarse in pairwise(levels):
        parents = with_clouds(fine) >> torch.tensor([0, 1, 1, 1], device=device)
        assert torch.equal(with_clouds(coarse)[coarse.cluster], parents)
        assert len(parents.unique(dim=0)) == len(coarse.voxels)
        torch.testing.assert_close(coarse.xyz, pa.pool(fine.xyz, coarse.members, "mean"))
    for level in levels:
        rows = torch.arange(len(level.voxels), device=device)
        for curve in range(4):
            order = level.patches(16, curve).order
            assert torch.equal(order.sort().values.long(), rows)
            assert torch.equal(with_clouds(level)[order, 0], with_clouds(level)[:, 0])


def test_positions_that_were_not_asked_for_are_found_at_their_use(device):
    _, xyz, ptr, voxels = voxel_batch(200, 0, 90, device=device)
    pyramid = VoxelPyramid.of(voxels, xyz, ptr, 3)
    args = CURVES, pyramid.largest.expand(3, -1), [[]] * 3, [False] * 3
    for level, asked in zip(
        pyramid.levels(*args, with_xyz=False), pyramid.levels(*args), strict=True
    ):
        assert torch.equal(level.xyz, asked.xyz)
