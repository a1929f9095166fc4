"""OSC's paper recipe written the ordinary way: nn.Linear modules, default Adam, one seed, fp32.

It is the yardstick for speed, and the independent version that the tests hold osc.py to.

    python benchmark/plain.py FILE.hdf5 UPDATES    # prints updates a second
"""

import copy
import itertools
import math
import sys
import time

import h5py
import numpy as np
import torch
from torch import Tensor, nn


def mlp(sizes: list[int], activation: type[nn.Module], dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.Dropout(dropout)] * (dropout > 0), activation()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class PlainOSC:
    def __init__(self, states: int, actions: int, width: int = 256) -> None:
        self.actor = mlp([states, width, width, actions], nn.ReLU, dropout=0.1)
        self.critics = nn.ModuleList(
            mlp([states + actions, width, width, 1], nn.ReLU) for _ in "12"
        )
        self.z_phi = mlp([actions + 16 + states, width, width, width, actions], nn.Mish)
        self.embed = mlp([16, 32, 16], nn.Mish)
        self.actor_target = copy.deepcopy(self.actor)
        self.critic_targets = copy.deepcopy(self.critics)
        self.actor_adam = torch.optim.Adam(self.actor.parameters(), 3e-4)
        self.critic_adam = torch.optim.Adam(self.critics.parameters(), 3e-4)
        alphas = [math.exp(-0.1 / 5 - 0.5 * 9.9 * (2 * t - 1) / 25) for t in range(1, 6)]
        self.alpha_bar, self.updates = torch.tensor(alphas).cumprod(0), 0
        self.lam, self.alpha, self.eps = 0.3, 10.0, 0.6

    def f(self, state: Tensor, action: Tensor) -> Tensor:
        t, z = torch.randint(5, (len(action),)), torch.randn_like(action)
        alpha_bar = self.alpha_bar[t, None]
        angles = t[:, None] * torch.exp(-math.log(10_000) * torch.arange(8) / 7)
        level = self.embed(torch.cat([angles.sin(), angles.cos()], 1))
        noisy = alpha_bar.sqrt() * action + (1 - alpha_bar).sqrt() * z
        return ((z - self.z_phi(torch.cat([noisy, level, state], 1))) ** 2).mean(1)

    def update(self, s: Tensor, a: Tensor, r: Tensor, s2: Tensor, alive: Tensor) -> list[float]:
        """One update; gives the critics' loss, and on every second update the actor's too."""
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(a)).clamp(-0.5, 0.5)
            a2 = (self.actor_target(s2).tanh() + noise).clamp(-1, 1)
            q1, q2 = (critic(torch.cat([s2, a2], 1))[:, 0] for critic in self.critic_targets)
            y = r + 0.99 * alive * torch.min(q1, q2)
        q1, q2 = (critic(torch.cat([s, a], 1))[:, 0] for critic in self.critics)
        critic_loss = nn.functional.mse_loss(q1, y) + nn.functional.mse_loss(q2, y)
        self.critic_adam.zero_grad()
        critic_loss.backward()
        self.critic_adam.step()
        self.updates += 1
        if self.updates % 2:
            return [critic_loss.item()]
        pi = self.actor(s).tanh()
        q = self.critics[0](torch.cat([s, pi], 1))
        inside = torch.sigmoid(self.alpha * (self.eps - self.f(s, pi)))
        actor_loss = -q.mean() / q.abs().mean().detach() - self.lam * inside.mean()
        self.actor_adam.zero_grad()
        actor_loss.backward()
        self.actor_adam.step()
        for net, target in (self.actor, self.actor_target), (self.critics, self.critic_targets):
            for new, old in zip(net.parameters(), target.parameters(), strict=True):
                old.data.copy_(0.005 * new.data + 0.995 * old.data)
        return [critic_loss.item(), actor_loss.item()]


def updates_per_second(path: str, updates: int) -> float:
    torch.set_num_threads(1)
    with h5py.File(path) as file:
        s, a, r, done = (
            file[key][()] for key in ("observations", "actions", "rewards", "terminals")
        )
    agent, rng, start = PlainOSC(s.shape[1], a.shape[1]), np.random.default_rng(0), 0.0
    for step in range(-20, updates):
        start = time.perf_counter() if step == 0 else start
        i = rng.integers(len(s) - 1, size=256)
        batch = s[i], a[i], r[i], s[i + 1], 1.0 - done[i]
        agent.update(*(torch.tensor(x, dtype=torch.float32) for x in batch))
    return updates / (time.perf_counter() - start)


if __name__ == "__main__":
    print(updates_per_second(sys.argv[1], int(sys.argv[2])))
