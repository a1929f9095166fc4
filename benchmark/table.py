"""The comparison table of every run below some folders.

python benchmark/table.py                       # the results that come with the project

python benchmark/table.py runs --format latex
"""

import csv
import json
import sys
from pathlib import Path
from typing import Literal

sys.path[:0] = [str(Path(__file__).parents[1])]

import numpy as np
import tyro

from benchmark import formats, results, stats
from benchmark.formats import Table
from benchmark.results import Cell, Group

MOST_COMPARED = 12  # columns in a table of who beats whom
LEGEND = "Last evaluation, as mean ± sd (finished seeds). IQM: interquartile mean [95% interval]."


def number(value: float | None, unit: str = "score") -> str:
    if value is None:
        return "–"
    return f"{value:z.1f}" if unit == "score" or abs(value) >= 10 else f"{value:z.3f}"


def describe(cell: Cell | None) -> str:
    if cell is None:
        return "–"
    values, offline, parts = cell.values(), cell.values("offline_"), []
    if len(values):
        before = f"{number(offline.mean(), cell.unit)} → " if len(offline) else ""
        spread = f" ± {number(values.std(ddof=1), cell.unit)}" if len(values) > 1 else ""
        parts.append(f"{before}{number(values.mean(), cell.unit)}{spread} ({len(values)})")
    elif cell.count("finished"):
        parts.append("no simulator")
    for status, word in ("failed", "failed"), ("running", "unfinished"):
        parts += [f"{cell.count(status)} {word}"] if cell.count(status) else []
    return ", ".join(parts)


def complete_columns(group: Group) -> dict[str, list[np.ndarray]]:
    """The scores of the columns that have every dataset, with no seed failed or unfinished."""
    rows, found = group.rows, {}
    for column, cells in results.group_by(group.cells.values(), lambda c: c.column).items():
        if len(cells) == len(rows) and all(c.complete and c.unit == "score" for c in cells):
            found[column] = [group.cells[row, column].values() for row in rows]
    return found


def describe_iqm(scores: list[np.ndarray]) -> str:
    if min(map(len, scores)) < 2:  # one seed says nothing about the spread
        return number(stats.iqm(scores))
    return "{} [{}, {}]".format(*map(number, [stats.iqm(scores), *stats.iqm_interval(scores)]))


def budgets(group: Group) -> list[str]:
    """How long the columns trained, and which settings a column changes between datasets."""
    notes, lengths = [], {}
    for column, cells in results.group_by(group.cells.values(), lambda c: c.column).items():
        totals = {(cell.settings["steps"], cell.settings.get("online_steps")) for cell in cells}
        spans = sorted(
            f"{steps}" + f" + {online} online" * bool(online) for steps, online in totals
        )
        lengths[column] = " or ".join(spans)
        if differing := sorted(results.varying(cells)):
            notes.append(f"{column} sets these for each dataset: {', '.join(differing)}.")
    if len(set(lengths.values())) == 1:
        return [f"Updates: {lengths.popitem()[1]}.", *notes]
    return ["Updates: " + "; ".join(f"{c}, {n}" for c, n in lengths.items()) + ".", *notes]


def add_published(table: Table, group: Group) -> None:
    """Published scores, beside rows whose file had the hash of the very same D4RL dataset."""
    genuine = {c.row for c in group.cells.values() if c.runs[0]["data_kind"] == "D4RL"}
    with (Path(__file__).parent / "published.csv").open(encoding="utf-8") as file:
        quoted = [line for line in csv.DictReader(file) if line["dataset"] in genuine]
    for name, lines in results.group_by(quoted, lambda line: line["method"]).items():
        texts = {line["dataset"]: line["score"] for line in lines}
        for row in table.rows:
            row.append(f"{name}†" if row is table.rows[0] else texts.get(row[0], "–"))
    sources = "; ".join(sorted({line["source"] for line in quoted}))
    note = f"† Published, not measured here: {sources}."
    table.notes.append(note if quoted else "No published score is for this data.")


