"""Plots the measurements of compare_baselines.py."""

from pathlib import Path

import matplotlib.pyplot as plt

# Values by allocator and trace, and the divisor that converts them to the displayed unit.
Panel = tuple[dict[str, dict[str, float]], int]


def draw_charts(panels: dict[str, Panel], path: Path) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, (row,) = plt.subplots(
        1, len(panels), figsize=(11, 5.2), sharey=True, squeeze=False, layout="constrained"
    )
    for axes, (title, (measurements, unit)) in zip(row, panels.items(), strict=True):
        for (name, values), marker in zip(measurements.items(), "os^vDx", strict=False):
            is_millpond = name == "millpond"
            points = [value / unit for value in values.values()]
            axes.scatter(
                points,
                list(values),
                label=name,
                marker=marker,
                s=45 if is_millpond else 18,
                color="black" if is_millpond else None,
            )
        axes.set(title=title, xscale="log")
        axes.grid(alpha=0.25)
        axes.tick_params(axis="x", which="minor", labelbottom=False)
    row[0].invert_yaxis()
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle("On the emulator. Lower is better.")
    figure.savefig(path, metadata={"Date": None})
