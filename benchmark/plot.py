"""Draw the learning curves of the runs below some folders, and the paper's figures that they allow.

    python benchmark/plot.py runs/quick --out figures

Figs. 1 and 2 come from the suite `grid`, Fig. 4 from `sweeps` and Fig. 5 from `ablation`.
"""

import math
import sys
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).parents[1])]

import numpy as np
import tyro

from benchmark import results
from benchmark.formats import printable
from benchmark.results import Cell, group_by

try:
    import matplotlib
    from matplotlib.figure import Figure
except ImportError:
    raise SystemExit("error: plots need `pip install matplotlib`") from None

STYLE: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
STYLE |= {"axes.formatter.useoffset": False}
BELOW = 0.5, -0.2  # where a legend covers no curve
SYMBOLS = {"lam": "λ", "alpha": "α", "eps": "ε"}
PATH = [(0, 0), (0, 1), (0, 2), (1, 2), (2, 2), (3, 2), (4, 2), (4, 3), (4, 4)]  # row, column


def panels(
    count: int, across: int = 3, size: tuple[float, float] = (4.4, 3.3)
) -> tuple[Figure, Any]:
    across = min(count, across)
    down = math.ceil(count / across)
    figure = Figure((size[0] * across, size[1] * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, i + 1) for i in range(count)]


def spread(values: np.ndarray) -> Any:
    return values.std(axis=0, ddof=min(1, len(values) - 1))


def curve(run: results.Result, unit: str) -> dict[int, float]:
    offset = {"online": run["steps"]}
    return {p["step"] + offset.get(p.get("stage"), 0): p[unit] for p in run["curve"]}


