"""Airborne scans with a ground label per point: generated ones, and the ISPRS filter test's."""

import math
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

ISPRS_TRAINING = ("samp11", "samp21", "samp23", "samp31", "samp41", "samp51", "samp53", "samp61")


@dataclass(frozen=True)
class Scene:
    name: str
    xyz: Tensor  # (N, 3) float32, in metres, near the origin
    ground: Tensor  # (N,) bool


def generate(seed: int, side: float) -> Scene:
    """Return a square of hills with buildings, cars and trees, at one point per square metre."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=generator)

    xy = uniform(0, side, int(side**2), 2)
    waves, phases = uniform(-0.09, 0.09, 2, 6), uniform(0, math.tau, 6)

    def terrain(at: Tensor) -> Tensor:
        return 2.5 * (at @ waves + phases).sin().sum(-1)

    floor = terrain(xy)
    z = floor.clone()
    # Boxes: square metres of land for each, then the ranges of their half widths and heights.
    for area, half_width, height in ((1100, (4, 14), (4, 14)), (400, (1, 2.2), (1.2, 2))):
        for centre in uniform(0, side, int(side**2 / area), 2):
            inside = ((xy - centre).abs() < uniform(*half_width, 2)).all(1)
            z = torch.where(inside, z.maximum(terrain(centre) + uniform(*height)), z)
    for centre in uniform(0, side, int(side**2 / 250), 2):
        under_crown = (xy - centre).norm(dim=1) < uniform(2, 5)
        hits_leaves = uniform(0, 1, len(xy)) < 0.75
        crown = floor + uniform(4, 16) * uniform(0.3, 1, len(xy))
        z = torch.where(under_crown & hits_leaves, z.maximum(crown), z)
    measured = z + 0.05 * torch.randn(len(z), generator=generator)
    return Scene(f"scene {seed}", torch.column_stack([xy, measured]), z == floor)


def generated_split() -> tuple[list[Scene], list[Scene]]:
    """Return scenes for training, and one of another size for scoring."""
    return [generate(seed, side=80 + 2 * seed) for seed in range(8)], [generate(100, side=120)]


def isprs_split(path: Path) -> tuple[list[Scene], list[Scene]]:
    """Read ``sampNN_xyz`` and ``sampNN_ground`` arrays; return those for training and the rest."""
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} {'is not a whole .npz file' if path.exists() else 'is missing'}")
    scenes = []
    with np.load(path) as arrays:
        for name in sorted(key.removesuffix("_xyz") for key in arrays if key.endswith("_xyz")):
            xyz, ground = arrays[f"{name}_xyz"].astype(np.float64), arrays.get(f"{name}_ground")
            if ground is None or xyz.shape != (ground.size, 3) or ground.size < 2:
                raise ValueError(f"{path}: {name}_xyz must be (N, 3) beside (N,) {name}_ground")
            if not np.isfinite(xyz).all():
                raise ValueError(f"{path}: {name}_xyz must be finite")
            centred = torch.from_numpy(xyz - xyz.mean(0)).float()  # UTM is too large for float32
            scenes.append(Scene(name, centred, torch.from_numpy(ground).bool().flatten()))
    training = [scene for scene in scenes if scene.name in ISPRS_TRAINING]
    held_out = [scene for scene in scenes if scene.name not in ISPRS_TRAINING]
    if not training or not held_out:
        raise ValueError(f"{path} must hold some of {', '.join(ISPRS_TRAINING)} and other samples")
    return training, held_out