def tables(group: Group, published: bool) -> list[Table]:
    rows, columns, complete = group.rows, group.columns, complete_columns(group)
    table = Table(group.title, [["dataset", "data", *columns]], budgets(group))
    examples = {cell.row: cell for cell in group.cells.values()}
    for row in rows:
        unit = examples[row].unit
        own = number(examples[row].runs[0][f"data_{unit}"], unit)
        table.rows.append([row, own, *(describe(group.cells.get((row, c))) for c in columns)])
    if len(rows) > 1 and complete:
        sums = {c: number(sum(seeds.mean() for seeds in scores)) for c, scores in complete.items()}
        iqms = {column: describe_iqm(scores) for column, scores in complete.items()}
        for label, texts in (f"sum of {len(rows)}", sums), ("IQM", iqms):
            table.rows.append([label, "", *(texts.get(column, "–") for column in columns)])
    if published:
        add_published(table, group)
    if len(rows) == 1 and len(table.rows[0]) > 5:  # a sweep reads better down the page
        table.rows = [list(column) for column in zip(*table.rows, strict=True)]
    complete = {c: scores for c, scores in complete.items() if min(map(len, scores)) > 1}
    if not 2 <= len(complete) <= MOST_COMPARED:
        return [table]
    odds = [["", *(f"{i}" for i in range(1, len(complete) + 1))]]
    for i, (column, ours) in enumerate(complete.items(), 1):
        chances = [f"{stats.chance_to_beat(ours, theirs):.2f}" for theirs in complete.values()]
        odds.append([f"{i}. {column}", *chances[: i - 1], "–", *chances[i:]])
    return [table, Table("The chance that a seed of the row's method beats the column's", odds)]


def records(groups: list[Group]) -> list[list[object]]:
    """One line for each cell, with its numbers unrounded."""
    header = "dataset kind sha256 method unit mean sd seeds failed unfinished offline_mean data"
    lines: list[list[object]] = [[*header.split(), "settings"]]
    for cell in [cell for group in groups for cell in group.cells.values()]:
        first, values, offline = cell.runs[0], cell.values(), cell.values("offline_")
        line = [cell.row, first["data_kind"], first["data_sha256"], cell.column, cell.unit]
        line += [values.mean() if len(values) else None]
        line += [values.std(ddof=1) if len(values) > 1 else None, len(values)]
        line += [cell.count("failed"), cell.count("running")]
        line += [offline.mean() if len(offline) else None, first[f"data_{cell.unit}"]]
        lines.append([*line, json.dumps(cell.settings)])
    return lines


def show(
    folders: tuple[Path, ...] = (),
    /,
    format: Literal["terminal", "markdown", "latex", "csv"] = "terminal",
    published: bool = False,
) -> None:
    """Print the table. The exit code is 1 if a run failed or a file could not be read.

    Args:
        folders: where to look for result.json files; by default the committed results.
        format: csv has a line for each cell; the others are for reading.
        published: add the OSC paper's scores, beside runs on the real D4RL files only.
    """
    groups, problems = [], []
    for experiment in [folders] if folders else [[x] for x in sorted(results.COMMITTED.iterdir())]:
        found, unread = results.read_all(experiment, curves=False)
        prefix = "" if folders else f"{experiment[0].name}: "
        groups += [Group(prefix + group.title, group.cells) for group in results.groups(found)]
        problems += unread
    if format == "csv":
        print(formats.comma_separated(records(groups)))
    elif groups:
        written = [table for group in groups for table in tables(group, published)]
        written[0].notes.insert(0, LEGEND)
        print(*map(getattr(formats, format), written), sep="\n\n")
    if failed := sum(cell.count("failed") for group in groups for cell in group.cells.values()):
        problems.append(f"{failed} failed run(s) are left out of the means")
    if problems:
        raise SystemExit("\n".join(f"error: {formats.printable(line)}" for line in problems))


def main(argv: list[str] | None = None) -> None:
    tyro.cli(show, args=argv, description=__doc__)


if __name__ == "__main__":
    main()
