# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "torch>=2.11,<3", "numpy>=2", "gymnasium[mujoco]>=1.2,<2", "mujoco>=3.3,<4.3", "h5py>=3.11",
#   "minari[hdf5,hf]>=0.6,<0.7", "pillow", "tyro>=1,<2", "tensorboard>=2.18", "tqdm>=4.66",
# ]
# ///
"""CQL, Conservative Q-Learning: SAC whose critics push down unlogged actions (arXiv 2006.04779).

Each critic also minimises the gap between a soft maximum of Q over all actions and Q at the logged
one. So Q is low wherever the data is silent, and the actor needs no constraint. With --calibrate
it is Cal-QL (arXiv 2303.05479), which stops pushing below the return that the data really earned.

    python cql.py --env hopper-medium                                        # on D4RL

    python cql.py --env antmaze-umaze --calibrate --online-steps 1_000_000   # Cal-QL

    python cql.py --dataset my.hdf5                                          # your own logs

The settings are CORL's (arXiv 2210.07105). Departures: every critic has the stated depth, and
Cal-QL values the rest of a cut-off episode as if it paid the data's least reward for ever.
"""

# >>> imports, from osc.py
from __future__ import annotations

import copy
import ctypes
import difflib
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import itertools
import json
import math
import multiprocessing
import os
import platform
import re
import shlex
import signal
import socket
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import h5py
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Metrics = dict[str, Tensor]  # each [run, ...]; averaged per run when logged
Settings = dict[str, Any]
# <<< imports

ALGORITHM = "cql"


@dataclass
class Args:
    # >>> run-flags, from osc.py
    env: str | None = None  # a D4RL task, a Minari id, a Gymnasium id, or "grid"
    dataset: str | None = None  # an HDF5 file or a Minari id, in place of the task's own data
    holdout: int = 0  # leave every Nth episode for tools/evaluate.py; 10 if there is no simulator
    seed: int = 0  # the first seed
    num_seeds: int = 1  # seeds to train at once
    eval_every: int = 5_000  # updates between evaluations
    eval_episodes: int = 10  # episodes in each evaluation
    out: str | None = None  # the run folder; by default a new one under runs/
    resume: bool = False  # go on from the checkpoint in --out, if it has one
    save_every: float = 60.0  # seconds between checkpoints
    device: str = "auto"  # cpu, cuda or cuda:N; auto takes a GPU if there is one
    precision: Literal["auto", "bf16", "tf32", "fp32"] = "auto"  # of the hidden layers' products
    compile: bool = False  # faster updates after a slow start; needs a C++ compiler
    threads: int = 1  # CPU threads for training; more help only on an idle machine
    eval_workers: int | None = None  # evaluation processes; by default for a GPU or a maze
    batch_size: int = 256  # transitions in each update
    width: int = 256  # units in each hidden layer
    gamma: float = 0.99  # γ, the discount
    standardize: bool = True  # give states zero mean and unit variance
    reward_shift: float = 0.0  # added to every reward in training, never in scores
    reward_scale: float = 1.0  # multiplies the shifted reward, likewise
    # <<< run-flags

    steps: int = 1_000_000  # offline updates
    online_steps: int = 0  # steps of fine-tuning in the simulator, each followed by one update
    start_from: str | None = None  # an offline run to fine-tune; it supplies the offline settings
    calibrate: bool = False  # Cal-QL
    actor_lr: float = 3e-5  # the learning rate of the actor and of its temperature
    critic_lr: float = 3e-4  # the critics' learning rate
    tau: float = 0.005  # τ, how far the target critics move at each update
    critics: int = 2  # how many there are
    # >>> cql-flags
    critic_depth: int = 3  # their hidden layers
    weight: tuple[float, ...] = (10.0,)  # w, the weight of CQL's gap; several make a sweep
    target_gap: float | None = None  # if set, a Lagrange multiplier holds the gap near this
    floor: float | None = None  # the least that one row's gap counts for
    max_backup: bool = False  # bootstrap from the best of 10 next actions, not from one
    # <<< cql-flags


# >>> cql-presets
def cql_preset(data: Data) -> Settings:
    if not data.maze:
        span = float(np.ptp(data.returns)) if data.task == "hopper-medium" else 0
        return {"actor_lr": 3e-5, "reward_scale": 1000 / span if span else 1.0}
    settings = MAZE_PRESET | {"reward_shift": -0.5, "reward_scale": 10.0, "standardize": False}
    settings |= {"actor_lr": 1e-4, "critic_depth": 5, "weight": (5.0,), "target_gap": 0.8}
    return settings | {"floor": -200.0, "max_backup": True}


# <<< cql-presets


