"""Write a copy of a scan in which the ground is marked. No file is overwritten."""

from pathlib import Path

from examples import command
from examples.blocks import predict
from examples.files import check_output, read_scenes, write_classified
from examples.paths import FileError, check_new
from examples.picture import draw


def main() -> None:
    parser = command.new_parser("classify", __doc__)
    parser.add_argument("source", type=Path, help="a LAS, LAZ or .npz file")
    parser.add_argument("target", type=Path, help="a new file: LAS or LAZ for those, else .npz")
    parser.add_argument("--checkpoint", type=Path, required=True, help="from examples.train")
    parser.add_argument("--picture", type=Path, help="a new PNG file of the first scan")
    options = parser.parse_args()
    check_output(options.source, options.target)
    if options.picture:
        check_new(options.picture)
        if options.picture.resolve() == options.target.resolve():
            raise FileError(f"{options.picture} cannot be both the target and the picture")
    scenes, network = (
        read_scenes(options.source),
        command.load_network(options.checkpoint, options.device),
    )
    grounds = [predict(network, scene.xyz, options.device, scene.name) > 0 for scene in scenes]
    for scene, ground in zip(scenes, grounds, strict=True):
        if scene.settled is not None:
            ground &= ~scene.settled
    write_classified(options.source, options.target, grounds)
    for scene, ground in zip(scenes, grounds, strict=True):
        error = (ground != scene.ground).count_nonzero() / len(ground)
        against_labels = f"; total error {error:.2%}" if scene.ground.any() else ""
        print(f"{scene.name}: {ground.count_nonzero()} of {len(ground)} are ground{against_labels}")
    if options.picture:
        draw(scenes[0], grounds[0], options.picture)


if __name__ == "__main__":
    command.run(main)
