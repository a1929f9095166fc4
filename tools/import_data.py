"""Turn a log in CSV, Parquet or NPZ into a Minari dataset, and say what was understood.

    python tools/import_data.py log.csv --observations 'temp*' flow --actions valve --episode batch

A row holds what was observed, the action then taken, and the reward that this action earned.
Columns are given by name or by pattern, in any letter case.
"""

import csv
import os
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest import mock

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import gymnasium as gym
import numpy as np
import osc
import tyro

from benchmark import machine
from tools import episodes, logs, summary
from tools.common import need

USUAL = {  # where a role is not given, the first of these that fits a column
    "actions": ["action", "actions", "act"],
    "reward": ["reward", "rewards"],
    "episode": ["episode", "episode_id", "episode_index"],
    "terminal": ["terminal", "terminals", "terminated", "terminations"],
    "timeout": ["timeout", "timeouts", "truncated", "truncations", "episode_terminals"],
    "time": [],
    "next_observations": ["next_obs*", "next_state*"],
    "observations": ["obs*", "state*"],
}


@dataclass
class Args:
    file: tyro.conf.Positional[Path]
    observations: tuple[str, ...] = ()  # by default obs* or state*
    actions: tuple[str, ...] = ()  # by default action, or action_0, action_1 and so on
    reward: str | None = None  # by default reward
    episode: str | None = None  # a column that names each row's episode; by default episode
    terminal: str | None = None  # true where an episode really ended, so that no reward follows
    timeout: str | None = None  # true where only the recording stopped
    next_observations: tuple[str, ...] = ()  # without these, the next row is what followed
    time: str | None = None  # a column to sort by; a gap in it also ends an episode
    low: tuple[float, ...] = ()  # the actions' lower bounds, or one for all; by default the least
    high: tuple[float, ...] = ()  # their upper bounds, likewise
    decimal: Literal[".", ","] | None = None  # a CSV's decimal mark, where it can't be told
    name: str | None = None  # the dataset's id; by default logs/FILE-v0


def given(args: Args, role: str) -> list[str]:
    value = getattr(args, role) or ()
    return [value] if isinstance(value, str) else list(value)


def choose_columns(args: Args, names: list[str]) -> dict[str, list[str]]:
    """The columns of each role. A pattern passes over those that an earlier role has taken."""
    roles: dict[str, list[str]] = {}
    listed = f"the columns are {', '.join(map(repr, names[:40]))}" + ", …" * (len(names) > 40)
    for role, usual in USUAL.items():
        free, chosen = [name for name in names if name not in sum(roles.values(), [])], []
        for pattern in given(args, role):
            found = logs.matching(free, pattern) or logs.matching(names, pattern)
            osc.require(found, f"{osc.flag(role)} {pattern!r} fits no column; {listed}")
            chosen += found
        chosen = chosen or next(filter(None, (logs.matching(free, name) for name in usual)), [])
        optional = role not in ("observations", "actions", "reward")
        osc.require(
            chosen or optional, f"say which columns are meant with {osc.flag(role)}; {listed}"
        )
        roles[role] = list(dict.fromkeys(chosen))
        several = len(roles[role]) > 1 and not role.endswith("s")
        osc.require(not several, f"{osc.flag(role)} needs one column, but fits {roles[role]}")
    for name in set(roles["actions"]) & set(roles["observations"]):
        raise osc.InputError(f"{name!r} can't be both an action and an observation")
    paired = len(roles["next_observations"]) in (0, len(roles["observations"]))
    osc.require(paired, f"{roles['next_observations']} do not pair with {roles['observations']}")
    if roles["next_observations"] and not args.next_observations:  # pair them by name
        order = [name for x in roles["observations"] for name in logs.matching(names, f"next_{x}")]
        osc.require(len(order) == len(roles["observations"]), "give --next-observations, in order")
        roles["next_observations"] = order
    for name in set(names) - set(sum(roles.values(), [])):
        if re.fullmatch(r"(is_|next.)?dones?", logs.plain(name)) and not roles["timeout"]:
            choice = f"--terminal {name} if no reward follows, or --timeout {name} if one would"
            osc.require(args.terminal, f"what does {name!r} mean? Pass {choice}")
            roles["timeout"] = [name]
    return roles


