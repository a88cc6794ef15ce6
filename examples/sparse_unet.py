"""A small U-Net of sparse convolutions that compiles from raw voxels, trains and exports.

Run it with ``python -m examples.sparse_unet``. It learns to tell a floor from the walls on it.
"""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_pointattn as pa


class Block(nn.Module):
    """A convolution, a norm and an activation."""

    def __init__(self, conv: nn.Module, channels: int) -> None:
        super().__init__()
        self.conv, self.norm = conv, nn.LayerNorm(channels)

    def forward(self, feat: Tensor, kernel_map: pa.KernelMap) -> Tensor:
        return self.norm(self.conv(feat, kernel_map)).relu()


class SparseUNet(nn.Module):
    """Two levels. Each level's map is built once, and serves all of its layers."""

    def __init__(self, features: int, classes: int, width: int = 16) -> None:
        super().__init__()
        self.stem = Block(pa.nn.SubmanifoldConv(features, width), width)
        self.down = Block(pa.nn.SparseConv(width, 2 * width, 2, stride=2), 2 * width)
        self.middle = Block(pa.nn.SubmanifoldConv(2 * width, 2 * width), 2 * width)
        self.up = Block(pa.nn.SparseConvTranspose(2 * width, width, 2), width)
        self.head = pa.nn.SubmanifoldConv(2 * width, classes)

    def forward(self, feat: Tensor, voxels: Tensor, ptr: Tensor) -> Tensor:
        fine = pa.submanifold_map(voxels, 3, ptr)
        between, coarse_voxels, coarse_ptr = pa.strided_map(voxels, 2, 2, ptr)
        coarse = pa.submanifold_map(coarse_voxels, 3, coarse_ptr)

        skip = self.stem(feat, fine)
        deep = self.middle(self.down(skip, between), coarse)
        return self.head(torch.cat([skip, self.up(deep, between)], 1), fine)


def draw_scenes(sizes: list[int], device: str) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
    """Return the inputs and labels of clouds with a floor and a wall. Some voxels repeat."""
    voxels = torch.randint(-10, 10, (sum(sizes), 3), device=device)
    is_wall = torch.rand(len(voxels), device=device) < 0.5
    voxels[is_wall, 0], voxels[~is_wall, 2] = 0, -11
    ptr = torch.tensor([0, *sizes], device=device).cumsum(0)
    return (torch.ones(len(voxels), 1, device=device), voxels, ptr), is_wall.long()


def train_and_package(path: Path, device: str, steps: int = 40) -> SparseUNet:
    """Train on batches of changing sizes, and write one package that serves every size."""
    model = SparseUNet(1, 2).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        inputs, labels = draw_scenes([500 + 7 * step, 900, 700], device)
        nn.functional.cross_entropy(compiled(*inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    pa.aoti.package(model.eval(), inputs, path)
    return model


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        train_and_package(Path(folder, "unet.pt2"), device)
        packaged = pa.aoti.load(Path(folder, "unet.pt2"))
    inputs, labels = draw_scenes([1000], device)
    accuracy = (packaged(*inputs).argmax(1) == labels).float().mean()
    print(f"The package labels {accuracy:.1%} of a new scene's voxels correctly.")


if __name__ == "__main__":
    main()
