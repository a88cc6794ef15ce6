"""What the example's commands share: options, checkpoints, and errors of one line."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from examples.network import NETWORKS
from examples.paths import FileError, blaming

FORMAT = 1  # of a checkpoint


def _device(name: str) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("cuda needs a GPU and a PyTorch with CUDA")
    return name


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m examples.{name}", description=description)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, choices=["cpu", "cuda"], default=default)
    return parser


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=NETWORKS, default="unet", help="default: unet")
    parser.add_argument("--compile", action="store_true", help="train under torch.compile")


def read_checkpoint(path: Path) -> dict[str, Any]:
    with blaming(path, "is no whole checkpoint"):
        state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, dict) or state.get("format") != FORMAT:
        raise FileError(f"{path} is no checkpoint of this example, in format {FORMAT}")
    with blaming(path, "is no whole checkpoint"):
        state["run"].setdefault("model", "unet")  # Release 0.1.0 had no other.
    return state


def load_network(path: Path, device: str) -> torch.nn.Module:
    state = read_checkpoint(path)
    with blaming(path, "does not fit the network"):
        network = NETWORKS[state["run"]["model"]]()
        network.load_state_dict(state["network"])
        done, steps = state["step"], state["run"]["steps"]
    if done < steps:
        print(
            f"warning: the training of {path} was cut off at step {done} of {steps}; "
            "run its examples.train command again to finish it",
            file=sys.stderr,
        )
    return network.to(device).eval()


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except FileError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
