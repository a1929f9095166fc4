"""What the tools share: optional libraries, and the runs that a command names."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import osc

from benchmark import machine, results


def need(module: str, packages: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise osc.InputError(f"this needs `pip install {packages}`") from None


@dataclass
class Trained:
    """One seed of a run, at one setting."""

    folder: Path
    result: osc.Settings

    @property
    def script(self) -> Any:
        name = self.result["algorithm"]
        osc.require(name in machine.scripts(), f"{self.folder} is a run of an unknown {name!r}")
        return importlib.import_module(name)

    def data(self, dataset: str | None) -> tuple[osc.Data, int]:
        """All the data of the run, and the N of its --holdout."""
        config = self.result["config"]
        if dataset is None and (checkpoint := self.folder / "../checkpoint.pt").exists():
            config = osc.load(checkpoint)["config"]  # this one has the file's full path
        source = dataset or config["dataset"]
        if self.result["data_kind"] == "Minari" and not dataset:  # never fetch one in its place
            here = need("minari", "minari").storage.get_dataset_path(self.result["dataset"])
            osc.require(here.exists(), f"the run's data is no longer at {here}: give --dataset")
            source = self.result["dataset"]
        with contextlib.redirect_stdout(None):  # training has given the notes
            data = osc.load_data(None if source else self.env, source)
        same = data.sha256 == self.result["data_sha256"]
        osc.require(same, f"{self.folder} was trained on other data than {data.name}")
        units = osc.load(self.folder / "policy.pt")
        low, high = units["low"].numpy(), units["high"].numpy()
        data.actions[:] = data.actions.clip(low, high)
        return replace(data, low=low, high=high), config["holdout"]

    @property
    def env(self) -> str | None:
        """The run's simulator, unless it is MODULE:ID, which has to be typed to be imported."""
        env = self.result["config"].get("env")
        return None if ":" in (env or "") else env


def find(folders: Sequence[Path]) -> list[Trained]:
    """Every trained policy in or below the folders."""
    found: dict[Path, Trained] = {}
    for folder in folders:
        policies = sorted(folder.rglob("policy.pt"))
        osc.require(policies, f"there is no policy.pt in or below {folder}")
        for seed_dir in (policy.parent for policy in policies):
            try:
                result = results.read(seed_dir / "result.json")
            except (ValueError, OSError) as error:
                raise osc.InputError(f"can't read the result in {seed_dir}: {error}") from None
            if (status := result["status"]) != "finished":
                print(
                    f"note: {seed_dir} is marked {status}; this is its last saved policy",
                    file=sys.stderr,
                )
            found[seed_dir.resolve()] = Trained(seed_dir, result)
    return list(found.values())