# >>> squash
def squash(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A draw from a tanh-squashed Gaussian, and its log-density."""
    u = mean + log_std.exp() * noise
    return u.tanh(), squashed_log_density(u, mean, log_std)


def squashed_log_density(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """At the action tanh(u)."""
    log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))
    return normal_log_density(u, mean, log_std) - log_slope.sum(dim=-1)


def mean_only(actor: MLP, i: int) -> Settings:
    """Run i's policy, tanh of the mean, from a network that gives the mean and then log σ."""
    *hidden, last = actor.saved(i)
    return {"layers": [*hidden, [x[: len(x) // 2].clone() for x in last]]}


def q_of_many(critic: MLP, state: Tensor, actions: Tensor, members: int) -> Tensor:
    """Q at several actions for each state: [run, batch, k, action] to [member, run, batch, k]."""
    states = state[:, :, None].expand(-1, -1, actions.shape[2], -1)
    q = q_values(critic, states.flatten(1, 2), actions.flatten(1, 2), members)
    return q.unflatten(2, actions.shape[1:3])


# <<< squash


# >>> sac
class SAC(nn.Module):
    """A stochastic actor, its temperature, and critics. A subclass gives the critics their loss.

    Tensors are [run, batch, ...]: a run is one seed at one setting, and nothing crosses that axis.
    """

    def __init__(self, run: Run, actor: MLP, critic: MLP) -> None:
        super().__init__()
        self.args, self.action_dim = run.args, run.action_dim
        self.actor, self.critic, self.critic_target = actor, critic, critic.target()
        self.log_alpha = nn.ParameterList([torch.zeros(len(run), 1, device=run.device)])
        self.actor_adam = Adam(actor, run.args.actor_lr)
        self.critic_adam = Adam(critic, run.args.critic_lr)
        self.alpha_adam = Adam(self.log_alpha, run.args.actor_lr)

    def policy(self, i: int) -> Settings:
        return mean_only(self.actor, i)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.actor(state).chunk(2, dim=-1)
        return mean, log_std.clamp(-5, 2)

    def improve(self, state: Tensor, draws: Draws) -> Metrics:
        """Step the actor, and the temperature toward an entropy of -1 for each dimension."""
        action, log_pi = squash(*self.gaussian(state), draws.normal("action", self.action_dim))
        q = q_values(self.critic, state, action, self.args.critics).amin(dim=0)
        alpha = self.log_alpha[0].detach().exp()
        self.actor_adam.minimize(loss := (alpha * log_pi - q).mean(dim=1))
        excess = log_pi.detach() - self.action_dim
        self.alpha_adam.minimize(-(self.log_alpha[0] * excess).mean(dim=1))
        return {"actor_loss": loss, "Q": q, "entropy": -log_pi, "temperature": alpha}

    def regularizer(self, batch: Batch, next_action: Tensor, draws: Draws) -> Tensor | float:
        """A further term of the critics' loss, for subclasses."""
        return 0.0


# <<< sac


# >>> cql
SAMPLES = 10  # actions from each of the three proposals


def conservative_gap(sampled: Tensor, log_p: Tensor, logged: Tensor, floor: float | None) -> Tensor:
    """Eq. 4, [critic, run]: a soft maximum of Q by importance sampling, less Q at the data.

    `sampled` is Q at actions that were drawn with log-densities `log_p`, along the last axis.
    """
    gap = (sampled - log_p).logsumexp(dim=-1) - logged
    return (gap if floor is None else gap.clamp(min=floor)).mean(dim=2)


class CQL(SAC):
    def __init__(self, run: Run) -> None:
        args, states, actions = run.args, run.state_dim, run.action_dim
        gain = 0.01 * math.sqrt(6 / (args.width + 2 * actions))  # Xavier's, times 0.01
        actor = MLP(run, "actor", [states, *[args.width] * 3, 2 * actions], last_init=gain)
        nn.init.zeros_(actor.layers[-1][1])
        actor.spread = nn.Parameter(run.tensor(np.array([1, -1])).repeat(len(run), 1, 1))
        sizes = [states + actions, *[args.width] * args.critic_depth, 1]
        super().__init__(
            run, actor, orthogonal(MLP(run, "critic", sizes, members=args.critics), 0.01)
        )
        self.weight = run.setting("weight")
        self.log_multiplier = nn.ParameterList([torch.ones(len(run), device=run.device)])
        self.multiplier_adam = Adam(self.log_multiplier, args.critic_lr)

    def gaussian(self, state: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.actor(state).chunk(2, dim=-1)
        slope, offset = self.actor.get_parameter("spread").chunk(2, dim=-1)
        return mean, (slope * raw + offset).clamp(-20, 2)

    def critic_loss(
        self, batch: Batch, draws: Draws, least: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The loss and the gaps. Cal-QL counts the policy's actions as worth `least` or more."""
        args, size = self.args, self.action_dim
        with torch.no_grad():
            now, then = (
                [x[:, :, None] for x in self.gaussian(s)] for s in (batch.state, batch.next_state)
            )
            backups = SAMPLES if args.max_backup else 1
            next_actions = squash(then[0], then[1], draws.normal("backup", backups, size))[0]
            next_q = q_of_many(self.critic_target, batch.next_state, next_actions, args.critics)
            target = batch.reward + args.gamma * batch.alive * next_q.amin(dim=0).amax(dim=2)
            noise = draws.normal("proposals", 3, SAMPLES, size).unbind(dim=2)
            own, log_own = squash(now[0], now[1], noise[0])
            later, log_later = squash(then[0], then[1], noise[1])
            uniform = (noise[2] / math.sqrt(2)).erf()
            log_p = torch.cat(
                [log_own, log_later, torch.full_like(log_own, -size * math.log(2))], 2
            )
        actions = torch.cat([batch.action[:, :, None], own, later, uniform], dim=2)
        q = q_of_many(self.critic, batch.state, actions, args.critics)
        logged, by_policy, by_chance = q.split([1, 2 * SAMPLES, SAMPLES], dim=3)
        by_policy = by_policy if least is None else by_policy.maximum(least[..., None])
        gap = conservative_gap(
            torch.cat([by_policy, by_chance], 3), log_p, logged[..., 0], args.floor
        )
        penalty = self.weight * gap
        if args.target_gap is not None:
            penalty = self.multiplier().detach() * self.weight * (gap - args.target_gap)
        loss = ((logged[..., 0] - target).square().mean(dim=2) + penalty).sum(dim=0)
        return loss + self.regularizer(batch, next_actions[:, :, 0], draws), gap.detach().mean(
            dim=0
        )

    def multiplier(self) -> Tensor:
        return self.log_multiplier[0].exp().clamp(max=1e6)

    def update(self, batch: Batch, draws: Draws, least: Tensor | None = None) -> Metrics:
        critic_loss, gap = self.critic_loss(batch, draws, least)  # before anything has moved
        metrics = self.improve(batch.state, draws)
        self.critic_adam.minimize(critic_loss)
        if self.args.target_gap is not None:
            self.multiplier_adam.minimize(
                self.multiplier() * self.weight * (self.args.target_gap - gap)
            )
        self.critic_target.follow(self.critic, self.args.tau)
        return metrics | {"critic_loss": critic_loss, "gap": gap}


# <<< cql


def earned(args: Args, data: Data) -> np.ndarray:
    """Each row's discounted return to go, in training's units: Cal-QL's lower bound on Q."""
    require(args.gamma < 1, "--calibrate needs --gamma below 1")
    reward, alive = (data.rewards + args.reward_shift) * args.reward_scale, data.table[:, -1]
    cut = np.diff(data.episode, append=-1) != 0
    reward += cut * alive * args.gamma * reward.min() / (1 - args.gamma)
    return to_go(reward, args.gamma * alive.astype(float) * ~cut)


def train(args: Args, data: Data) -> None:
    require(args.online_steps or not args.start_from, "--start-from needs --online-steps")
    run = Run(args, data)
    agent, bounds = CQL(run), run.tensor(earned(args, data)) if args.calibrate else None

    def offline_update(batch: Batch, draws: Draws) -> Metrics:
        return agent.update(batch, draws, None if bounds is None else bounds[batch.row])

    stages = [Stage("policy", args.steps, offline_update)]
    if args.online_steps:  # half of each batch is online, and the bound is off
        online = Explorer(run, lambda state, noise: squash(*agent.gaussian(state), noise)[0])
        odd = torch.arange(args.batch_size, device=run.device) % 2 == 1

        def sample(draws: Draws) -> Batch:
            own = online.offline + draws.integers("steps", draws.step() + 1)
            return online.batch(torch.where(odd, own, draws.integers("rows", online.offline)))

        stages += [Stage("online", args.online_steps, agent.update, act=online.act, sample=sample)]
    run.fit(agent, stages)


def preset(args: Args, data: Data) -> Settings:
    return cql_preset(data)


# ==================================================================================================
# The method ends here. What follows is support code, which the scripts share block by block.
# ==================================================================================================


# >>> stack, from osc.py
BLOCK = 50  # updates whose random numbers are drawn together; even, as TD3 alternates two kinds


def seed_of(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class MLP(nn.Module):
    """One network for each run and member: [member × run, batch, in] to [..., out]."""

    def __init__(
        self,
        run: Run,
        name: str,
        sizes: list[int],
        activation: Callable[[Tensor], Tensor] = torch.relu_,
        last_init: float | None = None,
        members: int = 1,
    ) -> None:
        super().__init__()
        self.activation, self.bf16 = activation, run.precision == "bf16"
        keys = [seed_of(seed, name, member) for member in range(members) for seed in run.seeds]
        generators = [torch.Generator().manual_seed(key) for key in keys]
        self.layers: list[list[Tensor]] = []
        for i, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            bound = last_init if last_init and i == len(sizes) - 2 else inputs**-0.5  # as nn.Linear
            self.layers.append([])
            for kind, rows in ("weight", inputs), ("bias", 1):
                start = torch.stack([torch.rand(rows, outputs, generator=g) for g in generators])
                parameter = nn.Parameter(((2 * start - 1) * bound).to(run.device))
                self.register_parameter(f"{kind}{i}", parameter)
                self.layers[i].append(parameter)

    def forward(self, x: Tensor, masks: Tensor | None = None) -> Tensor:
        last, count = len(self.layers) - 1, x.shape[0]
        for i, (weight, bias) in enumerate(self.layers):
            if count < weight.shape[0]:  # only the first members are asked for
                weight, bias = weight[:count], bias[:count]
            if self.bf16 and 0 < i < last:  # bf16 has 8 bits: too few for raw states, or for Q
                x = torch.bmm(x.bfloat16(), weight.bfloat16()).float().add_(bias)
            elif weight.shape[2] == 1:  # one output is cheaper without a matrix routine
                x = (x * weight.mT).sum(dim=2, keepdim=True).add_(bias)
            else:
                x = torch.bmm(x, weight).add_(bias)
            if i < last:
                x = self.activation(x if masks is None else x.mul_(masks[i]))
        return x

    def saved(self, i: int) -> list[list[Tensor]]:
        """One network's weights and biases, copied to the CPU as nn.Linear lays them out."""
        layers = [(weight[i].mT, bias[i, 0]) for weight, bias in self.layers]
        return [[x.detach().cpu().contiguous().clone() for x in layer] for layer in layers]

    def target(self) -> MLP:
        return copy.deepcopy(self).requires_grad_(False)

    @torch.no_grad()
    def follow(self, net: MLP, tau: float) -> None:
        mine, theirs = itertools.chain(*self.layers), itertools.chain(*net.layers)
        torch._foreach_lerp_(list(mine), list(theirs), tau)


def q_values(critic: MLP, state: Tensor, action: Tensor, members: int) -> Tensor:
    """Q from the critic's first members, [member, run, batch]."""
    pair = torch.cat([state, action], dim=-1)
    return critic(torch.cat([pair] * members)).view(members, *state.shape[:2])


def layer_norm_relu(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:]).relu_()


class Adam(nn.Module):
    """PyTorch's fused Adam with its state in buffers, so that it is saved with the networks."""

    def __init__(self, net: nn.Module, lr: float) -> None:
        super().__init__()
        self.lr, self.params = lr, list[Tensor](net.parameters())
        self.means = [torch.zeros_like(p) for p in self.params]
        self.squares = [torch.zeros_like(p) for p in self.params]
        self.counts = [p.new_zeros(()) for p in self.params]
        for i, tensor in enumerate(self.means + self.squares + self.counts):
            self.register_buffer(str(i), tensor)

    def minimize(self, loss: Tensor, lr_factor: Tensor | float = 1.0) -> None:
        """One step. Summing the runs' losses leaves each the gradient that it would have alone."""
        self.step(torch.autograd.grad(loss.sum(), self.params), lr_factor)

    @torch.no_grad()
    def step(self, grads: Sequence[Tensor], lr_factor: Tensor | float) -> None:
        torch._foreach_add_(self.counts, 1)
        torch._fused_adam_(
            self.params, [grad.contiguous() for grad in grads], self.means, self.squares, [],
            self.counts, lr=self.lr * lr_factor, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0,
            amsgrad=False, maximize=False,
        )  # fmt: skip


def unfused_adam(*lists: list[Tensor], lr: Any, beta1: float, beta2: float, **kw: Any) -> None:
    """What `torch._fused_adam_` does, for the compiler, which can't take that operator."""
    for weight, grad, mean, square, count in zip(*lists[:4], lists[5], strict=True):
        spread = (square.lerp_(grad * grad, 1 - beta2) / (1 - beta2**count)).sqrt() + kw["eps"]
        weight.sub_(lr / (1 - beta1**count) * mean.lerp_(grad, 1 - beta1) / spread)


def cosine(progress: Tensor) -> Tensor:
    return (1 + torch.cos(math.pi * progress)) / 2


class Draws:
    """One update's random numbers, each [run, batch, ...], drawn BLOCK updates at a time.

    A draw depends only on the seed, the stage, its name and the step. So it is the same whichever
    runs train beside it and wherever training was stopped. Tables are refilled in place, where a
    CUDA graph finds them.
    """

    def __init__(self, run: Run, stage: str, batch_size: int) -> None:
        self.seeds, self.stage, self.shape = run.seeds, stage, (BLOCK, batch_size)
        self.generator, self.block, self.slot = torch.Generator(run.device), 0, 0
        self.steps = torch.arange(BLOCK, device=run.device)
        self.cursor: Tensor | None = None  # stands for the slot while an update is traced
        self.tables: dict[str, tuple[Tensor, Callable[..., Tensor]]] = {}

    def at(self, step: int) -> Draws:
        block, self.slot = divmod(step, BLOCK)
        if block != self.block:
            self.steps += (block - self.block) * BLOCK
            self.block = block
            for name in self.tables:
                self.fill(name)
        return self

    def fill(self, name: str) -> None:
        table, draw = self.tables[name]
        for row, seed in zip(table, self.seeds, strict=True):
            key = seed_of(seed, self.stage, name, self.block)
            draw(row, generator=self.generator.manual_seed(key))

    def table(self, name: str, draw: Callable[..., Tensor], *shape: int, dtype: Any) -> Tensor:
        if name not in self.tables:
            self.tables[name] = self.steps.new_empty(len(self.seeds), *shape, dtype=dtype), draw
            self.fill(name)
        return self.tables[name][0]

    def now(self, table: Tensor) -> Tensor:
        return table[:, self.slot] if self.cursor is None else table[:, self.cursor][:, 0]

    def step(self) -> Tensor:
        return self.now(self.steps[None])[0]

    def normal(self, name: str, *shape: int) -> Tensor:
        table = self.table(name, Tensor.normal_, *self.shape, *shape, dtype=torch.float32)
        return self.now(table)

    def integers(self, name: str, high: Tensor | int, *shape: int) -> Tensor:
        table = self.table(name, Tensor.random_, *self.shape, *shape, dtype=torch.int64)
        return self.now(table) % high

    def dropout(self, name: str, p: float, width: int, layers: int = 2) -> Tensor | None:
        """Masks for the hidden layers, [layer, run, batch, width].

        Each row is a random window on one long mask: the same law for a tenth of the cost.
        """
        if p == 0:
            return None

        def draw(row: Tensor, generator: torch.Generator) -> Tensor:
            return row.bernoulli_(1 - p, generator=generator).div_(1 - p)

        long = self.table(name, draw, 2**14 + width, dtype=torch.float32)
        first = torch.arange(0, long.numel(), long.shape[1], device=long.device)[:, None]
        start = self.integers(f"{name}_start", 2**14, layers).permute(2, 0, 1) + first
        return nn.functional.embedding(start, long.view(-1).unfold(0, width, 1))


class Stage(NamedTuple):
    """A number of updates of one kind. Those named "policy" and "online" are evaluated."""

    name: str
    steps: int
    update: Callable[[Batch, Draws], Metrics]  # tensors only, so that a CUDA graph can replay it
    batch_size: int | None = None  # by default --batch-size
    before: Callable[[], None] | None = None  # called once, ahead of the first update
    act: Callable[[int], None] | None = None  # called ahead of every update
    sample: Callable[[Draws], Batch] | None = None  # by default from the offline data
    capture: bool = True  # False for an update that can be neither replayed nor compiled


class Stepper:
    """Makes a stage's updates: directly on a CPU, and by replaying graphs on CUDA."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self.stage, self.sample, self.device = stage, stage.sample or run.sample, run.device
        self.draws = Draws(run, stage.name, stage.batch_size or run.args.batch_size)
        self.graphs: list[tuple[torch.cuda.CUDAGraph, Metrics]] = []
        self.metrics: Metrics = {}
        self.args, self.compiled = run.args, list[Callable[[Tensor], Metrics]]()
        self.cursors = [torch.tensor([slot], device=run.device) for slot in range(BLOCK)]

    def update(self, draws: Draws) -> Metrics:
        if self.compiled:
            with torch.no_grad():  # the backward passes are part of the trace
                return self.compiled[draws.slot % len(self.compiled)](self.cursors[draws.slot])
        metrics = self.stage.update(self.sample(draws), draws)
        return {name: value.detach() for name, value in metrics.items()}

    def compile(self) -> None:
        """Trace an even and an odd update whole, from sampling to Adam, and fuse their kernels."""
        from torch.fx.experimental.proxy_tensor import make_fx

        def update(cursor: Tensor) -> Metrics:
            self.draws.cursor = cursor
            return self.update(self.draws)

        adam, traces = torch.ops.aten._fused_adam_, {}
        trace = make_fx(update, dict.fromkeys([adam.default, adam.tensor_lr], unfused_adam))
        for step in range(2):
            graph = trace(self.cursors[self.draws.at(step).slot])
            traces[graph.code] = graph  # the two may be the same
        self.compiled = [torch.compile(graph, fullgraph=True) for graph in traces.values()]
        try:
            for step in range(2):
                self(step)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            raise InputError(f"--compile failed: {error.inner_exception}") from None

    def __call__(self, step: int) -> None:
        draws = self.draws.at(step)
        if self.graphs:
            graph, metrics = self.graphs[draws.slot]
            graph.replay()
        else:
            metrics = self.update(draws)
        self.metrics = self.metrics | metrics if draws.slot else metrics  # graphs share memory

    def rehearse(self) -> float:
        """Warm up, capture and time the update, in seconds. The caller puts the weights back."""
        for step in range(2):
            self(step)
        if self.args.compile and self.stage.capture:
            self.compile()
        if self.device.type == "cuda" and self.stage.capture:
            pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
            for step in range(BLOCK):
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, stream):
                    self.graphs.append((graph, self.update(self.draws.at(step))))
        start, count = time.perf_counter(), BLOCK if self.graphs else 6
        for step in range(count):
            self(step)
        next(iter(self.metrics.values())).cpu()  # waits for the device
        return (time.perf_counter() - start) / count


def prepare_machine(args: Args) -> tuple[torch.device, str]:
    """Pick the device and the precision, and set PyTorch up for them."""
    gpus = torch.cuda.device_count()
    name = args.device if args.device != "auto" else "cuda" if gpus else "cpu"
    known = ["cpu", *["cuda"][:gpus], *(f"cuda:{i}" for i in range(gpus))]
    require(name in known, f"--device {name} is not on this machine, which has {', '.join(known)}")
    torch.set_num_threads(args.threads)
    if name != "cpu":
        torch.cuda.set_stream(torch.cuda.Stream(name))  # graphs can't use the default stream
        precision = "tf32" if args.precision == "auto" else args.precision
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"  # the switch that compile reads
        return torch.device(name), precision
    require(args.precision != "tf32", "--precision tf32 needs a GPU")
    if platform.libc_ver()[0] == "glibc":  # else it gives back, and refaults, each update's memory
        ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD
    # Allowing bf16 sends fp32 products to oneDNN, which on AMD is twice as fast as the default.
    # Keep that route only where it still computes in full precision.
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    matmul.fp32_precision, probe = "bf16", torch.full((2, 256, 256), 1 + 2**-12)
    if not torch.equal(probe @ torch.eye(256).repeat(2, 1, 1), probe):
        matmul.fp32_precision = "ieee"
    best = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    return torch.device("cpu"), best if args.precision == "auto" else args.precision


# <<< stack


# >>> orthogonal, from iql.py
@torch.no_grad()
def orthogonal(net: MLP, last_gain: float = math.sqrt(2)) -> MLP:
    """Make a new network's weights orthogonal, with a gain of √2, and its biases zero."""
    for i, (weight, bias) in enumerate(net.layers, 1):
        left, _, right = torch.linalg.svd(weight.cpu().double(), full_matrices=False)
        weight.copy_(left @ right * (last_gain if i == len(net.layers) else math.sqrt(2)))
        bias.zero_()
    return net


# <<< orthogonal


# >>> normal, from iql.py
def normal_log_density(x: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Of a diagonal Gaussian, summed over the last axis."""
    squares = ((x - mean) * (-log_std).exp()).square()
    return -(squares / 2 + log_std + math.log(2 * math.pi) / 2).sum(dim=-1)


# <<< normal


# >>> to-go, from dt.py
def to_go(reward: np.ndarray, carry: np.ndarray) -> np.ndarray:
    """G[i] = reward[i] + carry[i] G[i + 1]; the last carry is 0. Each pass doubles the reach."""
    total, carry, reach = reward.astype(np.float64), carry.astype(np.float64), 1
    while carry.any():
        total[:-reach] += carry[:-reach] * total[reach:]
        carry[:-reach] = carry[:-reach] * carry[reach:]
        reach *= 2
    return total


# <<< to-go


# >>> data, from osc.py
D4RL_SHA256 = {  # how each v2 file's hash begins
    "hopper-random": "63103ef7059db4c0", "hopper-medium": "5bdf1bc4a713c829",
    "hopper-medium-replay": "e121c5f7c9857a30", "hopper-medium-expert": "9d51ad87f8c905be",
    "hopper-expert": "01aa219a5f8eea5e", "halfcheetah-random": "25407aef85b5d16c",
    "halfcheetah-medium": "41324e8487a9556d", "halfcheetah-medium-replay": "48d494a4770c11f4",
    "halfcheetah-medium-expert": "015db75dae5bbe8e", "halfcheetah-expert": "d9fe53bb994eb1e2",
    "walker2d-random": "4e863bb6090cf4a4", "walker2d-medium": "cf00f43add04c17f",
    "walker2d-medium-replay": "e75de96a4f77acf7", "walker2d-medium-expert": "6b8d7f868c45bbae",
    "walker2d-expert": "2985dc3d436a8baa", "antmaze-umaze": "5ef15257771c50ef",
    "antmaze-umaze-diverse": "c771dd63963cd7d9", "antmaze-medium-play": "c9fec1c1daad97c7",
    "antmaze-medium-diverse": "ad9dcbac05d1f874", "antmaze-large-play": "6d353df245782992",
    "antmaze-large-diverse": "84f775eb7956ea9c",
}  # fmt: skip
D4RL_HOSTS = [
    os.environ.get("HF_ENDPOINT", "https://huggingface.co") + "/datasets/imone/D4RL/resolve/main",
    "http://rail.eecs.berkeley.edu/datasets/offline_rl/{folder}",
]
REFERENCE_RETURNS = {  # D4RL's scores of 0 and 100
    "hopper": (-20.272305, 3234.3),
    "halfcheetah": (-280.178953, 12135.0),
    "walker2d": (1.629008, 4592.3),
    "antmaze": (0.0, 1.0),
}
MAZE_PRESET: Settings = {"reward_shift": -1.0, "eval_every": 50_000, "eval_episodes": 100}
MAX_VALUES = 2**32  # in one array of a dataset: 16 GiB as float32
SHORT_LOG = 5_000  # transitions, below which a policy is not to be trusted without a simulator
Arrays = dict[str, np.ndarray]


class InputError(ValueError):
    """Something that the user can put right, shown without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


class Batch(NamedTuple):
    state: Tensor  # [run, batch, state], standardised if asked for
    action: Tensor  # [run, batch, action], in [-1, 1]
    reward: Tensor  # [run, batch]
    next_state: Tensor
    alive: Tensor  # [run, batch]: 0 after a terminal, but 1 after a time limit
    row: Tensor  # [run, batch]: where in the table the transition ends


@dataclass
class Data:
    name: str
    kind: str  # D4RL, Minari, stand-in or other
    sha256: str
    env: str | None  # the name of the simulator, if there is one
    task: str | None  # the D4RL task whose presets apply
    maze: bool
    table: np.ndarray  # a row for each transition, laid out as Batch, in the data's own units
    episode: np.ndarray  # the number of each row's episode
    returns: np.ndarray  # of each episode, but for an unfinished last one
    low: np.ndarray  # the bounds of the actions
    high: np.ndarray
    reference: Sequence[float] | None  # the returns that score 0 and 100

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def states(self) -> np.ndarray:
        return self.table[:, : (self.table.shape[1] - len(self.low) - 2) // 2]

    @property
    def actions(self) -> np.ndarray:
        return self.table[:, self.states.shape[1] :][:, : len(self.low)]

    @property
    def rewards(self) -> np.ndarray:
        return self.table[:, self.states.shape[1] + len(self.low)].astype(np.float64)

    def reward_size(self, shift: float) -> float:
        return float(np.abs(self.rewards + shift).mean()) or 1.0

    def held_out(self, nth: int) -> np.ndarray:
        """Whether each row lies in an nth episode."""
        return self.episode % nth == nth - 1 if nth else np.zeros(len(self.table), bool)

    def without_every(self, nth: int) -> Data:
        kept = ~self.held_out(nth) if nth else slice(None)
        return replace(self, table=self.table[kept], episode=self.episode[kept])

    def score(self, value: float | None) -> float | None:
        if value is None or self.reference is None:
            return None
        return 100 * (value - self.reference[0]) / (self.reference[1] - self.reference[0])


def d4rl_task(name: str | None) -> str | None:
    return task if (task := (name or "").removesuffix("-v2")) in D4RL_SHA256 else None


def fetch_d4rl(task: str) -> Path:
    """The task's file, from where the d4rl package keeps it; downloaded if it is not there."""
    robot, quality = task.split("-", 1)
    folder, name = "gym_mujoco_v2", f"{robot}_{quality.replace('-', '_')}-v2.hdf5"
    if robot == "antmaze":
        maze = {"umaze": "u", "medium": "big", "large": "hardest"}[quality.split("-")[0]]
        varied = f"multistart_{quality != 'umaze'}_multigoal_{'diverse' in quality}"
        folder, name = "ant_maze_v2", f"Ant_maze_{maze}-maze_noisy_{varied}_sparse_fixed.hdf5"
    path = Path(os.environ.get("D4RL_DATASET_DIR", "~/.d4rl/datasets")).expanduser() / name
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    failures, timeout = "", socket.getdefaulttimeout()
    for host in D4RL_HOSTS:
        url = f"{host.format(folder=folder)}/{name}"
        print(f"downloading {url}")
        try:
            socket.setdefaulttimeout(5)
            torch.hub.download_url_to_file(url, str(path), hash_prefix=D4RL_SHA256[task])
            return path
        except (OSError, RuntimeError, HTTPException) as error:
            failures += f"\n  {url}: {error}"
        finally:
            socket.setdefaulttimeout(timeout)
    raise InputError(
        f"could not download {name}:{failures}\nPut the file in {path.parent}, or pass it with "
        f"--dataset. These need no network: `make demo`, and `python {sys.argv[0]} --env grid`."
    )


def read_hdf5(path: Path) -> tuple[Arrays, Settings]:
    """The arrays of a file in D4RL's flat layout, and what it says of itself."""
    require(path.is_file(), f"there is no file {path}")
    keys = ["observations", "actions", "rewards", "next_observations"]
    keys += ["terminals", "timeouts", "episode_terminals"]
    try:
        with h5py.File(path) as file:
            found = {key: file[key] for key in keys if isinstance(file.get(key), h5py.Dataset)}
            for key in keys[:3]:
                require(key in found, f"{path} has no `{key}` array; it has {', '.join(file)}")
            if len(found.keys() & keys[4:]) < 2:  # flags under another name would go unseen
                for key in file.keys() - keys:
                    flag = re.search("done|term|trunc|time.?out", key.lower())
                    require(not flag, f"{path}: rename `{key}` to `terminals` or `timeouts`")
            for key, array in found.items():
                require((array.size or 0) <= MAX_VALUES, f"`{key}` has over {MAX_VALUES:,} values")
            arrays = {key: np.asarray(array[()]) for key, array in found.items()}
            about = dict(file.attrs)
    except OSError as error:
        raise InputError(f"{path} is cut off, or is not an HDF5 file: {error}") from None
    with path.open("rb") as stream:
        sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
    name, kind = (about["stand_in"], "stand-in") if "stand_in" in about else (path.name, "other")
    for task, start in D4RL_SHA256.items():
        if sha256.startswith(start):
            name, kind = f"{task}-v2", "D4RL"
    references = {key: value for key, value in about.items() if key.startswith("ref_")}
    return check_arrays(arrays), references | {"name": str(name), "kind": kind, "sha256": sha256}


def is_minari(name: str) -> bool:
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    shaped = re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name) and name not in gym.registry
    return bool(shaped and ("/" in name or (root / name).is_dir()))


def open_minari(name: str, simulate: bool) -> Any:
    """A Minari dataset. Its metadata names code to call, so only known simulators are let by."""
    import huggingface_hub
    import minari

    path = minari.storage.get_dataset_path(name) / "data"
    try:
        if not path.exists():
            print(f"downloading {name} to {path.parent}")
            if "MINARI_REMOTE" not in os.environ:  # with no network, minari retries for 23 s
                huggingface_hub.get_session().head(huggingface_hub.constants.ENDPOINT, timeout=5)
            minari.download_dataset(name)
        about = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(path)
        if simulate or not {"observation_space", "action_space"} <= about.keys():
            for spec in [
                json.loads(about[k]) for k in ("env_spec", "eval_env_spec") if about.get(k)
            ]:
                check_entry_points(spec)
        return minari.load_dataset(name)
    except Exception as error:  # minari passes on whatever its hosts and readers raise
        raise InputError(f"can't load the Minari dataset {name} at {path}: {error}") from None


def check_entry_points(spec: Settings) -> None:
    if str(spec["entry_point"]).startswith("gymnasium_robotics."):
        require(import_robotics(), "its simulator needs `pip install gymnasium-robotics`")
    homes = ("gymnasium.envs.", "gymnasium_robotics.envs.")
    known = {s.entry_point for s in gym.registry.values() if str(s.entry_point).startswith(homes)}
    for name in "ClipAction", "RescaleAction", "FlattenObservation", "RecordEpisodeStatistics":
        known.add(f"{getattr(gym.wrappers, name).__module__}:{name}")
    for part in [spec, *spec.get("additional_wrappers", [])]:
        problem = f"its metadata asks to run {part['entry_point']!r}. Pass the id to --dataset"
        require(part["entry_point"] in known, f"{problem}, and a simulator you trust to --env")


def read_minari(name: str, simulate: bool) -> tuple[Arrays, Settings]:
    dataset = open_minari(name, simulate)
    space, episodes, digest = dataset.action_space, [], hashlib.sha256()
    require(isinstance(space, gym.spaces.Box), f"{name} has discrete or nested actions, {space}")
    values = dataset.total_steps * gym.spaces.flatdim(dataset.observation_space)
    require(0 < values <= MAX_VALUES, f"{name} is empty, or has over {MAX_VALUES:,} values")
    try:
        for episode in dataset.iterate_episodes():
            states, last = flatten(episode.observations), len(episode.rewards) - 1
            arrays = {"observations": states[:-1], "next_observations": states[1:]}
            arrays |= {"actions": episode.actions, "rewards": episode.rewards}
            arrays |= {"terminals": episode.terminations, "timeouts": np.arange(last + 1) == last}
            episodes.append(check_arrays(arrays, f"episode {episode.id}: "))
            digest.update(b"".join(array.tobytes() for array in episodes[-1].values()))
    except (OSError, KeyError) as error:
        raise InputError(f"{name} is cut off or damaged: {error}") from None
    arrays = {key: np.concatenate([episode[key] for episode in episodes]) for key in episodes[0]}
    identity = {"name": name, "kind": "Minari", "sha256": digest.hexdigest()}
    return arrays, dataset.storage.metadata | identity


def flatten(observation: Any) -> np.ndarray:
    """An observation, or a batch, as an array. A dict's parts are joined in their keys' order."""
    if not isinstance(observation, dict):
        return np.asarray(observation)
    parts = [flatten(observation[key]) for key in sorted(observation)]
    rank = max(1, *(part.ndim for part in parts))
    return np.concatenate([part if part.ndim == rank else part[..., None] for part in parts], -1)


def check_arrays(arrays: Arrays, where: str = "") -> Arrays:
    """The arrays as finite float32 [row, column], or an error that points at the fault."""
    rows = len(np.atleast_1d(arrays["observations"]))
    require(rows, f"{where}the data has no rows")
    for key, array in arrays.items():
        field = f"{where}`{key}`"
        require(array.dtype.kind in "biuf", f"{field} holds {array.dtype}, not numbers")
        require(array.ndim in (1, 2), f"{field} has shape {array.shape}; images are not supported")
        require(len(array) == rows, f"{field} has {len(array)} rows, but `observations` has {rows}")
        require(array.size, f"{field} has no columns")
        continuous = key != "actions" or array.dtype.kind == "f"
        require(continuous, f"{field} holds integers; discrete actions are not supported")
        with np.errstate(over="ignore"):
            arrays[key] = cast = array.reshape(rows, -1).astype(np.float32, copy=False)
        flag = key in ("terminals", "timeouts", "episode_terminals")
        good, wanted = (np.isin(cast, (0, 1)), "0 or 1") if flag else (np.isfinite(cast), "finite")
        if not good.all():
            row, column = np.unravel_index(good.argmin(), good.shape)
            place = f"{array.reshape(rows, -1)[row, column]} at row {row}, column {column}"
            raise InputError(f"{field} has {place}; it must be {wanted} as a float32")
        like = arrays["observations"] if key == "next_observations" else cast
        width = 1 if flag or key == "rewards" else like.shape[1]
        require(cast.shape[1] == width, f"{field} has {cast.shape[1]} columns, not {width}")
    return arrays


def transitions(arrays: Arrays, walks_on: bool = False) -> tuple[np.ndarray, ...]:
    """The table of transitions, the episode of each, and the episodes' returns.

    In D4RL's mazes the ant `walks_on` after a terminal, and an episode's return is its success.
    """
    state, action, reward = arrays["observations"], arrays["actions"], arrays["rewards"]
    recorded, unset = arrays.get("next_observations"), np.zeros_like(reward)
    terminal = arrays.get("terminals", unset)[:, 0] > 0
    cut = (arrays.get("timeouts", unset) + arrays.get("episode_terminals", unset))[:, 0] > 0
    if recorded is not None and not arrays.keys() & {"timeouts", "episode_terminals"}:
        cut[:-1] = (recorded[:-1] != state[1:]).any(axis=1)
    by_flag = walks_on or "episode_terminals" in arrays
    ends = np.flatnonzero(cut if by_flag else cut | terminal) + 1
    ends = ends if len(ends) else np.array([len(state)])  # else an unfinished tail is left out
    total = np.maximum if walks_on else np.add
    returns = total.reduceat(reward[: ends[-1], 0].astype(np.float64), np.r_[0, ends[:-1]])
    cut[-1] = True  # without a recorded next state, a row is of use only if it needs none
    kept = np.arange(len(state)) if recorded is not None else np.flatnonzero(terminal | ~cut)
    require(len(kept), "the data has no transitions: every episode is cut off after one row")
    table = np.empty((len(kept), 2 * state.shape[1] + action.shape[1] + 2), np.float32)
    for start in range(0, len(kept), 4096):  # in pieces, so as not to need a second copy
        i = kept[start : start + 4096]
        following = state[i + ~terminal[i]] if recorded is None else recorded[i]
        parts = [state[i], action[i], reward[i], following, ~terminal[i, None]]
        np.concatenate(parts, axis=1, out=table[start : start + 4096])
    return table, ends.searchsorted(kept, side="right"), returns


def action_bounds(arrays: Arrays, space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The declared bounds where they are finite, else the data's range. Clips the actions."""
    action = arrays["actions"]
    least, most = action.min(axis=0), action.max(axis=0)
    infinite = np.full(len(least), np.inf)
    low, high = (space.low, space.high) if space else (-infinite, infinite)
    require(low.shape == least.shape, f"`actions` has {len(least)} columns; the task has {space}")
    declared = np.isfinite(low).all() and np.isfinite(high).all()
    low, high = np.where(np.isfinite(low), low, least), np.where(np.isfinite(high), high, most)
    if not declared:
        print(f"note: action bounds taken from the data's range: {low} to {high}")
    if (excess := max((low - least).max(), (most - high).max())) > 0:
        count = np.count_nonzero((action < low) | (action > high))
        print(f"note: clipped {count:,} action values that pass the bounds, by up to {excess:.3g}")
        arrays["actions"] = action.clip(low, high)
    return low.astype(np.float32), high.astype(np.float32)


def load_data(env: str | None, dataset: str | None) -> Data:
    """The data that --env and --dataset ask for, checked against the simulator if there is one."""
    require(env or dataset, "give --env (such as hopper-medium, or grid), --dataset, or both")
    task, source = d4rl_task(env), dataset or env or ""
    if is_minari(source) and not Path(source).is_file():
        arrays, about = read_minari(source, simulate=not dataset)
        env = env if dataset or about.get("env_spec") else None
    elif dataset:
        arrays, about = read_hdf5(Path(dataset).expanduser())
    elif task:
        arrays, about = read_hdf5(path := fetch_d4rl(task))
        genuine = (about["kind"], about["name"]) == ("D4RL", f"{task}-v2")
        hint = "Delete it to download it again, or pass it with --dataset to use it as it is"
        require(genuine, f"{path} does not have the hash of D4RL's {task}-v2. {hint}")
    else:
        make_env(source)
        raise InputError(f"{env} is a simulator with no data of its own; add --dataset")
    space, width = about.get("action_space"), arrays["observations"].shape[1]
    if env:
        simulator = make_env(env)
        space, shape = simulator.action_space, flatten(simulator.reset(seed=0)[0]).shape
        require(shape == (width,), f"`observations` has {width} columns, but {env} gives {shape}")
    low, high = action_bounds(arrays, space)
    if np.ptp(arrays["rewards"]) == 0:
        print("note: every reward in the data is the same")
    name, kind, sha256 = about["name"], about["kind"], about["sha256"]
    env, task = task or env, d4rl_task(name) if kind == "D4RL" else task
    robot = (task or "").split("-")[0]
    table, episode, returns = transitions(arrays, walks_on=robot == "antmaze")
    reference = REFERENCE_RETURNS.get(robot)
    if not reference and {"ref_min_score", "ref_max_score"} <= about.keys():
        reference = float(about["ref_min_score"]), float(about["ref_max_score"])
        require(0 < reference[1] - reference[0] < math.inf, f"bad reference returns: {reference}")
    maze = robot == "antmaze" or name.startswith("D4RL/antmaze/")
    return Data(name, kind, sha256, env, task, maze, table, episode, returns, low, high, reference)


def moments(states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean and 1/std, in float64. A constant column gets 0, so it is ignored."""
    mean = states.mean(axis=0, dtype=np.float64)
    pieces = np.array_split(states, 1 + len(states) // 4096)
    std = np.sqrt(sum(np.square(piece - mean).sum(axis=0) for piece in pieces) / len(states))
    constant = std <= 1e-7 * np.abs(mean) + 1e-30  # no more than float32's rounding
    return mean, 1 / np.where(constant, np.inf, std)


# <<< data


# >>> simulators, from osc.py
MAZES = {  # wall #, start R, goal G; g is a goal only while data is collected
    "umaze": "##### #R..# ###.# #G..# #####",
    "medium": "######## #R.##..# #..#..g# ##...### #..#...# #g#..#.# #...#gG# ########",
    "large": "############ #R...#g....# #.##.#.#.#.# #....g.#..g# #.####.###.# #.g#.#.....# "
    "##.#.#.#.### #..#g.g#.G.# ############",
}


def maze_cells(maze: str, marks: str) -> np.ndarray:
    """The x, y of the cells that bear one of the marks. Cells are 4 m wide and R is the origin."""
    rows, columns = np.isin([list(row) for row in MAZES[maze].split()], list(marks)).nonzero()
    return 4.0 * (np.stack([columns, rows], axis=1) - 1)


def restore_d4rl_physics(model: Any, spec: Any) -> None:
    """Undo two changes made to MuJoCo since D4RL was recorded, in a model compiled from `spec`."""
    import mujoco

    for geom, compiled in zip(spec.geoms, map(model.geom, itertools.count()), strict=False):
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:  # it weighed as a cylinder r longer
            radius, half_length, _ = compiled.size
            geom.type, geom.fromto[0] = mujoco.mjtGeom.mjGEOM_CYLINDER, np.nan
            geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
            geom.pos, geom.quat = compiled.pos, compiled.quat
            geom.size = radius, half_length + radius / 2, 0
    legacy = spec.compile()
    for field in "body_mass", "body_inertia", "body_ipos", "body_iquat":
        getattr(model, field)[:] = getattr(legacy, field)
    model.geom_margin[model.geom_bodyid == 0] = 0  # margins now add up; the larger used to count
    mujoco.mj_setConst(model, mujoco.MjData(model))


class AntMaze(gym.Env):
    """The environment in which D4RL's antmaze-v2 tasks are scored."""

    def __init__(self, maze: str) -> None:
        import mujoco

        xml = Path(gym.__file__).parent / "envs/mujoco/assets/ant.xml"
        spec = mujoco.MjSpec.from_file(str(xml))
        spec.option.timestep = 0.02
        for x, y in maze_cells(maze, "#"):
            box = mujoco.mjtGeom.mjGEOM_BOX
            spec.worldbody.add_geom(type=box, pos=(x, y, 1), size=(2, 2, 1), conaffinity=1)
        self.model = spec.compile()
        self.model.geom_solimp[:, :3], self.model.actuator_gear[:, 0] = (0.8, 0.8, 0.01), 30
        restore_d4rl_physics(self.model, spec)
        self.mujoco, self.data, self.maze = mujoco, mujoco.MjData(self.model), maze
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (29,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (8,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Settings]:
        super().reset(seed=seed)
        rng, data = self.np_random, self.data
        self.mujoco.mj_resetData(self.model, data)
        data.qpos += rng.uniform(-0.1, 0.1, 15)
        data.qpos[3:7] /= np.linalg.norm(data.qpos[3:7])
        data.qvel = 0.1 * rng.standard_normal(14)
        self.goal = maze_cells(self.maze, "G")[0] + rng.uniform(0, 1, 2) + rng.uniform(0, 0.5, 2)
        return np.concatenate([data.qpos, data.qvel]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Settings]:
        self.data.ctrl = np.clip(action, -1, 1)
        self.mujoco.mj_step(self.model, self.data, 5)
        success = math.dist(self.data.qpos[:2], self.goal) <= 0.5
        state = np.concatenate([self.data.qpos, self.data.qvel])
        return state, float(success), success, False, {"success": success}


def import_robotics() -> bool:
    found = importlib.util.find_spec("gymnasium_robotics")
    return bool(found and importlib.import_module("gymnasium_robotics"))  # registers its tasks


def make_env(name: str) -> gym.Env:
    """The simulator for a D4RL task, a Minari id or a Gymnasium id."""
    env: Any
    robot, _, quality = (d4rl_task(name) or "").partition("-")
    if robot == "antmaze":
        maze = quality.split("-")[0]
        return gym.wrappers.TimeLimit(AntMaze(maze), 700 if maze == "umaze" else 1000)
    if robot:
        import mujoco

        v4 = {"hopper": "Hopper-v4", "halfcheetah": "HalfCheetah-v4", "walker2d": "Walker2d-v4"}
        handler = mujoco.get_mju_user_warning()
        with warnings.catch_warnings(action="ignore"):  # v4 is "out of date", but v5 is not D4RL's
            mujoco.set_mju_user_warning(warnings.warn)
            env = gym.make(gym.spec(v4[robot]), disable_env_checker=True)
            body = env.unwrapped
            restore_d4rl_physics(body.model, mujoco.MjSpec.from_file(body.fullpath))
        mujoco.set_mju_user_warning(handler)
        return env
    dataset = open_minari(name, simulate=True) if is_minari(name) else None
    if not dataset and name not in gym.registry and re.fullmatch(r"[^:]+-v\d+", name):
        import_robotics()
    if not dataset and name not in gym.registry and ":" not in name:
        near = difflib.get_close_matches(name.removesuffix("-v2"), ["grid", *D4RL_SHA256], 1)
        near = difflib.get_close_matches(name, [*near, *gym.registry], 1, 0.5)
        raise InputError(f"unknown --env {name}" + (f"; did you mean {near[0]}?" if near else ""))
    if ":" in name and os.getcwd() not in sys.path:  # MODULE:ID may name a file in this folder
        sys.path.append(os.getcwd())
    try:
        env = dataset.recover_environment(eval_env=True) if dataset else gym.make(name)
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        raise InputError(f"can't make the simulator of {name}: {error}") from None
    continuous = isinstance(env.action_space, gym.spaces.Box)
    require(continuous, f"{name} has discrete or nested actions, {env.action_space}")
    return env if env.spec.max_episode_steps else gym.wrappers.TimeLimit(env, 1000)


# <<< simulators


# >>> saved-policy, from osc.py
def dense(layers: list[list[Tensor]], x: Tensor) -> Tensor:
    """A network as `MLP.saved` gives it."""
    for i, (weight, bias) in enumerate(layers):
        x = nn.functional.linear(x.relu_() if i else x, weight, bias)
    return x


def as_tensor(saved: Settings, observation: Any) -> Tensor:
    x = torch.from_numpy(flatten(observation).astype(np.float32))
    require(x.shape[-1:] == saved["mean"].shape, f"expected {len(saved['mean'])} observations")
    return x


def to_state(saved: Settings, observation: Tensor) -> Tensor:
    return (observation - saved["mean"]) * saved["scale"]


def to_raw(saved: Settings, action: Tensor) -> Tensor:
    return torch.lerp(saved["low"], saved["high"], (action + 1) / 2)


def read_policy(seed_dir: str | Path, key: str) -> Settings:
    saved = load(Path(seed_dir) / "policy.pt")
    require(key in saved, f"{seed_dir} needs the load_policy of {saved.get('algorithm')}.py")
    return saved


# <<< saved-policy


# >>> policy, from osc.py
def act(saved: Settings, observation: Tensor) -> Tensor:
    return to_raw(saved, dense(saved["layers"], to_state(saved, observation)).tanh())


def load_policy(seed_dir: str | Path) -> Callable[[Any], np.ndarray]:
    """A run's policy, from a raw observation (or a batch of them) to the raw action."""
    saved = read_policy(seed_dir, "layers")
    return lambda observation: act(saved, as_tensor(saved, observation)).numpy()


# <<< policy


# >>> evaluation, from osc.py
@functools.lru_cache(maxsize=1)
def simulators(name: str, count: int) -> list[gym.Env]:
    return [make_env(name) for _ in range(count)]


def play(policy: Any, name: str, seeds: list[int]) -> Iterator[Settings]:
    """An episode from each seed, many side by side. Gives its return, and its success if known."""
    envs = simulators(name, min(len(seeds), 100))
    for first in range(0, len(seeds), len(envs)):
        starts = zip(envs, seeds[first:], strict=False)
        states = np.array([flatten(env.reset(seed=seed)[0]) for env, seed in starts])
        playing, rewards = list(range(len(states))), np.zeros(len(states))
        outcomes = [{"return": 0.0} for _ in playing]
        if remembers := hasattr(policy, "reset"):  # then each row must stay one episode's
            policy.reset()
        while playing:
            actions = policy(states, rewards)[playing] if remembers else policy(states[playing])
            for i, action in zip(list(playing), actions, strict=True):
                state, reward, terminated, truncated, info = envs[i].step(action)
                states[i], rewards[i] = flatten(state), reward
                outcomes[i]["return"] += float(reward)
                if "success" in info:
                    outcomes[i]["success"] = outcomes[i].get("success") or bool(info["success"])
                if terminated or truncated:
                    playing.remove(i)
        yield from outcomes


def evaluate(seed_dir: Path, seed: int, env: str, episodes: int) -> Settings:
    """Play the saved policy. Every evaluation of a seed has the same starts."""
    starts = [seed_of(seed, "eval", i) for i in range(episodes)]
    outcomes = list(play(load_policy(seed_dir), env, starts))
    names = sorted({name for outcome in outcomes for name in outcome})
    return {name: sum(outcome.get(name, 0) for outcome in outcomes) / episodes for name in names}


def start_worker() -> None:
    """An evaluation process leaves signals to its parent, and ends when its parent does."""
    torch.set_num_threads(1)
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()
    threading.Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


# <<< evaluation


# >>> folder, from osc.py
FORMATS = {".pt": 2, ".json": 1}  # of checkpoint.pt and policy.pt, and of result.json
FOLDERS = {"out", "resume", "start_from", "estimator_from"}  # a command's flags, not its run's
LOCAL = FOLDERS | {"save_every", "device", "precision", "compile", "threads", "eval_workers"}
ONLINE = {"online_steps", "online_gamma", "lam_end", "exploration"}


def write_whole(path: Path, content: bytes | memoryview) -> None:
    """Write, then rename: a crash or a full disk leaves the previous file whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def store(path: Path, content: Settings) -> None:
    content = {"format": FORMATS[path.suffix], "algorithm": ALGORITHM} | content
    buffer = io.BytesIO()
    if path.suffix == ".json":
        buffer.write(json.dumps(content, allow_nan=False).encode() + b"\n")
    else:
        torch.save(content, buffer)
    write_whole(path, buffer.getbuffer())


def load(path: Path) -> Settings:
    require(path.is_file(), f"there is no {path.name} in {path.parent}")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        version = int(content["format"])
    except Exception:  # a damaged file can fail in any way
        raise InputError(f"{path} is damaged, or was not written by these scripts") from None
    require(version <= FORMATS[".pt"], f"{path} has format {version}; it needs a newer release")
    if version == 1 and "config" in content:  # it lacks four settings, and has another `auto`
        for config in [content["config"], *(result["config"] for result in content["results"])]:
            config |= {"reward_scale": 1.0, "critic_tau": None, "n_step": 1, "holdout": 0}
            config |= {"recipe": "calibrated"} if config.get("recipe") == "auto" else {}
    return content


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def earlier_run(args: Args) -> Settings:
    """The checkpoint that this command goes on from, by --resume or --start-from, if any."""
    out, start = Path(args.out or ""), getattr(args, "start_from", None)
    if args.out and ((out / "checkpoint.pt").exists() or any(out.glob("seed*/result.json"))):
        require(args.resume, f"{out} already holds a run: add --resume, or choose a new --out")
        source, kin = out, [ALGORITHM]
    elif start:
        source, kin = Path(start), [ALGORITHM, ALGORITHM.removesuffix("_finetune")]
    else:
        return {}
    saved = load(source / "checkpoint.pt")
    require(saved["algorithm"] in kin, f"{source} is a run of {saved['algorithm']}.py")
    if args.out and source == out:
        return saved | {"source": source}
    require("online" not in saved["done"], f"{source} is already fine-tuned")
    return saved | {"source": source, "may_change": {"eval_episodes"}}


def require_same(saved: Settings, args: Args, sha256: str, names: Any, source: Any) -> None:
    require(saved["data_sha256"] == sha256, f"{source} was trained on other data than this")
    for name in sorted(names & saved["config"].keys() & vars(args).keys()):
        before, now = saved["config"][name], getattr(args, name)
        require(before == now, f"{source} was trained with {flag(name)} {before}, not {now}")


class Folder:
    """The runs of one command, each a seed at one setting, and the folder that they share."""

    def __init__(self, args: Args, about: Settings, device: torch.device) -> None:
        self.args, self.sha256, self.device = args, about["data_sha256"], device
        self.saved = saved = earlier_run(args)
        if saved:
            free = LOCAL | {"dataset", "eval_every"} | saved.get("may_change", set())
            if "online" not in saved["done"]:
                free |= ONLINE | ({"steps"} if args.steps > saved["config"]["steps"] else set())
            require_same(saved, args, self.sha256, vars(args).keys() - free, saved["source"])
        stem = re.sub(r"[^\w.-]+", "-", f"{ALGORITHM}_{about['dataset']}")[:100]
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.path = Path(args.out or f"runs/{stem}_{stamp}")
        sweeps = {k: v or (None,) for k, v in asdict(args).items() if isinstance(v, tuple)}
        sweeps["seed"] = tuple(range(args.seed, args.seed + args.num_seeds))
        libraries = "torch", "numpy", "gymnasium", "mujoco", "minari"
        versions = {name: importlib.metadata.version(name) for name in libraries}
        about |= {"versions": versions | {"python": sys.version.split()[0]}, "device": str(device)}
        about |= {"command": shlex.join(["python", *sys.orig_argv[1:]]), "status": "running"}
        self.results: list[Settings] = []
        self.dirs: list[Path] = []
        for i, values in enumerate(itertools.product(*sweeps.values())):
            config = asdict(args) | dict(zip(sweeps, values, strict=True))
            swept = [f"_{k}{config[k]}" for k, v in sweeps.items() if len(v) > 1 and k != "seed"]
            self.dirs.append(self.path / "".join([f"seed{config['seed']}", *swept]))
            result: Settings = {"seed": config["seed"], "steps": 0, "return": None, "score": None}
            result |= self.saved["results"][i] if self.saved else {"curve": [], "calibrated": []}
            config |= {name: result["config"][name] for name in result["calibrated"]}
            failed = {"status": "failed"} if result.get("status") == "failed" else {}
            self.results.append(result | about | failed | {"config": config})
        self.seeds = [result["seed"] for result in self.results]

    def __len__(self) -> int:
        return len(self.results)

    def setting(self, name: str) -> Tensor:
        """A setting that can be swept, [run]; NaN where it is still to be calibrated."""
        values = np.array([result["config"][name] for result in self.results], np.float32)
        return torch.from_numpy(values).to(self.device)

    def record(self, name: str, values: Tensor) -> Tensor:
        """Note a setting that came from the data."""
        for result, value in zip(self.results, values.tolist(), strict=True):
            result["config"][name] = value if math.isfinite(value) else None
            result["calibrated"].append(name)
        return values

    def write_checkpoint(self, state: Settings) -> None:
        config, dataset = asdict(self.args), Path(self.args.dataset or "")
        config |= {"dataset": str(dataset.resolve())} if dataset.is_file() else {}
        about = {"config": config, "data_sha256": self.sha256, "results": self.results}
        store(self.path / "checkpoint.pt", about | state)

    def write_results(self) -> None:
        for folder, result in zip(self.dirs, self.results, strict=True):
            store(folder / "result.json", result)


# <<< folder


# >>> run, from osc.py
def is_finite(x: Any) -> bool:
    if isinstance(x, dict | list):
        return all(map(is_finite, x.values() if isinstance(x, dict) else x))
    return not isinstance(x, Tensor) or bool(x.isfinite().all())


class Run(Folder):
    """Trains the runs as one stack: samples, steps, evaluates, logs, saves and resumes."""

    def __init__(self, args: Args, data: Data) -> None:
        self.data, self.clock = data, time.perf_counter()
        device, self.precision = prepare_machine(args)
        about: Settings = {"dataset": data.name, "data_kind": data.kind, "data_sha256": data.sha256}
        about |= {"data_return": data.mean_return, "data_score": data.score(data.mean_return)}
        about |= {"reference_returns": data.reference, "precision": self.precision}
        super().__init__(args, about | {"updates_per_second": None}, device)
        self.done: dict[str, int] = self.saved.get("done", {})  # updates made in each stage
        self.seconds: dict[str, float] = self.saved.get("seconds", {})
        self.online_state: Callable[[], Settings] = dict  # what fine-tuning adds to a checkpoint
        self.pending: list[tuple[int, Settings, Future[Settings]]] = []  # evaluations under way
        self.stop_signal, self.action_dim = 0, len(data.low)
        self.state_dim = n = data.states.shape[1]
        # One transform takes raw rows, offline or online, to the units of training.
        mean, scale = moments(data.states) if args.standardize else (np.zeros(n), np.ones(n))
        half = data.high / 2 - data.low / 2
        self.shift = self.tensor(np.r_[mean, data.low + half, -args.reward_shift, mean, 0])
        shrink = 1 / np.where(half > 0, half, np.inf)
        self.scale = self.tensor(np.r_[scale, shrink, args.reward_scale, scale, 1])
        self.table = self.tensor(data.table)
        units = {"mean": mean, "scale": scale, "low": data.low, "high": data.high}
        self.units = {name: self.tensor(value).cpu() for name, value in units.items()}

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def batch(self, index: Tensor) -> Batch:
        rows = nn.functional.embedding(index, self.table).sub_(self.shift).mul_(self.scale)
        sizes = [self.state_dim, self.action_dim, 1, self.state_dim, 1]
        state, action, reward, next_state, alive = rows.split(sizes, dim=-1)
        return Batch(state, action, reward[..., 0], next_state, alive[..., 0], index)

    def sample(self, draws: Draws) -> Batch:
        return self.batch(draws.integers("rows", len(self.data.table)))

    def fit(self, agent: Any, stages: list[Stage], shortcut: str | None = None) -> None:
        """Train `agent`, a module that holds all that is learned, and keep `agent.policy`.

        That is an MLP, or else a function from a run's index to what its policy.pt should hold.
        """
        self.agent, args = agent, self.args
        if self.saved:
            agent.load_state_dict(self.saved.pop("agent"))
        steppers = [Stepper(self, stage) for stage in stages]
        self.announce(steppers, shortcut)
        self.save()
        # TensorBoard gets one axis, on which the policy stage starts at 0.
        self.axis = -sum(s.steps for s in stages if s.name not in ("policy", "online"))
        purge = self.axis + sum(self.done.values()) + 1 if self.saved else None
        self.writers = [SummaryWriter(folder, purge_step=purge) for folder in self.dirs]
        costly = self.device.type == "cuda" or self.data.maze  # evaluating, next to training
        spare = min(len(self), max(0, (os.cpu_count() or 1) - args.threads)) if costly else 0
        workers = spare if args.eval_workers is None else args.eval_workers
        context = multiprocessing.get_context("spawn")
        self.pool = ProcessPoolExecutor(workers, context, start_worker) if workers else None
        handlers = {n: signal.signal(n, self.request_stop) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            for stepper in steppers:
                self.advance(stepper)
            self.collect()
            for i in self.live():
                self.results[i]["status"] = "finished"
            self.save()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            for writer in self.writers:
                writer.close()
            if self.pool:
                self.pool.shutdown(cancel_futures=True)
        self.summarize()

    def announce(self, steppers: list[Stepper], shortcut: str | None) -> None:
        data, start, seconds = self.data, copy.deepcopy(self.agent.state_dict()), 0.0
        for stepper in steppers:
            if left := stepper.stage.steps - self.done.get(stepper.stage.name, 0):
                seconds += left * stepper.rehearse()
        self.agent.load_state_dict(start)  # a rehearsal is not training
        shown = {k: v for k, v in vars(self.args).items() if k not in LOCAL and v not in (None, ())}
        print(f"{ALGORITHM} on {data.name} ({data.kind} data), {len(data.table):,} transitions")
        if constant := self.units["scale"].eq(0).nonzero().flatten().tolist():
            print(f"note: ignoring the constant observation columns {constant}")
        print("settings:", ", ".join(f"{name}={value}" for name, value in shown.items()))
        where = f"{len(self)} run(s) on {self.device} in {self.precision}, into {self.path}"
        simulator = ", plus time in the simulator" if data.env else ""
        print(f"{where}: about {tqdm.format_interval(seconds)}{simulator}")
        if shortcut and seconds > 1800:
            task = [f"{flag(k)}={shown[k]}" for k in ("env", "dataset") if k in shown]
            print(f"for a far shorter run: {shlex.join(['python', sys.argv[0], *task])} {shortcut}")
        sys.stdout.flush()
        self.lap("setup")

    def advance(self, stepper: Stepper) -> None:
        """Take a stage from wherever it was left to its end."""
        stage, name = stepper.stage, stepper.stage.name
        scored = name in ("policy", "online")
        if name not in self.done:
            self.done[name] = 0
            if stage.before:
                stage.before()
            self.lap("setup")
            if scored:
                self.evaluate(name)
        start = self.done[name]
        pace = 0.2 if sys.stderr.isatty() else 30.0  # a log file wants few lines
        shown: Settings = {"desc": name, "mininterval": pace, "maxinterval": pace, "smoothing": 0}
        with tqdm(total=stage.steps, initial=start, disable=start == stage.steps, **shown) as bar:
            for step in range(start + 1, stage.steps + 1):
                if stage.act:
                    stage.act(step - 1)
                stepper(step - 1)
                bar.update()
                self.done[name], last = step, step == stage.steps
                evaluating = scored and (last or step % self.args.eval_every == 0)
                saving = self.stop_signal or self.save_is_due()
                if last or evaluating or saving or step % 1000 == 0:
                    self.log(name, stepper.metrics)
                    if evaluating:
                        self.evaluate(name)
                    bar.set_postfix_str(self.describe(self.live()), refresh=False)
                    if saving:
                        self.save()

    def live(self) -> list[int]:
        return [i for i, result in enumerate(self.results) if result["status"] != "failed"]

    def fail(self, i: int, reason: str) -> None:
        """Mark a run as failed. Its last good policy stays, and so does the last checkpoint."""
        stage, step = list(self.done.items())[-1]
        self.results[i] |= {"status": "failed", "error": f"{reason} by update {step:,} of {stage}"}
        tqdm.write(f"error: {self.dirs[i]} diverged: {self.results[i]['error']}", sys.stderr)
        self.write_results()
        if not self.live():
            raise SystemExit(1)

    def lap(self, name: str) -> None:
        before, self.clock = self.clock, time.perf_counter()
        self.seconds[name] = self.seconds.get(name, 0.0) + self.clock - before

    def log(self, stage: str, metrics: Metrics) -> None:
        means = {k: v.reshape(len(self), -1).float().mean(1).tolist() for k, v in metrics.items()}
        self.lap(stage)
        position = self.axis + sum(self.done.values())
        for i in self.live():
            result = self.results[i]
            for name, values in means.items():
                self.writers[i].add_scalar(f"{stage}/{name}", values[i], position)
            if bad := [name for name, values in means.items() if not math.isfinite(values[i])]:
                self.fail(i, f"{bad[0]} was not finite")
                continue
            result |= {"metrics": {k: v[i] for k, v in means.items()}, "seconds": self.seconds}
            if stage in ("policy", "online"):
                result["steps" if stage == "policy" else "online_steps"] = self.done[stage]
                result["updates_per_second"] = self.done[stage] / self.seconds[stage]

    def evaluate(self, stage: str) -> None:
        """Save each run's policy, and score that very file: at once, or while training goes on."""
        self.collect()
        for i in self.live():
            policy = self.agent.policy
            parts = {"layers": policy.saved(i)} if isinstance(policy, MLP) else policy(i)
            if is_finite(parts):
                store(self.dirs[i] / "policy.pt", self.units | parts)
            else:
                self.fail(i, "the policy's weights were not finite")
        point = {"stage": stage, "step": self.done[stage]}
        for i in self.live() if self.args.env else ():
            job: Any = self.dirs[i], self.seeds[i], self.args.env, self.args.eval_episodes
            if self.pool:
                self.pending.append((i, point, self.pool.submit(evaluate, *job)))
            else:
                self.note_score(i, point, evaluate(*job))
        self.write_results()
        self.lap("evaluation")

    def collect(self) -> None:
        while self.pending:
            i, point, outcome = self.pending.pop(0)
            self.note_score(i, point, outcome.result())
        self.lap("evaluation")

    def note_score(self, i: int, point: Settings, outcome: Settings) -> None:
        if not math.isfinite(outcome["return"]):
            return self.fail(i, "the simulator's return was not finite")
        result, outcome["score"] = self.results[i], self.data.score(outcome["return"])
        result |= outcome | {"curve": [*result["curve"], point | outcome]}
        if point == {"stage": "online", "step": 0}:
            result |= {f"offline_{name}": value for name, value in outcome.items()}
        position = point["step"] + (self.args.steps if point["stage"] == "online" else 0)
        for name, value in outcome.items():
            if value is not None:
                self.writers[i].add_scalar(f"eval/{name}", value, position)

    def save_is_due(self) -> bool:
        """A checkpoint has to wait for evaluations, so it is put off a while for them."""
        busy = any(not outcome.done() for *_, outcome in self.pending)
        return time.perf_counter() > self.next_save + busy * self.args.save_every

    def request_stop(self, number: int, frame: object) -> None:
        self.stop_signal = number

    def save(self) -> None:
        self.collect()
        state = {"agent": self.agent.state_dict(), "done": self.done, "seconds": self.seconds}
        self.write_checkpoint(state | {"online": self.online_state()})
        self.write_results()
        self.lap("checkpoint")
        self.next_save = self.clock + self.args.save_every
        if self.stop_signal and any(result["status"] == "running" for result in self.results):
            again = shlex.join(["python", sys.argv[0], "--resume", "--out", str(self.path)])
            tqdm.write(f"stopped and saved; to go on: {again}")
            raise SystemExit(128 + self.stop_signal)

    def describe(self, runs: list[int], prefix: str = "") -> str:
        """The mean score of some runs; their return where there are no reference returns."""
        key = "score" if self.data.reference else "return"
        values = [x for i in runs if (x := self.results[i].get(prefix + key)) is not None]
        return f"{key} {np.mean(values):.1f}" if values else ""

    def summarize(self) -> None:
        key, args = "score" if self.data.reference else "return", self.args
        rewards = self.table[:, self.state_dim + self.action_dim].nan_to_num() + args.reward_shift
        reward = args.reward_scale * rewards.abs().max()
        for i, result in enumerate(self.results):
            line = result.get("error") or "trained; there is no simulator to score it in"
            if result["status"] == "finished" and result["curve"]:
                start = "after cloning" if self.done.get("cloning") else "at the start"
                line = f"{self.describe([i])} ({start} {result['curve'][0][key]:.1f})"
                if "offline_return" in result:
                    line = f"offline {self.describe([i], 'offline_')} → {self.describe([i])}"
                if result.get("exploring_return") is not None:
                    line += f"; while exploring, {self.describe([i], 'exploring_')}"
            if abs(q := result.get("metrics", {}).get("Q", 0)) * (1 - args.gamma) > 10 * reward > 0:
                line += f". Do not trust it: Q is {q:.3g}, far more than the rewards can add up to"
            print(f"{self.dirs[i].name}: {result['status']}, {line}")
        print(f"the data's own {self.describe([0], 'data_')}: {self.data.name} ({self.data.kind})")
        if not args.env and (rows := len(self.data.table)) < SHORT_LOG:
            print(f"the log is too short: {rows:,} transitions can't be trusted to give a policy")
        print(f"policies, results and TensorBoard logs are in {self.path}")
        if len(self.live()) < len(self):
            raise SystemExit(1)


# <<< run


# >>> explorer, from osc_finetune.py
class Explorer:
    """A simulator for each run, whose steps join the offline data as raw rows.

    Below the offline rows, run i's step t is row t × runs + i. A run samples only its own.
    """

    def __init__(self, run: Run, explore: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`explore` gives actions from states and standard normal noise."""
        require(run.args.env, "fine-tuning needs a simulator: give --env")
        self.run, self.explore, self.offline, runs = run, explore, len(run.table), len(run)
        shape = run.args.online_steps * runs, run.table.shape[1]
        require(math.prod(shape) <= MAX_VALUES, f"the online steps pass {MAX_VALUES:,} values")
        run.table = torch.cat([run.table, run.table.new_full(shape, math.nan)])  # joins no row
        self.rows, self.index = run.table[self.offline :], torch.arange(runs, device=run.device)
        self.envs = [make_env(str(run.args.env)) for _ in range(runs)]
        self.states, self.returns = np.zeros((runs, run.state_dim), np.float32), [0.0] * runs
        self.draws, run.online_state = Draws(run, "exploration", 1), self.state
        saved = run.saved.pop("online", {})
        self.episodes = saved.get("episodes", [(0, 0)] * runs)  # its number, and its first step
        rows = saved.get("rows", self.rows[:0])
        self.rows[: len(rows)] = rows
        for i in run.live():  # a simulator can't be saved: replay its episode so far
            self.reset(i)
            for row in rows[i::runs][self.episodes[i][1] :].cpu().numpy():
                self.step(i, row[run.state_dim : run.state_dim + run.action_dim])

    def state(self) -> Settings:
        filled = self.run.done.get("online", 0) * len(self.run)
        return {"episodes": self.episodes, "rows": self.rows[:filled].clone()}

    def reset(self, i: int) -> None:
        seed = seed_of(self.run.seeds[i], "online", self.episodes[i][0])
        self.states[i], self.returns[i] = flatten(self.envs[i].reset(seed=seed)[0]), 0.0

    def step(self, i: int, action: np.ndarray) -> tuple[np.ndarray, bool]:
        """The transition as a row of the table, and whether the episode is over."""
        before = self.states[i].copy()
        state, reward, terminated, truncated, _ = self.envs[i].step(action)
        self.states[i], self.returns[i] = flatten(state), self.returns[i] + float(reward)
        row = np.concatenate([before, action, [float(reward)], self.states[i], [not terminated]])
        return row, terminated or truncated

    @torch.no_grad()
    def act(self, step: int) -> None:
        run, n = self.run, self.run.state_dim
        state = (run.tensor(self.states)[:, None] - run.shift[:n]) * run.scale[:n]
        noise = self.draws.at(step).normal("noise", run.action_dim)
        unit = self.explore(state, noise).clamp(-1, 1)[:, 0].cpu().numpy()
        actions = run.data.low + (unit + 1) / 2 * (run.data.high - run.data.low)
        rows = np.zeros((len(run), run.table.shape[1]), np.float32)
        for i in run.live():
            if not np.isfinite(actions[i]).all():
                run.fail(i, "an action was not finite")
                continue
            rows[i], over = self.step(i, actions[i])
            if over and math.isfinite(self.returns[i]):
                self.finish_episode(i, step + 1)
        self.rows[step * len(run) : (step + 1) * len(run)] = run.tensor(rows)

    def finish_episode(self, i: int, step: int) -> None:
        run, count = self.run, self.episodes[i][0] + 1
        mean = run.results[i].get("exploring_return", 0.0)
        mean += (self.returns[i] - mean) / count
        run.results[i] |= {"exploring_return": mean, "exploring_score": run.data.score(mean)}
        run.writers[i].add_scalar("online/return", self.returns[i], run.args.steps + step)
        self.episodes[i] = count, step
        self.reset(i)

    def sample(self, draws: Draws) -> Batch:
        return self.batch(draws.integers("rows", self.offline + draws.step() + 1))

    def batch(self, index: Tensor) -> Batch:
        """Each run's rows, counting the offline ones and then its own steps."""
        step = (index - self.offline).clamp(max=self.run.args.online_steps - 1)  # for rehearsals
        online = self.offline + step * len(self.run) + self.index[:, None]
        return self.run.batch(torch.where(index < self.offline, index, online))


# <<< explorer


# >>> no-grid, from rebrac.py
GRID_PRESET: Settings = {}


def train_grid(args: Args) -> None:
    raise InputError(f"{ALGORITHM}.py has no grid world; osc.py has")


# <<< no-grid


# >>> command-line, from osc.py
def check_ranges(args: Args) -> None:
    for name, value in asdict(args).items():
        values = value if isinstance(value, tuple) else [value]
        require(len(set(values)) == len(values), f"{flag(name)} repeats a value")
        require(values or not getattr(Args, name), f"{flag(name)} needs a value")
        for x in [x for x in values if type(x) in (int, float)]:
            zero_ok = name.endswith("steps") or name in MAY_BE_ZERO
            require(math.isfinite(x), f"{flag(name)} must be finite, not {x}")
            least = "0 or more" if zero_ok else "above 0"
            enough = x > 0 or (x == 0 and zero_ok) or name in SIGNED
            require(enough, f"{flag(name)} must be {least}, not {x}")
            require(x <= AT_MOST.get(name, x), f"{flag(name)} must be at most {AT_MOST.get(name)}")
    require(args.out or not args.resume, "--resume needs --out, the folder of the run")
    require(args.env != "grid" or not args.dataset, "--env grid makes its own data: drop --dataset")


SIGNED = {"reward_shift", "target_return", "floor", "target_gap"}
MAY_BE_ZERO = {"seed", "holdout", "lam", "lam_end", "gamma", "dropout", "exploration"}
MAY_BE_ZERO |= {"eval_workers", "iwae_samples", "actor_beta", "critic_beta", "beta"}
MAY_BE_ZERO |= {"omega", "eta", "weight", "weight_decay", "phi"}
AT_MOST = {"gamma": 1, "online_gamma": 1, "tau": 1, "quantile": 1, "lam_end": 1, "dropout": 0.99}
AT_MOST |= {"critic_tau": 1, "top": 1, "expectile": 1, "pessimism": 1, "graph_gamma": 0.999}


def configure(argv: Sequence[str] | None) -> tuple[Args, Data | None]:
    """A flag beats an earlier run's settings, which beat the preset, which beats the default."""

    def parse(defaults: Settings) -> Args:
        defaults = {name: value for name, value in defaults.items() if hasattr(Args, name)}
        args = tyro.cli(Args, args=argv, default=Args(**defaults), description=__doc__)
        check_ranges(args)
        return args

    saved = earlier_run(parse({})).get("config", {})
    earlier = {name: value for name, value in saved.items() if name not in FOLDERS}
    if ":" in (earlier.get("env") or ""):  # Gymnasium would import it, so it has to be typed again
        del earlier["env"]
    args = parse(earlier)
    data = None if args.env == "grid" else load_data(args.env, args.dataset)
    if not data:
        return parse(GRID_PRESET | earlier), None
    held = {"holdout": 10} if not data.env and len(data.returns) >= 20 else {}
    args = parse(held | preset(args, data) | earlier)
    require(args.holdout != 1, "--holdout 1 would leave no episode to train on")
    args.env, data = data.env, data.without_every(args.holdout)
    return args, data


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError, MemoryError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@short_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args, data = configure(argv)
    if data:
        train(args, data)
    else:
        train_grid(args)


if __name__ == "__main__":
    main()
# <<< command-line
