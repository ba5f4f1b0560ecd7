"""Draws the spread of sweep.py's ratios: sweep_plot.py OUT.svg NAME RESULTS.json [NAME RESULTS.json ...]"""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib import pyplot

TICKS = [0.25, 0.5, 1, 2, 4, 8, 16]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("curves", nargs="+", metavar="NAME RESULTS", help="a name for each file of results")
    args = parser.parse_args()
    if len(args.curves) % 2:
        parser.error("each file of results needs a name before it")

    pyplot.rcParams.update({"svg.fonttype": "none", "text.parse_math": False})
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for name, path in zip(args.curves[::2], args.curves[1::2], strict=True):
        ratios = sorted(row["peer_us"] / row["us"] for row in json.loads(Path(path).read_text())["rows"])
        shares = [100 * (i + 0.5) / len(ratios) for i in range(len(ratios))]
        axes.plot(shares, ratios, label=f"{name}: {len(ratios)} timings, mean {statistics.geometric_mean(ratios):.2f}")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(yscale="log", xlim=(0, 100), ylim=(TICKS[0] / 2, 2 * TICKS[-1]))
    axes.set(xlabel="Timings from the worst to the best, %", ylabel="PyTorch's time over retape's")
    axes.set_yticks(TICKS, map(str, TICKS))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
