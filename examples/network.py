"""Two small networks that take raw points, and the features that they start from."""

from typing import Any

import torch
from torch import Tensor, nn

import torch_pointattn as pa

NEAREST = 8
CELLS, WINDOW = (2.0, 5.0, 12.0, 30.0), 6.0  # metres
VOXEL = 1.0  # metres; of Point Transformer v3
FEATURES = (NEAREST + 3) * (1 + len(CELLS))
FLATTEN = 0.5  # Attention sees heights times this, so that a window holds a roof and its street.


def _lowest_per_cell(on_map: Tensor, z: Tensor, ptr: Tensor, size: float) -> tuple[Tensor, Tensor]:
    """Return these points, and their ptr."""
    cells = pa.voxel_windows(on_map, size, ptr)
    _, lowest = torch.ops.torch_pointattn.pool(-z, cells.ptr, cells.order, "max")
    cloud = pa.batch_from_ptr(ptr, z.shape[0])[lowest]
    return lowest, pa.ptr_from_batch(cloud, ptr.shape[0] - 1)


def _describe(xyz: Tensor, others: Tensor, near: Tensor) -> Tensor:
    """Return the heights above the neighbours and their plane, its slope, and their spread."""
    apart = (xyz[:, None] - pa.group(others, near)) * (near >= 0)[..., None]
    centre = apart.mean(1)
    x, y, z = (apart - centre[:, None]).unbind(2)
    xx, xy, yy, xz, yz = ((a * b).mean(1) for a, b in ((x, x), (x, y), (y, y), (x, z), (y, z)))
    spread = xx + yy
    xx, yy = xx + 0.01 * spread + 1e-3, yy + 0.01 * spread + 1e-3  # Points may lie on a line.
    slope = torch.stack([yy * xz - xy * yz, xx * yz - xy * xz], 1) / (xx * yy - xy * xy)[:, None]
    above_plane = centre[:, 2] - (slope * centre[:, :2]).sum(1)
    summary = torch.stack([above_plane, slope.norm(dim=1), spread.sqrt() / 8], 1)
    return (3 * torch.cat([apart[..., 2].sort(1).values, summary], 1)).asinh() / 2


def features(xyz: Tensor, ptr: Tensor) -> Tensor:
    """Compare each point with its nearest on the map, and with the lowest of nearby cells.

    Those are mostly ground, so even the middle of a large roof sees how high it is.
    """
    on_map = nn.functional.pad(xyz[:, :2], (0, 1))
    parts = [_describe(xyz, xyz, pa.knn(on_map, NEAREST + 1, ptr)[0][:, 1:])]
    for size in CELLS:
        lowest, lowest_ptr = _lowest_per_cell(on_map, xyz[:, 2], ptr, size)
        near, _ = pa.knn(on_map[lowest], NEAREST, lowest_ptr, queries=on_map, query_ptr=ptr)
        parts.append(_describe(xyz, xyz[lowest], near))
    return torch.cat(parts, 1)


def _flattened(xyz: Tensor) -> Tensor:
    return torch.cat([xyz[:, :2], FLATTEN * xyz[:, 2:]], 1)


class GroundUNet(nn.Module):
    """Maps (N, 3) points in metres and their ``ptr`` to logits, which are positive for ground."""

    def __init__(self) -> None:
        super().__init__()
        self.unet = pa.nn.StratifiedUNet(
            FEATURES,
            1,
            channels=(32, 48, 64),
            depths=(2, 2, 2),
            num_heads=(2, 3, 4),
            window_size=WINDOW,
            quant_size=WINDOW / 8,
            key_stride=8,
            mlp_ratio=2,
        )

    def forward(self, xyz: Tensor, ptr: Tensor) -> Tensor:
        return self.unet(features(xyz, ptr), _flattened(xyz), ptr).squeeze(1)


class GroundPTv3(nn.Module):
    """The same with Point Transformer v3. Its Z curves keep the crops of a batch independent."""

    def __init__(self) -> None:
        super().__init__()
        encoder = [pa.models.Stage(width, 2, width // 16, 128) for width in (32, 48, 64, 96)]
        decoder = [pa.models.Stage(width, 1, width // 16, 128) for width in (32, 48, 64)]
        options: dict[str, Any] = dict(shuffle_curves=False, drop_path=0, mlp_ratio=2)
        backbone = pa.models.PointTransformerV3(
            FEATURES, encoder, decoder, curves=("z", "z-trans"), **options
        )
        self.ptv3 = pa.models.Segmentor(backbone, 1)

    def forward(self, xyz: Tensor, ptr: Tensor) -> Tensor:
        cells = (_flattened(xyz) / VOXEL).floor().int()
        voxels = cells - pa.pool(cells, ptr, "min")[pa.batch_from_ptr(ptr, xyz.shape[0])]
        return self.ptv3(features(xyz, ptr), xyz, ptr, voxels=voxels).squeeze(1)


NETWORKS = {"unet": GroundUNet, "ptv3": GroundPTv3}
