"""Train a small network to tell ground from objects, export it, and score the package."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import torch_pointattn as pa
from examples import command
from examples.blocks import Network, predict
from examples.export import export
from examples.files import read_scenes
from examples.paths import FileError, blaming, check_new
from examples.picture import draw
from examples.scenes import Scene, generated_split
from examples.train import STEPS, train

ISPRS_TRAINING = ("samp11", "samp21", "samp23", "samp31", "samp41", "samp51", "samp53", "samp61")
GENERATED_STEPS = 400


def isprs_split(path: Path) -> tuple[list[Scene], list[Scene]]:
    """Return the ISPRS filter test's samples for training, and the rest."""
    scenes = read_scenes(path)
    training = [scene for scene in scenes if scene.name in ISPRS_TRAINING]
    held_out = [scene for scene in scenes if scene.name not in ISPRS_TRAINING]
    if not training or not held_out:
        raise FileError(
            f"{path} must hold some of {', '.join(ISPRS_TRAINING)} and other samples; "
            "examples.train takes any scan"
        )
    return training, held_out


def score(
    package: Network, network: Network, scenes: Sequence[Scene], majority: bool, device: str
) -> list[Tensor]:
    """Print the package's errors beside those of ``majority``, and return its answers."""
    lines, errors, baselines, differences, answers = [], [], [], [], []
    for scene in scenes:
        logits, eager = (predict(f, scene.xyz, device, scene.name) for f in (package, network))
        answers.append(logits > 0)
        errors.append((answers[-1] != scene.ground).float().mean().item())
        baselines.append((scene.ground != majority).float().mean().item())
        differences.append((logits - eager).abs().max().item())
        lines.append(f"{scene.name:<12}{len(logits):>8}{errors[-1]:>13.2%}{baselines[-1]:>10.1%}")
    print(f"\n{'Held out':<12}{'points':>8}{'total error':>13}{'majority':>10}", *lines, sep="\n")
    print(
        f"\nHeld-out accuracy: {1 - sum(errors) / len(scenes):.2%}; always answering "
        f"{'ground' if majority else 'object'}: {1 - sum(baselines) / len(scenes):.1%}"
    )
    print(f"Largest difference between the package's logits and eager: {max(differences):.1e}")
    return answers


def main() -> None:
    parser = command.new_parser("demo", __doc__)
    parser.add_argument("data", nargs="?", type=Path, help="isprs_ground.npz (default: generated)")
    defaults = f"default: {GENERATED_STEPS}, or {STEPS} with data"
    parser.add_argument("--steps", type=command.positive, help=defaults)
    command.add_training_options(parser)
    parser.add_argument("--output", type=Path, help="a folder for the checkpoint and the results")
    options, start = parser.parse_args(), time.perf_counter()
    training, held_out = isprs_split(options.data) if options.data else generated_split()
    steps = options.steps or (STEPS if options.data else GENERATED_STEPS)
    majority = bool(torch.cat([scene.ground for scene in training]).float().mean() > 0.5)

    folder = options.output or Path(tempfile.mkdtemp(prefix="ground-"))
    with blaming(folder, "cannot be made"):
        folder.mkdir(parents=True, exist_ok=True)
    package, picture = folder / "ground.pt2", folder / "ground.png"
    for path in (package, picture):
        check_new(path)
    print(f"If this is interrupted, go on with --output {folder}", flush=True)
    network = train(
        training,
        folder / "ground.pt",
        options.device,
        steps,
        compiled=options.compile,
        model=options.model,
    )
    print("Exporting to AOTInductor", flush=True)
    export(network, package, options.device)
    loaded = pa.aoti.load(package)
    draw(held_out[0], score(loaded, network, held_out, majority, options.device)[0], picture)
    print(f"Done on {options.device} in {time.perf_counter() - start:.0f} s; see {picture}")


if __name__ == "__main__":
    command.run(main)
