"""Draw the race."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import race

OURS, THEIRS = "#14a3a3", "#b4b9be"


def draw(medians: race.Medians, path: Path) -> None:
    figure = Figure(figsize=(12, 2.5), layout="constrained")
    for axes, work in zip(figure.subplots(1, 3), (race.EMPTY, race.UP, race.DOWN), strict=True):
        times = dict(sorted(medians[work].items(), key=lambda pair: -pair[1]))
        colours = [OURS if "kcoral" in name.lower() else THEIRS for name in times]
        bars = axes.barh(list(times), [each * 1000 for each in times.values()], color=colours)
        axes.bar_label(bars, fmt="%.3g ms", padding=3)
        axes.set_title(work, loc="left", fontweight="bold")
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
