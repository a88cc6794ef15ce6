"""Compile the classifier and its geometry into one AOTInductor package, for any size of cloud."""

from pathlib import Path

import torch

import torch_pointattn as pa
from examples import command
from examples.paths import check_new, writing


def export(network: torch.nn.Module, path: Path, device: str) -> None:
    """The package takes float32 ``xyz`` and an int64 ``ptr``, and returns the logits."""
    inputs = 20 * torch.rand(100, 3, device=device), torch.tensor([0, 30, 50, 100], device=device)
    with writing(path) as draft:
        pa.aoti.package(network.eval(), inputs, draft)


def main() -> None:
    parser = command.new_parser("export", __doc__)
    parser.add_argument("package", type=Path, help="a new .pt2 file")
    parser.add_argument("--checkpoint", type=Path, required=True, help="from examples.train")
    options = parser.parse_args()
    if options.package.suffix != ".pt2":
        parser.error(f"the package must end in .pt2, got {options.package}")
    check_new(options.package)
    export(
        command.load_network(options.checkpoint, options.device), options.package, options.device
    )


if __name__ == "__main__":
    command.run(main)
