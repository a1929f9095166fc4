"""Judge policies from logs alone: fitted Q evaluation, and how much of a policy the data covers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import osc
import torch
from torch import Tensor
from tqdm import trange

from tools import drift, support

MEMBERS, T_95 = 4, 3.182  # critics, and Student's t for their 3 degrees of freedom
MAX_ROWS = 500_000  # a longer log is thinned to about so many rows
Policy = Callable[[np.ndarray], np.ndarray]


@dataclass
class Estimate:
    value: float  # the discounted return from the logged starts
    margin: float  # half of its 95% interval
    inside: float  # the share of the policy's actions inside the support
    familiar: float | None = None  # the share of its imagined states that are like the data's

    @property
    def trusted(self) -> bool:
        return self.inside >= 0.9 and (self.familiar is None or self.familiar >= 0.9)

    def order(self) -> tuple[bool, float]:
        """Trusted estimates come first, by value; then the others, nearest the data first."""
        return not self.trusted, -(
            self.value if self.trusted else min(self.inside, self.familiar or 0)
        )


def thinned(data: osc.Data) -> osc.Data:
    """Whole episodes drawn at random, or if they are few and long, stretches of 1,000 rows."""
    if len(data.table) <= MAX_ROWS:
        return data
    unit = data.episode if len(data.returns) >= 1_000 else np.arange(len(data.table)) // 1_000
    kept = (np.random.default_rng(0).random(unit[-1] + 1) < MAX_ROWS / len(unit))[unit]
    return replace(data, table=data.table[kept], episode=data.episode[kept])


class Judge:
    """Fits the behaviour's Q and a diffusion model once, and then each policy's Q from there.

    Each critic sees its own bootstrap sample of the episodes, so their spread covers the luck of
    the data and of the fit. It does not cover a bias that they share.
    """

    def __init__(self, data: osc.Data, holdout: int, gamma: float, steps: int) -> None:
        self.data, self.gamma, self.steps = (data := thinned(data)), gamma, steps
        self.scale = (1 - gamma) * 10 / data.reward_size(0)
        args = osc.Args(width=128, batch_size=128, reward_scale=self.scale, device="cpu")
        self.run = run = osc.Run(replace(args, num_seeds=MEMBERS), data)
        firsts = np.flatnonzero(np.diff(data.episode, prepend=-1))
        self.episodic = len(firsts) >= 20
        block = data.episode if self.episodic else np.arange(len(data.table)) // 100
        block, rng = np.unique(block, return_inverse=True)[1], np.random.default_rng(0)
        weights = rng.exponential(size=(MEMBERS, block[-1] + 1))  # the Bayesian bootstrap
        self.weights = run.tensor(weights[:, block])
        starts = firsts if self.episodic else np.arange(len(data.table))
        self.starts = torch.from_numpy(rng.permutation(starts)[:10_000]).repeat(MEMBERS, 1)
        rewards = np.r_[data.rewards, [0] * (not data.table[:, -1].all())] * self.scale
        self.limits = rewards.min() / (1 - gamma), rewards.max() / (1 - gamma)
        self.fit_support(replace(args, batch_size=256, precision="fp32"), holdout or 10)
        sizes = [run.state_dim + run.action_dim, args.width, args.width, 1]
        self.critic = osc.MLP(run, "fqe", sizes, osc.layer_norm_relu)
        value = self.fit(self.critic, None, None)
        self.behaviour = Estimate(*value, self.inside(self.actions))

    def fit_support(self, args: osc.Args, holdout: int) -> None:
        data = self.data
        if not self.episodic:  # hold out stretches in place of episodes
            data = replace(data, episode=np.arange(len(data.table)) // 20)
        run = osc.Run(args, data.without_every(holdout))
        model, draws = osc.Denoiser(run), osc.Draws(run, "support", args.batch_size)
        adam = osc.Adam(model, 3e-3)
        for step in trange(self.steps, desc="support", disable=None, leave=False):
            batch = run.sample(draws.at(step))
            adam.minimize(
                model.loss(batch.state, batch.action, draws).mean(dim=1), self.decay(step)
            )
        self.states, self.actions = support.reference_rows(data, holdout, 2_000)
        self.support = support.Support(run, model, self.states, self.actions)
        held = data.held_out(holdout) if data.held_out(holdout).any() else data.held_out(2)
        self.drift = drift.Drift(self.run, self.steps, np.flatnonzero(~held), np.flatnonzero(held))

    def inside(self, actions: np.ndarray | Tensor) -> float:
        return float((self.support.quantiles(self.states, actions) <= 0.99).mean())

    def decay(self, step: int) -> float:
        return osc.cosine(torch.tensor(step / self.steps)).item()

    def fit(
        self, critic: osc.MLP, first: Tensor | None, then: Tensor | None
    ) -> tuple[float, float]:
        """Fit Q for the actions `then` at each next state; by default, for the logged ones."""
        run, target, adam = self.run, critic.target(), osc.Adam(critic, 2e-3)
        draws = osc.Draws(run, "fqe", run.args.batch_size)
        for step in trange(self.steps, desc="fitted Q", disable=None, leave=False):
            batch = run.sample(draws.at(step))
            weight = self.weights.gather(1, batch.row)
            if then is None:
                following, joined = osc.following(run, batch)
                action, weight = following.action, weight * (joined | (batch.alive == 0))
            else:
                action = then[batch.row]
            value = osc.q_values(target, batch.next_state, action, 1)[0].clamp(*self.limits)
            error = (
                osc.q_values(critic, *batch[:2], 1)[0]
                - batch.reward
                - self.gamma * batch.alive * value
            )
            adam.minimize((weight * error.square()).mean(dim=1), self.decay(step))
            target.follow(critic, 0.2)
        start, weight = run.batch(self.starts), self.weights.gather(1, self.starts)
        q = osc.q_values(target, start.state, start.action if first is None else first, 1)[0]
        values = (q * weight).sum(dim=1) / weight.sum(dim=1) / self.scale
        return values.mean().item(), T_95 * values.std().item()

    def estimate(self, policy: Policy) -> Estimate:
        run, data = self.run, self.data
        part = slice(run.state_dim, run.state_dim + run.action_dim)

        def units(states: np.ndarray) -> Tensor:
            actions = np.concatenate(
                [policy(x) for x in np.array_split(states, 1 + len(states) // 512)]
            )
            return (run.tensor(actions) - run.shift[part]) * run.scale[part]

        first = units(data.states[self.starts[0].numpy()]).repeat(MEMBERS, 1, 1)
        value = self.fit(
            copy.deepcopy(self.critic), first, units(data.table[:, part.stop + 1 : -1])
        )
        inside = self.inside(policy(self.states.numpy()))
        return Estimate(*value, inside, self.drift.familiar(units, self.starts))
