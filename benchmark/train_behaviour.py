"""Train the project's own behaviour policies, the files in benchmark/policies/.

    python benchmark/train_behaviour.py hopper

This is osc_finetune.py at λ = 0, which is online TD3, started from random data. It keeps the policy
at every evaluation, and exports those whose scores are nearest to the ones wanted.
"""

import sys
from pathlib import Path
from typing import Any, Literal

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import gymnasium as gym
import numpy as np
import osc_finetune as finetune
import torch
import tyro
from torch import Tensor

from benchmark import collect

# The online steps, the body's own flags, and the score wanted of each policy but the best.
PLANS = {
    "hopper": (400_000, "--no-standardize --tau 0.02 --exploration 0.2", {"medium": 45}),
    "halfcheetah": (250_000, "--no-standardize", {"medium": 35}),
    "walker2d": (400_000, "", {"medium": 55}),
    "antmaze": (250_000, "--gamma 0.97 --exploration 0.2", {}),
}


class AntCompass(finetune.AntMaze):
    """The mazes' ant on open ground, paid for staying upright and moving along a given heading."""

    def __init__(self) -> None:
        super().__init__("umaze")
        self.model.geom_conaffinity[self.model.geom_type == self.mujoco.mjtGeom.mjGEOM_BOX] = 0

    def observe(self, state: np.ndarray, turn: bool) -> np.ndarray:
        if turn:
            angle = self.np_random.uniform(0, 2 * np.pi)
            self.heading = np.array([np.cos(angle), np.sin(angle)])
        return np.concatenate([state[2:], 10 * self.heading])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        return self.observe(super().reset(seed=seed)[0], turn=True), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        before = self.data.qpos[:2].copy()
        state = super().step(action)[0]
        upright = 1 - 2 * (state[4] ** 2 + state[5] ** 2)  # the height of the torso's own "up"
        reward = 10 * (state[:2] - before) @ self.heading + upright - 0.5
        return self.observe(state, self.np_random.random() < 0.03), reward, upright < 0.5, False, {}


class PlainTD3(finetune.TD3):
    """OSC at λ = 0, without the cost of an estimator whose term is zero."""

    def __init__(self, run: finetune.Run) -> None:
        super().__init__(run)
        self.lam, self.policy = run.setting("lam"), self.actor_target

    def actor_loss(self, batch: Any, action: Tensor, q: Tensor, draws: Any) -> tuple[Tensor, Any]:
        return -finetune.relative_value(q), {}


class Snapshots(finetune.Run):
    def evaluate(self, stage: str) -> None:
        super().evaluate(stage)
        snapshot = self.dirs[0] / f"{self.done[stage]}.pt"
        snapshot.write_bytes((self.dirs[0] / "policy.pt").read_bytes())


def export(seed_dir: Path, point: dict[str, Any], path: Path) -> None:
    saved = torch.load(seed_dir / f"{point['step']}.pt", weights_only=True)
    arrays = {"obs_mean": saved["mean"].numpy(), "obs_std": (1 / saved["scale"]).numpy()}
    for i, (weight, bias) in enumerate(saved["layers"], 1):
        arrays |= {f"l{i}.weight": weight.half().numpy(), f"l{i}.bias": bias.half().numpy()}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)
    print(
        f"{path.name}: step {point['step']:,}, return {point['return']:.0f}, score {point['score']}"
    )


@finetune.short_errors()
def main(
    robot: Literal["hopper", "halfcheetah", "walker2d", "antmaze"],
    /,
    steps: int | None = None,
    out: Path = Path("runs/behaviour"),
) -> None:
    """Args:
    robot: the body to train.
    steps: online steps; by default those of the shipped policies.
    out: where the run goes, with the exported policies in its folder `policies`.
    """
    gym.register("AntCompass-v0", lambda **_: AntCompass(), max_episode_steps=300)
    env = "AntCompass-v0" if robot == "antmaze" else f"{robot}-random"
    episodes: list[collect.Episode] = []
    while sum(len(episode["rewards"]) for episode in episodes) < 10_000:
        episodes += collect.wave(collect.Args(env), "random", len(episodes))
    collect.write(dataset := out / f"{robot}-random.hdf5", episodes, {"stand_in": env})
    flags = "--recipe auto --lam 0 --steps 0 --width 128 --actor-lr 6e-4 --critic-lr 1e-3 --resume"
    planned, own, wanted = PLANS[robot]
    flags += f" {own} --env {env} --online-steps {steps or planned} --device cpu"
    args, data = finetune.configure(
        [*flags.split(), f"--dataset={dataset}", f"--out={out / robot}"]
    )
    assert data
    run = Snapshots(args, data)
    agent = PlainTD3(run)
    run.fit(agent, [finetune.online_stage(run, agent)])
    curve, best = run.results[0]["curve"], "goal_reaching" if robot == "antmaze" else "expert"
    chosen = {best: max(curve, key=lambda point: point["return"])}
    for quality, score in (wanted | {"medium-replay": 20} if wanted else {}).items():
        chosen[quality] = curve[np.argmin([abs(point["score"] - score) for point in curve])]
    for quality, point in chosen.items():
        export(run.dirs[0], point, out / "policies" / f"{robot}_{quality}.npz")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
