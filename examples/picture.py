"""A picture of a scan from above: the truth beside the prediction."""

import math
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from examples.files import writing
from examples.scenes import Scene

PIXELS, GAP = 420, 20  # of a panel's longer side, and around it
OBJECT, GROUND, WRONG = (45, 115, 160), (215, 190, 140), (230, 30, 30)


def _panel(xyz: Tensor, colours: Tensor, is_wrong: Tensor) -> Image.Image:
    """A cell of about two points shows its highest, or a wrong one; higher is brighter."""
    low, high = xyz.aminmax(dim=0)
    extent = (high - low).clamp(min=1e-3)
    cell = max(float(2 * extent[0] * extent[1] / len(xyz)) ** 0.5, float(extent[:2].max()) / PIXELS)
    x, y = ((xyz[:, :2] - low[:2]) / cell).long().unbind(1)
    width, height = int(x.max()) + 1, int(y.max()) + 1
    share, place = (xyz[:, 2] - low[2]) / extent[2], (height - 1 - y) * width + x
    rank = share + 2 * is_wrong
    shown = rank == rank.new_zeros(height * width).scatter_reduce(0, place, rank, "amax")[place]
    pixels = torch.full((height * width, 3), 255, dtype=torch.uint8)
    pixels[place[shown]] = (colours[shown] * (0.75 + 0.35 * share[shown, None])).byte()
    zoom = PIXELS / max(width, height)
    size = math.ceil(width * zoom), math.ceil(height * zoom)
    return Image.fromarray(pixels.view(height, width, 3).numpy()).resize(
        size, Image.Resampling.NEAREST
    )


def draw(scene: Scene, predicted: Tensor, path: Path) -> None:
    """Write a PNG file. A large scan is drawn from a million of its points."""
    some = slice(None, None, len(predicted) // 1_000_000 + 1)
    xyz, truth, predicted = scene.xyz[some], scene.ground[some], predicted[some]
    palette, is_wrong = torch.tensor([OBJECT, GROUND, WRONG]), predicted != truth
    panels = {
        "Truth: ground in sand, objects in blue": _panel(xyz, palette[truth.long()], is_wrong),
        f"Prediction: {is_wrong.float().mean():.2%} wrong, in red": _panel(
            xyz, palette[predicted.long().masked_fill(is_wrong, 2)], is_wrong
        ),
    }
    height = max(panel.height for panel in panels.values())
    image = Image.new("RGB", (2 * PIXELS + 3 * GAP, height + 3 * GAP), "white")
    for number, (title, panel) in enumerate(panels.items()):
        left = GAP + number * (PIXELS + GAP)
        image.paste(panel, (left, 2 * GAP))
        ImageDraw.Draw(image).text((left, GAP - 4), title, "black", font_size=16)
    with writing(path) as draft:
        image.save(draft, "PNG")
