"""Read result.json files, and sort them into cells that never mix data, settings or steps."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

COMMITTED = Path(__file__).parent / "results"
MAX_BYTES = 64 << 20
NAMES = {"bc": "BC", "dt": "DT", "bcq": "BCQ", "brac": "BRAC", "cql": "CQL", "iql": "IQL"}
NAMES |= {"td3_bc": "TD3+BC", "rebrac": "ReBRAC", "bcol": "BCOL", "vmg": "VMG", "spqr": "SPQR"}
NAMES |= {"spot": "SPOT"}
NAMES |= {"osc": "OSC", "osc_finetune": "OSC fine-tuned"}
# Settings that say where or how often, not what was trained.
INCIDENTAL = {"env", "dataset", "seed", "num_seeds", "eval_every", "out", "resume", "save_every"}
INCIDENTAL |= {"device", "precision", "threads", "eval_workers", "start_from", "estimator_from"}
INCIDENTAL |= {"compile"}
Result = dict[str, Any]
T = TypeVar("T")


def finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value


def read(path: Path) -> Result:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    result = json.loads(path.read_bytes(), parse_float=finite, parse_constant=finite)
    if not isinstance(result, dict) or result.get("format") != 1:
        raise ValueError("its `format` is not 1")
    required = {"algorithm": str, "dataset": str, "data_kind": str, "data_sha256": str}
    for key, kind in (
        required | {"seed": int, "steps": int, "config": dict, "curve": list}
    ).items():
        if not isinstance(result.get(key), kind):
            raise ValueError(f"its `{key}` is missing, or is not of type {kind.__name__}")
    if result.get("status") not in ("running", "finished", "failed"):
        raise ValueError("its `status` is not running, finished or failed")
    for key in [p + k for p in ("", "data_", "offline_") for k in ("return", "score")]:
        if not isinstance(result.setdefault(key, None), int | float | None):
            raise ValueError(f"its `{key}` is not a number")
    config = result["config"]
    if config.get("recipe") == "auto" and "n_step" not in config:  # release 0.1's `auto`
        config["recipe"] = "calibrated"
    result["config"] = {"reward_scale": 1.0, "critic_tau": None, "n_step": 1, "holdout": 0} | config
    return result | {"modified": path.stat().st_mtime}


def read_all(folders: Iterable[Path], curves: bool = True) -> tuple[list[Result], list[str]]:
    """Every result below the folders, and a line for each file that could not be read."""
    paths: set[Path] = set()
    for folder in folders:
        if not (found := [folder] if folder.is_file() else list(folder.rglob("result.json"))):
            raise SystemExit(f"error: there is no result.json below {folder}")
        paths.update(found)
    results: list[Result] = []
    problems = []
    for path in sorted(paths):
        try:
            results.append(read(path) | ({} if curves else {"curve": []}))
        except (ValueError, OSError) as error:
            problems.append(f"can't read {path}: {error}")
    return results, problems


def group_by(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def settings(result: Result) -> dict[str, Any]:
    """What was asked for. A value calibrated on the data differs by seed, so it counts as unset."""
    config = {"steps": result["steps"]} | result["config"]
    config |= dict.fromkeys(result.get("calibrated", []))
    return {name: config[name] for name in sorted(config.keys() - INCIDENTAL)}


def data_key(result: Result) -> tuple[str, str, str]:
    return result["dataset"], result["data_sha256"], str(result["config"].get("env"))


def family(result: Result) -> str:
    """The group of datasets within which scores may be summed."""
    name, kind = result["dataset"], result["data_kind"]
    if "grid" in result:
        return "grid world" + ", fine-tuning" * (result["algorithm"] == "osc_finetune")
    origin = name.split("/")[0] if kind == "stand-in" and "/" in name else kind
    title = f"{origin} data" + " (not D4RL)" * (kind == "stand-in")
    unscored = result["data_score"] is None and result["score"] is None
    return title + ", AntMaze" * ("antmaze" in name) + ", raw returns" * unscored


def method(result: Result) -> str:
    name, config = str(NAMES.get(result["algorithm"], result["algorithm"])), result["config"]
    corner = config.get("penalty", "spot"), config.get("estimator", "cvae")
    if corner != ("spot", "cvae"):
        name = f"{str(corner[0]).upper()} penalty, {corner[1]}"
    if config.get("calibrate"):
        name = "Cal-QL"
    if isinstance(top := config.get("top"), float) and top < 1:
        name = f"{100 * top:g}% BC"
    if config.get("online_steps") and result["algorithm"] != "osc_finetune":
        name += " fine-tuned"
    kinds = [config[key] for key in ("recipe", "host", "version", "form") if config.get(key)]
    return f"{name} ({kinds[0]})" if kinds else name


@dataclass
class Cell:
    """The seeds of one method, at one setting, on one dataset."""

    runs: list[Result]  # one for each seed
    settings: dict[str, Any]
    row: str = ""
    column: str = ""

    def count(self, status: str) -> int:
        return sum(run["status"] == status for run in self.runs)

    @property
    def unit(self) -> str:
        scored = any(run["score"] is not None or run["data_score"] is not None for run in self.runs)
        return "score" if scored else "return"

    def values(self, prefix: str = "") -> np.ndarray:
        """The last evaluation of each finished seed."""
        found = [run[prefix + self.unit] for run in self.runs if run["status"] == "finished"]
        return np.array([value for value in found if value is not None], float)

    @property
    def complete(self) -> bool:
        return len(self.values()) == len(self.runs)


@dataclass
class Group:
    """A family of datasets (rows) against methods at their settings (columns)."""

    title: str
    cells: dict[tuple[str, str], Cell] = field(default_factory=dict)

    @property
    def rows(self) -> list[str]:
        return sorted({row for row, _ in self.cells})

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for _, column in self.cells))


def varying(cells: list[Cell]) -> set[str]:
    names = {name for cell in cells for name in cell.settings}
    return {name for name in names if len({repr(cell.settings.get(name)) for cell in cells}) > 1}


def make_cell(results: list[Result]) -> Cell:
    """A seed that was run again counts once: its newest finished run, else its newest."""
    ranked = sorted(results, key=lambda run: (run["status"] == "finished", run["modified"]))
    latest = {run["seed"]: run for run in ranked}
    return Cell([latest[seed] for seed in sorted(latest)], settings(results[0]))


def name_rows(cells: list[Cell]) -> None:
    for name, namesakes in group_by(cells, lambda cell: cell.runs[0]["dataset"]).items():
        keys = [data_key(cell.runs[0]) for cell in namesakes]
        hashes, envs = {key[1] for key in keys}, {key[2] for key in keys}
        digits = 8 if len({sha256[:8] for sha256 in hashes}) == len(hashes) else None
        for cell, (_, sha256, env) in zip(namesakes, keys, strict=True):
            cell.row = name + f" #{sha256[:digits]}" * (len(hashes) > 1)
            cell.row += f" in {env}" * (len(envs) > 1)


def name_columns(cells: list[Cell]) -> None:
    """A column is a method, plus each setting on which its runs on any one dataset differ."""
    for name, kin in group_by(cells, lambda cell: method(cell.runs[0])).items():
        shown = set().union(*map(varying, group_by(kin, lambda cell: cell.row).values()))
        if kin[0].settings.get("recipe") != "paper":  # only the paper's presets set the steps
            shown |= varying(kin) & {"steps", "online_steps"}
        for cell in kin:
            cell.column = " ".join([name, *(f"{k}={cell.settings.get(k)}" for k in sorted(shown))])


def column_order(cell: Cell) -> tuple[int, str, list[float]]:
    first = cell.runs[0]
    rank = [*NAMES, first["algorithm"]].index(first["algorithm"])
    return (
        rank,
        method(first),
        [x if type(x) in (int, float) else 0 for x in cell.settings.values()],
    )


def groups(results: list[Result]) -> list[Group]:
    found = []
    for title, members in sorted(group_by(results, family).items()):
        alike = group_by(members, lambda r: (data_key(r), r["algorithm"], repr(settings(r))))
        cells = sorted(map(make_cell, alike.values()), key=column_order)
        name_rows(cells)
        name_columns(cells)
        found.append(Group(title, {(cell.row, cell.column): cell for cell in cells}))
    return found
