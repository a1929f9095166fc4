"""D4RL's physics. The figures were taken from mujoco-py's models."""

import numpy as np
import osc
import pytest
from helpers import SHARED, needs_shared, toy

from benchmark import collect, controllers

MASSES = {
    "hopper-medium": [3.53429, 3.92699, 2.71434, 5.08938],
    "walker2d-medium": [3.53429, *[3.92699, 2.71434, 2.94053] * 2],
    "halfcheetah-medium": [6.36031, 1.53525, 1.58094, 1.06919, 1.42559, 1.17885, 0.84987],
    "antmaze-umaze": [0.327249, *[0.036477, 0.036477, 0.064911] * 4],
}


@pytest.mark.parametrize("task", MASSES)
def test_masses_and_margins(task, capfd, tmp_path):
    model = osc.make_env(task).unwrapped.model
    assert model.body_mass[1:] == pytest.approx(MASSES[task], abs=1e-5)
    assert not model.geom_margin[model.geom_bodyid == 0].any()
    assert capfd.readouterr() == ("", "")
    assert not any(tmp_path.iterdir())


def test_the_cheetahs_torso_is_rebuilt_from_both_its_capsules():
    model = osc.make_env("halfcheetah-medium-v2").unwrapped.model
    assert sorted(model.body_inertia[1]) == pytest.approx([0.017618, 0.883565, 0.894454], abs=1e-6)
    assert model.body_ipos[1] == pytest.approx([0.149138, 0, 0.024856], abs=1e-6)


@pytest.mark.parametrize(
    ("task", "centre", "limit"),
    [
        ("umaze-diverse", (0, 8), 700),
        ("medium-play", (20, 20), 1000),
        ("large-play", (32, 24), 1000),
    ],
)
def test_maze_goals_and_limits(task, centre, limit):
    env, goals = osc.make_env(f"antmaze-{task}"), []
    for seed in range(200):
        env.reset(seed=seed)
        goals.append(env.unwrapped.goal - centre)
    assert 0 <= np.min(goals) < np.max(goals) <= 1.5
    assert np.mean(goals) == pytest.approx(0.75, abs=0.05)
    outcomes = [env.step(np.zeros(8))[1:4] for _ in range(limit)]
    assert outcomes == [(0, False, False)] * (limit - 1) + [(0, False, True)]
    env.unwrapped.data.qpos[:2] = env.unwrapped.goal
    assert env.step(np.zeros(8))[1:3] == (1, True)


def test_walls_stop_the_ant():
    env = osc.make_env("antmaze-umaze")
    env.reset(seed=0)
    for _ in range(30):
        env.unwrapped.data.qvel[1] = 2
        state = env.step(np.zeros(8))[0]
    assert 0.5 < state[1] < 2


def test_an_endless_simulator_is_capped():
    env = osc.make_env(toy("Endless-v0", limit=None))
    env.reset()
    assert [env.step(np.zeros(1))[3] for _ in range(1000)].index(True) == 999


@needs_shared
def test_the_policy_cloned_from_walker2d_medium_expert_scores_above_105():
    envs = osc.simulators("walker2d-medium-expert", 10)
    policy = controllers.from_file(SHARED / "policies/bc_walker2d_medium-expert.npz", -1, 1)
    starts = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    mean = collect.mean_return(collect.play(envs, starts, lambda states, _: policy(states)))
    assert 100 * (mean - 1.629008) / (4592.3 - 1.629008) > 105


@needs_shared
def test_d4rls_own_controller_solves_the_maze():
    envs, rng = osc.simulators("antmaze-umaze", 20), np.random.default_rng(0)
    starts = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]

    def act(states, which):
        goals = [envs[i].unwrapped.goal for i in which]
        pairs = zip(states[:, :2], goals, strict=True)
        targets = np.array([controllers.waypoint("umaze", *pair, rng) for pair in pairs])
        return controllers.walk_ant(
            SHARED / "policies/antmaze_goal_reaching.npz", states, targets, rng
        )

    assert collect.mean_return(collect.play(envs, starts, act)) >= 0.5
