"""How unusual is this action in this state? The support check of an OSC run, for deployment.

from tools.support import load_support

unusual = load_support("runs/my-run/seed0")
unusual(observation, action)    # the share of logged actions with a smaller F; 1 is outside
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import numpy as np
import osc
import torch
from torch import Tensor, nn

from tools import common

DRAWS, KNOTS = 8, 1_000  # noises at each level; points of the data's distribution


class FixedDraws:
    """Stands in for osc.Draws with every level and the same noises, so that F is repeatable."""

    def __init__(self, levels: int, actions: int) -> None:
        z = torch.randn(DRAWS // 2, actions, generator=torch.Generator().manual_seed(0))
        z = torch.cat([0 * z[:1], z, -z]) / z.square().mean(dim=0).sqrt()  # the first is no noise
        self.t, self.z = torch.arange(levels).repeat_interleave(len(z)), z.repeat(levels, 1)
        self.rows: Any = 1

    def integers(self, name: str, high: int) -> Tensor:
        return self.t.repeat(self.rows)[None]

    def normal(self, name: str, size: int) -> Tensor:
        return self.z.repeat(self.rows, 1)[None]


class Support(nn.Module):
    """From raw observations and actions, [batch, ...], to the quantile of their F in the data.

    F is the denoising error of Eq. 8 at z = 0, as `auto` trains with; with noise it would peak
    in the middle of broad data. But it is small on the ridge between two modes. There, noise makes
    the model worse than guessing 0, an error of 1, so that excess counts wherever it is larger.
    """

    def __init__(self, run: osc.Run, estimator: Any, observations: Tensor, actions: Tensor) -> None:
        super().__init__()
        self.estimator, self.draws = estimator, FixedDraws(len(estimator.one_hot), run.action_dim)
        self.sizes = [run.state_dim, run.action_dim]
        self.shift, self.scale = run.shift[: sum(self.sizes)], run.scale[: sum(self.sizes)]
        pieces = zip(observations.split(256), actions.split(256), strict=True)
        with torch.no_grad():
            f = torch.cat([self.f(*piece) for piece in pieces])
        self.knots = f.quantile(torch.linspace(0, 1, KNOTS + 1))

    def f(self, observation: Tensor, action: Tensor) -> Tensor:
        row, count = (
            (torch.cat([observation, action], 1) - self.shift) * self.scale,
            len(self.draws.t),
        )
        self.draws.rows = row.shape[0]
        state, unit = row[:, None].expand(-1, count, -1).flatten(0, 1)[None].split(self.sizes, 2)
        error = self.estimator.loss(state, unit, self.draws).view(
            -1, count // (DRAWS + 1), DRAWS + 1
        )
        return error[..., 0].maximum(error[..., 1:].mean(dim=2) - 1).mean(dim=1)

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        f = self.f(observation, action).nan_to_num(1e30, 1e30)[:, None]
        passed = (f - self.knots[:-1]) / (self.knots[1:] - self.knots[:-1]).clamp(min=1e-12)
        return passed.clamp(0, 1).mean(dim=1)

    @torch.no_grad()
    def quantiles(self, observation: Any, action: Any) -> np.ndarray:
        """The same for arrays of any length, or for one observation and one action."""
        given = [torch.from_numpy(osc.flatten(x).astype(np.float32)) for x in (observation, action)]
        shape = given[0].shape[:-1]
        fits = [x.shape for x in given] == [(*shape, size) for size in self.sizes]
        osc.require(fits, "expected {} observations and {} actions in each row".format(*self.sizes))
        pieces = zip(*(x.reshape(-1, x.shape[-1]).split(256) for x in given), strict=True)
        return torch.cat([self(*piece) for piece in pieces]).view(shape).numpy()


def reference_rows(data: osc.Data, holdout: int, count: int = 5_000) -> tuple[Tensor, Tensor]:
    """Logged observations and actions, from the held-out episodes if there are any."""
    held = np.flatnonzero(data.held_out(holdout))
    rows = held if len(held) else np.arange(len(data.table))
    rows = np.random.default_rng(0).choice(rows, min(count, len(rows)), replace=False)
    return torch.from_numpy(data.states[rows]), torch.from_numpy(data.actions[rows])


def of_run(trained: common.Trained, dataset: str | None = None) -> Support:
    name, config = trained.result["algorithm"], trained.result["config"]
    osc.require(name in ("osc", "osc_finetune"), f"{name}.py has no support check; osc.py has")
    saved, (data, holdout) = osc.load(trained.folder / "../checkpoint.pt"), trained.data(dataset)
    config = {key: value for key, value in saved["config"].items() if hasattr(osc.Args, key)}
    config |= {"num_seeds": 1, "lam": (1.0,), "alpha": (), "eps": (), "out": None}
    config |= {"device": "cpu", "precision": "fp32", "threads": torch.get_num_threads()}
    run = osc.Run(osc.Args(**config), data.without_every(holdout))
    activation = nn.functional.mish if run.args.recipe == "paper" else nn.functional.silu
    estimator = osc.Denoiser(run) if run.args.recipe == "auto" else osc.Diffusion(run, activation)
    i = [result["seed"] for result in saved["results"]].index(trained.result["seed"])
    names = estimator.state_dict()
    estimator.load_state_dict({key: saved["agent"][f"estimator.{key}"][[i]] for key in names})
    return Support(run, estimator.requires_grad_(False), *reference_rows(data, holdout))


def load_support(seed_dir: str | Path, dataset: str | None = None) -> Callable[..., np.ndarray]:
    """The check of one seed. It reads the run's data once; give `dataset` if that has moved."""
    found = common.find([Path(seed_dir)])
    osc.require(len(found) == 1, f"{seed_dir} has several seeds; name one, as {found[0].folder}")
    return of_run(found[0], dataset).quantiles
