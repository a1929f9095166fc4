"""Put a log's rows in order, and cut them into episodes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import osc

from tools import logs

MAX_EPISODES = 500_000  # Minari keeps a group of arrays for each


@dataclass
class Episodes:
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    following: np.ndarray | None  # the next observations, where they were logged
    terminal: np.ndarray
    last: np.ndarray  # whether each row ends its episode
    notes: list[str]

    @property
    def used(self) -> np.ndarray:
        """The rows that make a step. A cut-off episode's last row may only say what followed."""
        return self.terminal | ~self.last | (self.following is not None)

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each episode that has a step, and the row after its last step."""
        ends = np.flatnonzero(self.last)
        starts, stops = np.r_[0, ends[:-1] + 1], ends + self.used[ends]
        return starts[stops > starts], stops[stops > starts]

    def __iter__(self) -> Iterator[tuple[np.ndarray, slice, bool]]:
        """For each episode of T steps: its T + 1 observations, its rows, and if it terminated."""
        for start, stop in zip(*self.spans(), strict=True):
            terminal = bool(self.terminal[stop - 1])
            final = (
                self.observations[stop - terminal]
                if self.following is None
                else self.following[stop - 1]
            )
            yield np.vstack([self.observations[start:stop], final]), slice(start, stop), terminal


def as_times(pandas: Any, column: Any) -> np.ndarray:
    """Numbers or ISO dates as float64, and NaN for anything else."""
    if column.dtype.kind not in "mM":
        numbers = pandas.to_numeric(column.astype(str).str.replace(",", "."), errors="coerce")
        if numbers.notna().any():
            return numbers.to_numpy(float)
        column = pandas.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    return (column - column.min()).dt.total_seconds().to_numpy(float)


def arrange(table: logs.Log, frame: Any, roles: dict[str, list[str]], clocks: list[str]) -> Any:
    """The rows' order, whether each row then ends its episode, and notes on what was done."""
    pandas, ids, notes = table.pandas, np.zeros(len(frame), int), []
    for name in roles["episode"]:
        labels = frame["label", name]
        ids = pandas.factorize(labels.str.strip() if labels.dtype == "str" else labels)[0]
        for row in frame.index[ids < 0][:1]:
            raise osc.InputError(f"{table.place} {row} has no {name!r}")
    order = ids.argsort(kind="stable")
    if (np.diff(ids) < 0).any():
        notes.append("rows of the same episode lay apart, and were brought together")
    last = np.r_[np.diff(ids[order]) != 0, True]
    for name in clocks:
        times = as_times(pandas, frame["label", name])
        if not roles["time"]:
            steps = np.diff(times[order])[~last[:-1]]
            backward = np.count_nonzero(steps < 0) > len(steps) / 4
            osc.require(not backward, f"the rows are not in order of {name!r}: pass --time {name}")
            continue
        for row in frame.index[np.isnan(times)][:1]:
            where = f"{table.place} {row} has {frame['label', name][row]!r} in {name!r}"
            raise osc.InputError(f"{where}; --time needs numbers, or dates like 2026-12-31 23:59")
        order = np.lexsort([times, ids])
        steps = np.where(last[:-1], np.nan, np.diff(times[order]))
        for row in frame.index[order[1:][steps == 0]][:1]:
            raise osc.InputError(f"{table.place} {row} repeats the {name!r} of another row")
        gaps = steps > 1.5 * np.nanmedian(steps) if not last.all() else last[:-1] & False
        last[:-1] |= gaps
        notes += [f"{gaps.sum():,} gaps in {name!r} each end an episode"] * bool(gaps.any())
    return order, last, notes


def read(table: logs.Log, roles: dict[str, list[str]]) -> Episodes:
    flags = roles["terminal"] + roles["timeout"]
    numeric = roles["observations"] + roles["actions"] + roles["reward"]
    numeric = list(dict.fromkeys(numeric + roles["next_observations"] + flags))
    timely = [x for x in table.names if re.fullmatch(r"(date|time|stamp|step|_)+", logs.plain(x))]
    clocks = roles["time"] or [name for name in timely if table.names.count(name) == 1][:1]
    frame = table.read(numeric, roles["episode"] + clocks)
    order, last, notes = arrange(table, frame, roles, clocks)
    places = frame.index[order]

    def take(role: str) -> np.ndarray:
        return frame[roles[role]].to_numpy(np.float32)[order]

    def refuse(bad: np.ndarray, values: np.ndarray, role: str, wanted: str) -> None:
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            value = "no value" if np.isnan(values[row, column]) else values[row, column]
            where = f"{table.place} {places[row]} has {value} in {roles[role][column]!r}"
            raise osc.InputError(f"{where}; it must be {wanted}")

    marks = {}
    for role in "terminal", "timeout":
        values = np.nan_to_num(take(role), posinf=2, neginf=2)  # a blank flag is not set
        refuse((values != 0) & (values != 1), values, role, "0 or 1, or true or false")
        marks[role] = values.any(axis=1)
    last |= marks["terminal"] | marks["timeout"]
    arrays = {
        role: take(role) for role in ("observations", "actions", "reward", "next_observations")
    }
    states, actions, rewards, following = arrays.values()
    if roles["next_observations"]:
        jumps = (following[:-1] != states[1:]).any(axis=1) & ~last[:-1]
        last[:-1] |= jumps
        notes += [f"{jumps.sum():,} jumps in the observations each end an episode"] * bool(
            jumps.any()
        )
    recorded = following if roles["next_observations"] else None
    log = Episodes(states, actions, rewards[:, 0], recorded, marks["terminal"], last, notes)
    for role, values in arrays.items():
        needed = log.used[:, None] | (role == "observations")
        refuse(~np.isfinite(values) & needed, values, role, "a finite number, as a float32")
    count = len(log.spans()[0])
    osc.require(count, "no episode has a step: each is cut off after one row")
    osc.require(count <= MAX_EPISODES, f"the log has over {MAX_EPISODES:,} episodes")
    if lone := last.sum() - count:
        notes.append(f"{lone:,} episodes of one row have no step, and were left out")
    return log