def bounds(args: Args, actions: np.ndarray) -> gym.spaces.Box:
    low, high = actions.min(axis=0), actions.max(axis=0)
    for name, bound in ("low", low), ("high", high):
        values = getattr(args, name)
        osc.require(len(values) in (0, 1, len(bound)), f"--{name} needs 1 or {len(bound)} values")
        osc.require(np.isfinite(values).all(), f"--{name} must be finite")
        bound[:] = values or bound
    osc.require((low <= high).all(), f"the lower bounds {low} pass the upper bounds {high}")
    return gym.spaces.Box(low, high)


@contextmanager
def staged(name: str) -> Iterator[Path]:
    """Minari writes to a hidden folder, and the dataset is moved into place once it is whole."""
    import minari

    target, namespace = minari.storage.get_dataset_path(name), name.rpartition("/")[0]
    with tempfile.TemporaryDirectory(prefix=".", dir=minari.storage.get_dataset_path()) as stage:
        with mock.patch.dict(os.environ, MINARI_DATASETS_PATH=stage):
            yield Path(stage, name)
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        Path(stage, name).rename(target)


def write(name: str, log: episodes.Episodes, space: gym.spaces.Box, about: osc.Settings) -> None:
    import minari

    def buffers() -> Iterator[Any]:
        for observations, rows, terminal in log:
            last = np.arange(len(observations) - 1, 0, -1) == 1
            yield minari.data_collector.EpisodeBuffer(
                observations=observations, actions=log.actions[rows], rewards=log.rewards[rows],
                terminations=last & terminal, truncations=last & (not terminal),
            )  # fmt: skip

    states = gym.spaces.Box(-np.inf, np.inf, log.observations.shape[1:])
    with warnings.catch_warnings(action="ignore"):  # that it has no author or simulator
        dataset = minari.create_dataset_from_buffers(
            name,
            buffers(),
            observation_space=states,
            action_space=space,  # type: ignore[arg-type]
        )
    dataset.storage.update_metadata(about)


def import_data(args: Args) -> None:
    import minari

    need("matplotlib", logs.INSTALL)
    stem = re.sub(r"[^\w-]+", "-", args.file.stem, flags=re.ASCII).strip("-") or "log"
    name = args.name or f"logs/{stem}-v0"
    valid = re.fullmatch(r"([\w-]{2,}/)*[\w-]+-v\d+", name, re.ASCII) and name not in gym.registry
    osc.require(valid, f"--name {name} must look like logs/plant-v0")
    target = minari.storage.get_dataset_path(name)
    osc.require(not target.exists(), f"{name} exists at {target}: choose another --name")
    landmarks = [pattern for role, usual in USUAL.items() for pattern in given(args, role) or usual]
    try:
        table = logs.open_log(args.file, landmarks, args.decimal)
        roles = choose_columns(args, table.names)
        log = episodes.read(table, roles)
    except (UnicodeDecodeError, csv.Error):
        raise osc.InputError(f"{args.file} is not UTF-8 text: save it as CSV UTF-8") from None
    space = bounds(args, log.actions[log.used])
    report = summary.Summary(log, roles, space, declared=(bool(args.low), bool(args.high)))
    columns = {f"{role[:-1]}_columns": roles[role] for role in ("observations", "actions")}
    with staged(name) as folder:
        write(name, log, space, columns | {"description": f"Imported from {args.file.name}"})
        report.draw(folder / "summary.png")
    print(report.text())
    print(f"\nwrote {name}, and a picture of it, {target / 'summary.png'}")
    print(f"train on it: {shlex.join(['python', machine.script('osc'), '--dataset', name])}")


@osc.short_errors()
def main(argv: list[str] | None = None) -> None:
    import_data(tyro.cli(Args, args=argv, description=__doc__))


if __name__ == "__main__":
    main()
