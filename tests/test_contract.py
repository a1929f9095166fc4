"""What every script promises, checked on a copy that stands alone in an empty folder."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from helpers import ROOT, TINY, make_minari

from tools import sync

SCRIPTS = sorted(path.stem for path in (ROOT / "algorithms").glob("*.py"))
WITH_GRID = ["brac", "osc", "osc_finetune", "spot", "td3_bc"]
FIELDS = "format algorithm dataset data_sha256 data_kind seed steps status return score".split()
FIELDS += "data_return curve updates_per_second config versions device command".split()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("name", "source"),
    [(name, source) for name in SCRIPTS for source in ("hdf5", "minari")]
    + [(name, "grid") for name in WITH_GRID],
)
def test_a_lone_copy_runs(name, source, pendulum, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    script = shutil.copy(ROOT / "algorithms" / f"{name}.py", folder)
    if source == "minari":
        make_minari("tests/pendulum-v0", gym.make("Pendulum-v1", max_episode_steps=20))
    flags = {"grid": ["--env", "grid"], "hdf5": pendulum, "minari": ["--env", "tests/pendulum-v0"]}
    command = [
        sys.executable,
        "-I",
        script,
        *TINY[name],
        *flags[source],
        "--seed=3",
        "--num-seeds=2",
    ]
    printed = subprocess.check_output(command, cwd=folder, text=True)
    (out,) = (folder / "runs").iterdir()
    assert out.name in printed.splitlines()[-1]
    assert (out / "checkpoint.pt").exists()
    found = [json.loads(path.read_text()) for path in out.glob("seed*/result.json")]
    assert {result["seed"] for result in found} == {3, 4}
    for result in found:
        assert set(FIELDS) <= result.keys()
        assert (result["algorithm"], result["status"], result["steps"]) == (name, "finished", 10)
    if source != "grid":
        assert "the data's own return" in printed
        assert list(out.glob("seed4/events.out.*"))
        copy = runpy.run_path(script)
        env, policy = copy["make_env"]("Pendulum-v1"), copy["load_policy"](out / "seed4")
        assert env.action_space.contains(policy(env.reset(seed=0)[0]))
        assert policy(np.zeros((5, 3))).shape == (5, 1)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_header_lists_the_projects_dependencies(name):
    header = (ROOT / "algorithms" / f"{name}.py").read_text("utf-8").split("# ///")[1]
    listed = tomllib.loads(re.sub(r"^( script|# )", "", header, flags=re.MULTILINE))["dependencies"]
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert listed == [need for need in needs if name == "vmg" or "scipy" not in need]


def test_no_copy_has_drifted_from_its_home():
    texts = {path.name: path.read_text("utf-8") for path in (ROOT / "algorithms").glob("*.py")}
    assert sync.synced(texts) == texts


def test_sync_finds_and_mends_drift(tmp_path):
    (tmp_path / "a.py").write_text("# >>> x\nnew = '\\1'\n# <<< x\n")
    (tmp_path / "b.py").write_text("own\n# >>> x, from a.py\nold\n# <<< x\n")
    with pytest.raises(SystemExit, match="b.py"):
        sync.main([str(tmp_path), "--check"])
    sync.main([str(tmp_path)])
    assert (tmp_path / "b.py").read_text() == "own\n# >>> x, from a.py\nnew = '\\1'\n# <<< x\n"
    for text in "# >>> x\n# <<< x\n", "# >>> y, from a.py\n# <<< y\n", "# >>> z\n":
        with pytest.raises(SystemExit, match="error"):
            sync.synced({"a.py": "# >>> x\n# <<< x\n", "b.py": text})
