"""Write the docs' tables and the README's plot from docs/benchmarks/results.json."""

import argparse
import re
from pathlib import Path
from typing import Any

from benchmarks import results

DOCS = Path(__file__).parent.parent / "docs"
RESULTS = DOCS / "benchmarks/results.json"

# The part and the case of each bar, its peer, and what it says of the workload.
BARS = [
    ("attention", "`neighbor_attention`, room-1", "Compiled", "3.4 million edges, three tables"),
    ("attention", "`neighbor_attention`, room-1, bfloat16", "Compiled", "three tables, bfloat16"),
    ("attention", "`neighbor_attention`, room-knn, D = 16", "Dense", "16 nearest neighbours"),
    ("operators", "`dot_prod_with_idx_v3`, room-1", "Compiled", "3.4 million edges"),
    ("operators", "`edge_softmax`, room-1", "Compiled", "3.4 million edges"),
    ("operators", "`index_mul_2d`, float32", "Compiled", "2 million rows"),
    ("operators", "`relative_positioning_2d`, grid-2d", "Compiled", "grids of 32 by 32"),
    ("windows", "`window_attention`, street-small", "Compiled", "LiDAR windows, three tables"),
    ("windows", "`window_attention`, street-large, no tables", "FlashAttention", "large windows"),
    ("windows", "`window_attention`, patch-1024", "FlexAttention", "patches with a bias table"),
    ("patches", "`window_attention`, 1024, D = 16", "SDPA, cuDNN", "plain patches, D = 16"),
    ("patches", "`window_attention`, 1024, D = 32", "SDPA, cuDNN", "plain patches, D = 32"),
    ("patches", "`window_attention`, 1024, D = 128", "SDPA, cuDNN", "plain patches, D = 128"),
    ("conv", "`sparse_conv`, rooms at 0.04, 64 to 64", "spconv-triton", "64 channels"),
    ("conv", "`sparse_conv`, rooms at 0.16, 256 to 256", "spconv-triton", "256 channels"),
]
PEER_NAMES = {
    "Compiled": "the compiled formula",
    "Dense": "the compiled formula",
    "SDPA, cuDNN": "cuDNN",
}


def with_tables(page: str, measured: dict[str, Any]) -> str:
    """Fill what stands between ``<!-- table: DEVICE PART -->`` and ``<!-- end -->``."""
    return re.sub(
        r"(<!-- table: (\w+) (\w+) -->\n).*?(<!-- end -->)",
        lambda match: f"{match[1]}{results.table(measured[match[2]][match[3]])}{match[4]}",
        page,
        flags=re.S,
    )


def draw(parts: dict[str, Any], path: Path) -> None:
    """Draw each speed as a multiple of the peer's, and write both times beside it."""
    from matplotlib.figure import Figure

    bars = []
    for part, case, peer, workload in BARS:
        ours, theirs = (parts[part]["rows"][case][column][1] for column in ("Ours", peer))
        times = (results.cell("ms", time) for time in (ours, theirs))
        note = "{} ms against {} ms for {}".format(*times, PEER_NAMES.get(peer, peer))
        bars.append((theirs / ours, f"{case.split('`')[1]}\n{workload}", note))
    ratios, labels, notes = zip(*sorted(bars), strict=True)

    figure = Figure(figsize=(9, 0.9 + 0.48 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if x >= 1 else "tab:red" for x in ratios]
    axes.barh(labels, [x - 1 for x in ratios], 0.6, left=1, color=colours)
    for row, (ratio, note) in enumerate(zip(ratios, notes, strict=True)):
        axes.text(1.08 * max(ratio, 1), row, note, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(0.45, *ratios), 60 * max(ratios)))
    ticks = [x for x in (0.5, 1, 2, 5, 10, 20, 50, 100) if x < 2 * max(ratios)]
    axes.set_xticks(ticks, [f"{x}\N{MULTIPLICATION SIGN}" for x in ticks])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    gpu = parts["attention"]["machine"]["gpu"]
    axes.set_title(f"Speed over the peer's, forward + backward, on {gpu}", loc="left")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    check, measured = parser.parse_args().check, results.load(RESULTS)
    for file in RESULTS.parent.glob("*.md"):
        page = with_tables(file.read_text(), measured)
        if not check:
            file.write_text(page)
        elif page != file.read_text():
            raise SystemExit(f"{file} differs from {RESULTS.name}; run: {parser.prog}")
    if not check:
        draw(measured["cuda"], DOCS / "speed.png")


if __name__ == "__main__":
    main()
