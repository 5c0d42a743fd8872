"""Draws the files that `models.py --json` writes."""

import argparse
import json
from pathlib import Path

from matplotlib import pyplot

COLUMNS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("image", type=Path)
    parser.add_argument("--title", default="Llama-3-8B's shape in NF4")
    options = parser.parse_args()
    rows = [row for path in options.results for row in json.loads(path.read_text())]
    works = list(dict.fromkeys(row["work"] for row in rows))
    lines = -(-len(works) // COLUMNS)
    figure = pyplot.figure(figsize=(12, 0.4 + 2.1 * lines), layout="constrained")
    for place, work in enumerate(works, 1):
        axes = figure.add_subplot(lines, min(len(works), COLUMNS), place)
        shown = [row for row in rows if row["work"] == work]
        key = "tokens_per_s" if work == "generate" else "ms"
        names = [row["name"] for row in shown]
        colors = ["#1f5fa8" if name.startswith("kbit") else "#aaa" for name in names]
        axes.bar_label(axes.barh(names, [row[key] for row in shown], color=colors), fmt=" %.0f")
        axes.set_title("generate, one sequence" if work == "generate" else f"QLoRA, {work}")
        axes.set_xlabel("ms a step (lower is better)" if key == "ms" else "tokens a second")
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(options.title)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
