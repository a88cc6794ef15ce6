"""Train a small point-attention network to tell ground from objects, export it, and score it."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.export import Dim
from tqdm import tqdm

import torch_pointattn as pa
from examples.neighbors import prepare
from examples.network import GroundNet
from examples.scenes import Scene, generated_split, isprs_split

Inputs = tuple[Tensor, pa.Graph]
Example = tuple[Scene, Inputs]


def train(model: GroundNet, examples: list[Example], steps: int) -> None:
    """Take one scene a step; a single compiled graph serves all their sizes."""
    for _, (features, graph) in examples:
        for tensor in (features, graph.ptr, graph.index, graph.rel):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    compiled = torch.compile(model, fullgraph=True)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    progress = tqdm(range(steps), "Training (the first step compiles)", mininterval=0.5)
    for step in progress:
        scene, inputs = examples[step % len(examples)]
        logits = compiled(*inputs)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, scene.ground.to(logits))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def export(model: GroundNet, inputs: Inputs, path: Path) -> None:
    """Write an AOTInductor package that takes any number of points and edges."""
    points, edges = Dim("points", min=2), Dim("edges")
    sizes = {0: points}, [{0: points + 1}, {0: edges}, {0: edges}]
    program = torch.export.export(model, inputs, dynamic_shapes=sizes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def score(
    package: Callable[..., Tensor], model: GroundNet, examples: list[Example], majority: bool
) -> None:
    """Print the package's accuracy beside that of always answering ``majority``."""
    print(f"\n{'Held out':<12}{'points':>8}{'accuracy':>10}{'majority':>10}{'from eager':>12}")
    accuracies, baselines, differences = [], [], []
    for scene, inputs in examples:
        logits = package(*inputs)
        accuracies.append(((logits.cpu() > 0) == scene.ground).float().mean().item())
        baselines.append((scene.ground == majority).float().mean().item())
        differences.append((logits - model(*inputs)).abs().max().item())
        figures = f"{accuracies[-1]:>10.1%}{baselines[-1]:>10.1%}{differences[-1]:>12.1e}"
        print(f"{scene.name:<12}{len(logits):>8}{figures}")
    print(
        f"\nHeld-out accuracy: {sum(accuracies) / len(examples):.1%}; always answering "
        f"{'ground' if majority else 'object'}: {sum(baselines) / len(examples):.1%}"
    )
    print(f"Largest difference between the package's logits and eager: {max(differences):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("data", nargs="?", type=Path, help="isprs_ground.npz (default: generated)")
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device)
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: 400)")
    options = parser.parse_args()
    if options.steps < 10:
        parser.error(f"--steps must be at least 10, got {options.steps}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a PyTorch with CUDA")
    try:
        scenes = isprs_split(options.data) if options.data else generated_split()
    except ValueError as error:
        parser.error(str(error))

    start = time.perf_counter()
    torch.manual_seed(0)
    training, held_out = (
        [(scene, prepare(scene.xyz.to(options.device))) for scene in tqdm(part, "Neighbours")]
        for part in scenes
    )
    model = GroundNet().to(options.device)
    train(model, training, options.steps)
    majority = bool(torch.cat([scene.ground for scene, _ in training]).float().mean() > 0.5)

    scene, inputs = training[0]
    print(f"Exporting to AOTInductor, traced on {len(scene.xyz)} points", flush=True)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        path = Path(folder, "ground.pt2")
        export(model.eval(), inputs, path)
        score(torch._inductor.aoti_load_package(str(path)), model, held_out, majority)
    print(f"Done on {options.device} in {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
