"""Draw the manual's picture of a graph, windows and patches, from the operators themselves."""

import argparse
from itertools import pairwise

import torch
from matplotlib.figure import Figure

import torch_pointattn as pa


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.structures", description=__doc__)
    parser.add_argument("picture", help="the PNG file to write")
    path = parser.parse_args().picture
    torch.manual_seed(0)
    dense = torch.rand(2000, 3) * torch.tensor([1, 1, 0])
    xyz = dense[pa.farthest_point_sample(dense, count=96)[0]]
    figure = Figure(figsize=(10, 3.7), layout="constrained")
    graph, windows, patches = figure.subplots(1, 3)

    graph.scatter(*xyz.T[:2], color="lightgrey")
    for colour, point in enumerate((4, 17, 30)):
        for key in pa.knn(xyz, 7, queries=xyz[point, None])[0][0]:
            graph.plot(*xyz[[point, int(key)]].T[:2], "o-", color=f"C{colour}")

    cells = pa.voxel_windows(xyz, 1 / 3, origin=0).cluster()
    windows.scatter(*xyz.T[:2], c=cells, cmap="tab10")
    windows.hlines([1 / 3, 2 / 3], 0, 1, "grey", linewidth=0.8)
    windows.vlines([1 / 3, 2 / 3], 0, 1, "grey", linewidth=0.8)

    runs = pa.curve_windows(xyz, 1 / 16, 12, depth=4)
    patches.plot(*xyz[runs.order].T[:2], color="lightgrey")
    for begin, end in pairwise(runs.ptr.tolist()):
        patches.plot(*xyz[runs.order[begin:end]].T[:2], "o-")

    titles = (
        "Graph: the neighbours of three points",
        "Windows: cells of a grid",
        "Patches: runs along a curve",
    )
    for axes, title in zip(figure.axes, titles, strict=True):
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main()
