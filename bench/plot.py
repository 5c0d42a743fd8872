"""Draws time against M from the file that `gpu.py --json` writes."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import pyplot

STYLES: dict[str, dict[str, Any]] = {
    "kbit": {"color": "black", "linewidth": 2.5, "zorder": 3},
    "dense cuBLAS": {"color": "#555", "linestyle": "--"},
}
HIDDEN = {"kbit after kbit"}


def draw(axes: Any, shape: dict[str, Any], operations_per_microsecond: float) -> None:
    times = {int(m): row for m, row in shape["times"].items()}
    for name in next(iter(times.values())):
        rows = [m for m in times if name in times[m]]
        if name not in HIDDEN:
            axes.plot(
                rows, [times[m][name] for m in rows], marker=".", label=name, **STYLES.get(name, {})
            )
    arithmetic = [2 * m * shape["n"] * shape["k"] / operations_per_microsecond for m in times]
    limit = [max(shape["read"], time) for time in arithmetic]
    axes.fill_between(
        list(times), 0, limit, color="#ddd", label="limit: bare read, best dense rate"
    )
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.set_xticks([1, 4, 16, 64, 256, 1024, 4096])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(f"{shape['n']} x {shape['k']}")
    axes.set_xlabel("M")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    run = json.loads(options.times.read_text())
    rate = max(
        2 * int(m) * shape["n"] * shape["k"] / row["dense cuBLAS"]
        for shape in run["shapes"]
        for m, row in shape["times"].items()
    )
    figure, panels = pyplot.subplots(1, len(run["shapes"]), figsize=(14, 4.2), layout="constrained")
    for axes, shape in zip(panels, run["shapes"], strict=True):
        draw(axes, shape, rate)
    panels[0].set_ylabel("microseconds (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    figure.suptitle(f"4-bit matmul on {run['device']}")
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
