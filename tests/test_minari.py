import json
import shutil

import gymnasium as gym
import numpy as np
import osc
import pytest
from helpers import SHARED, make_minari, needs_shared, refusal, result, toy, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAME = "tests/pendulum-v0"


@pytest.fixture
def folder(tmp_path):
    make_minari(NAME, gym.make("Pendulum-v1", max_episode_steps=20))
    return tmp_path / "minari" / NAME / "data"


def rewrite(folder, change):
    about = json.loads((folder / "metadata.json").read_text())
    change(about)
    (folder / "metadata.json").write_text(json.dumps(about))


def test_an_episode_of_t_steps_gives_t_transitions():
    buffers = make_minari(NAME, gym.make("Pendulum-v1", max_episode_steps=20))
    data = osc.load_data(NAME, None)
    assert (data.name, data.kind, len(data.table)) == (NAME, "Minari", 60)
    assert np.array_equal(data.table[:20, 5:8], buffers[0].observations[1:])
    assert data.table[:, -1].all()
    assert data.mean_return == pytest.approx(np.mean([sum(b.rewards) for b in buffers]))


def test_a_maze_with_dict_observations_is_scored_in_its_evaluation_environment(tmp_path):
    assert osc.import_robotics()
    envs = [gym.make("PointMaze_UMaze-v3", max_episode_steps=steps) for steps in (10, 15)]
    scores = {"ref_min_score": -1.0, "ref_max_score": 1.0}
    buffers = make_minari("tests/maze-v0", envs[0], eval_env=envs[1], **scores)
    assert osc.make_env("tests/maze-v0").spec.max_episode_steps == 15
    out = train(osc, tmp_path / "out", "--env", "tests/maze-v0")
    assert result(out)["score"] == 50 * (result(out)["return"] + 1)
    first = {key: value[0] for key, value in reversed(buffers[0].observations.items())}
    row, policy = osc.load_data("tests/maze-v0", None).table[0, :8], osc.load_policy(out / "seed0")
    assert np.array_equal(policy(first), policy(row))


@pytest.mark.parametrize("place", ["env", "wrapper", "eval", "no space"])
def test_metadata_can_not_run_code(place, folder, tmp_path):
    attack = {"entry_point": "os:mkdir", "kwargs": {"path": str(tmp_path / "ran")}}

    def change(about):
        spec = json.loads(about["env_spec"])
        spec |= {"additional_wrappers": [attack | {"name": "x"}]} if place == "wrapper" else attack
        about["eval_env_spec" if place == "eval" else "env_spec"] = json.dumps(spec)
        if place == "no space":
            del about["action_space"]

    rewrite(folder, change)
    flag = "--dataset" if place == "no space" else "--env"
    assert "asks to run 'os:mkdir'" in refusal(train, osc, tmp_path / "out", flag, NAME)
    assert not (tmp_path / "ran").exists()


def test_a_dataset_with_an_unknown_simulator_trains_in_one_that_the_user_names(tmp_path):
    make_minari(NAME, gym.make(toy("Unit-v0")))
    found = result(train(osc, tmp_path / "out", "--dataset", NAME, "--env", "Unit-v0"))
    assert found["success"] == 1  # at step 3 of 10, with no termination


def test_without_a_simulator_there_is_a_policy_and_no_score(folder, tmp_path):
    rewrite(folder, lambda about: about.pop("env_spec"))
    found = result(out := train(osc, tmp_path / "out", "--env", NAME))
    assert (found["status"], found["return"], found["score"]) == ("finished", None, None)
    assert abs(osc.load_policy(out / "seed0")(np.zeros(3))) <= 2


def test_damaged_missing_and_discrete_datasets_are_refused(folder, tmp_path):
    file = folder / "main_data.hdf5"
    file.write_bytes(file.read_bytes()[:5000])
    assert "cut off" in refusal(train, osc, tmp_path / "out", "--env", NAME)
    assert "tests/absent-v0" in refusal(train, osc, tmp_path / "out", "--env", "tests/absent-v0")
    make_minari("tests/cart-v0", gym.make("CartPole-v1"))
    assert "discrete" in refusal(train, osc, tmp_path / "out", "--env", "tests/cart-v0")


@needs_shared
def test_the_door_demonstrations(tmp_path):
    shutil.copytree(SHARED / "samples/minari", tmp_path / "minari")
    assert osc.load_data("D4RL/door/human-v2", None).table.shape == (6729, 2 * 39 + 28 + 2)
    found = result(train(osc, tmp_path / "out", "--env", "D4RL/door/human-v2"))
    assert found["score"] == pytest.approx(100 * (found["return"] + 45.807) / 2986.385, abs=1e-3)