def learning_curves(cells: list[Cell]) -> Figure | None:
    cells = [cell for cell in cells if len(cell.values()) and cell.runs[0]["curve"]]
    if not (rows := group_by(cells, lambda cell: cell.row)):
        return None
    figure, axes = panels(len(rows), size=(4.4, 4.0))
    colours = {column: f"C{i}" for i, column in enumerate(group_by(cells, lambda c: c.column))}
    for ax, (row, members) in zip(axes, sorted(rows.items()), strict=True):
        for cell in members:
            curves = [curve(run, cell.unit) for run in cell.runs if run["status"] == "finished"]
            steps = sorted(set.intersection(*map(set, curves)))
            values = np.array([[points[step] for step in steps] for points in curves], float)
            mean, sd, colour = values.mean(axis=0), spread(values), colours[cell.column]
            ax.plot(steps, mean, color=colour, label=printable(f"{cell.column}, n={len(curves)}"))
            ax.fill_between(steps, mean - sd, mean + sd, color=colour, alpha=0.15, linewidth=0)
        if (own := cell.runs[0][f"data_{cell.unit}"]) is not None:
            ax.axhline(own, color="grey", linestyle=":", label="the data")
        ax.set(title=printable(row), xlabel="updates", ylabel=f"{cell.unit}, mean ± sd")
        ax.xaxis.set_major_formatter(matplotlib.ticker.EngFormatter(sep=""))
        across = max(1, 80 // (12 + max(len(cell.column) for cell in members)))
        ax.legend(fontsize=7, frameon=False, ncols=across, loc="upper center", bbox_to_anchor=BELOW)
    return figure


def grid_cell(cells: list[Cell], algorithm: str, lam: float) -> Cell | None:
    """The grid runs of one script, at the λ nearest to the one wanted."""
    grids = [c for c in cells if "grid" in c.runs[0] and c.runs[0]["algorithm"] == algorithm]
    return min(grids, key=lambda cell: abs(cell.settings["lam"] - lam), default=None)


def grid_figure(cell: Cell | None) -> Figure | None:
    if cell is None:
        return None
    names = list(cell.runs[0]["grid"])
    figure, axes = panels(len(names), across=5, size=(2.6, 3.2))
    for ax, name in zip(axes, names, strict=True):
        safe, picture = np.array([run["grid"][name] for run in cell.runs]), np.full((5, 5), np.nan)
        for (row, column), chance in zip(PATH, safe.mean(axis=0), strict=False):
            picture[row, column], ink = chance, "white" if chance > 0.55 else "black"
            ax.text(column, row, f"{chance:.2f}", ha="center", va="center", color=ink, fontsize=9)
        ax.text(4, 4, "goal", ha="center", va="center", weight="bold", fontsize=9)
        ax.imshow(picture, matplotlib.colormaps["Blues"].with_extremes(bad="0.82"), vmin=0, vmax=1)
        ax.set(title=printable(name), xticks=[], yticks=[], frame_on=False)
        ax.set_xlabel(f"reaches the goal: {safe.prod(axis=1).mean():.1%}")
    setting = f"λ = {cell.settings['lam']:g}, mean of {len(cell.runs)}"
    figure.suptitle(f"The chance of the safe move in each cell ({setting}). Grey ends the episode.")
    return figure


def penalties(cell: Cell | None) -> Figure | None:
    """Fig. 2: both terms as the grid runs used them, with the behaviour's own chances marked."""
    if cell is None:
        return None
    figure, (ax,) = panels(1, size=(5.5, 3.8))
    lam, chance = cell.settings["lam"], np.geomspace(0.002, 1, 500)
    safe = np.array(cell.runs[0]["grid"]["behaviour"])
    terms = {"SPOT: λ log π_β": lambda p: lam * np.log(p)}
    terms["OSC: λ σ(10 log(π_β / 0.02))"] = lambda p: lam / (1 + (0.02 / p) ** 10)
    for label, term in terms.items():
        (line,) = ax.plot(chance, term(chance), label=label)
        ax.plot(safe, term(safe), "o", color=line.get_color(), markersize=4)
    ax.set(xlabel="π_β(a|s); dots are the grid's safe moves", ylabel="the term added to Q")
    ax.set_title(f"The constraint terms at λ = {lam:g}")
    ax.legend(frameon=False)
    return figure


def sweeps(cells: list[Cell]) -> Figure | None:
    """Fig. 4: a panel wherever three or more cells differ in one setting alone."""
    found, cells = [], [cell for cell in cells if len(cell.values()) and "grid" not in cell.runs[0]]
    for name in SYMBOLS:
        having = [cell for cell in cells if cell.settings.get(name) is not None]
        lines = group_by(having, lambda c, name=name: (c.row, repr(c.settings | {name: None})))  # type: ignore[misc]
        found += [(name, line) for line in lines.values() if len(line) > 2]
    if not found:
        return None
    figure, axes = panels(len(found))
    for ax, (name, line) in zip(axes, found, strict=True):
        line.sort(key=lambda cell: cell.settings[name])
        labels, values = [f"{c.settings[name]:g}" for c in line], [c.values() for c in line]
        ax.errorbar(
            labels, [v.mean() for v in values], list(map(spread, values)), fmt="o-", capsize=3
        )
        ax.set(xlabel=SYMBOLS[name], ylabel=f"{line[0].unit}, mean ± sd")
        ax.set_title(printable(line[0].row) + "\n" + printable(results.method(line[0].runs[0])))
    return figure


def ablation(cells: list[Cell]) -> Figure | None:
    """Fig. 5: the other three corners against OSC's penalty with the diffusion model."""
    corners = [cell for cell in cells if "penalty" in cell.settings and len(cell.values())]
    full = [
        c
        for c in corners
        if (c.settings["penalty"], c.settings["estimator"]) == ("osc", "diffusion")
    ]
    alike = group_by(full, lambda cell: cell.row)
    baseline = {row: found[0] for row, found in sorted(alike.items()) if len(found) == 1}
    others = [c for c in corners if c.row in baseline and c not in full]
    others = [c for c in others if c.settings["steps"] == baseline[c.row].settings["steps"]]
    if not (columns := group_by(others, lambda cell: cell.column)):
        return None
    figure, (ax,) = panels(1, size=(8, 1.8 + 0.6 * len(baseline)))
    rows, height = list(baseline), 0.8 / len(columns)
    for i, (column, members) in enumerate(columns.items()):
        places = [rows.index(cell.row) - 0.4 + (i + 0.5) * height for cell in members]
        gaps = [cell.values().mean() - baseline[cell.row].values().mean() for cell in members]
        ax.barh(places, gaps, height, label=printable(column))
    ax.set_yticks(range(len(rows)), map(printable, rows))
    ax.invert_yaxis()
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set_xlabel("mean score, less that of OSC's penalty with diffusion")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


@matplotlib.rc_context(STYLE)
def draw(folders: tuple[Path, ...] = (), /, out: Path = Path("runs/figures")) -> None:
    """Write each figure as a PNG file.

    Args:
        folders: where to look for result.json files; by default the committed results.
        out: the folder for the pictures.
    """
    found, problems = results.read_all(folders or [results.COMMITTED])
    cells = [cell for group in results.groups(found) for cell in group.cells.values()]
    figures = {
        "curves": learning_curves(cells),
        "fig1_grid": grid_figure(grid_cell(cells, "osc", 3)),
        "fig2_penalties": penalties(grid_cell(cells, "osc", 3)),
        "fig4_sweeps": sweeps(cells),
        "fig5_ablation": ablation(cells),
        "grid_fine_tuning": grid_figure(grid_cell(cells, "osc_finetune", 2)),
    }
    for name, figure in figures.items():
        if figure:
            out.mkdir(parents=True, exist_ok=True)
            figure.savefig(out / f"{name}.png", dpi=110)
            print(out / f"{name}.png")
    if not any(figures.values()):
        problems.append("nothing to draw: no finished run was scored in a simulator")
    if problems:
        raise SystemExit("\n".join(f"error: {printable(line)}" for line in problems))


def main(argv: list[str] | None = None) -> None:
    tyro.cli(draw, args=argv, description=__doc__)


if __name__ == "__main__":
    main()
