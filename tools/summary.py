"""What an import understood, in words and as a picture."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import osc
import torch

from benchmark import formats
from tools.episodes import Episodes


def unexplained(states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """The spread of each action given the state, as a share of its whole spread.

    It is the error, on rows left out, of a linear fit, or of that fit mended by near neighbours.
    """
    mean, scale = osc.moments(states)
    x = np.c_[(states - mean) * scale, np.ones(len(states))]
    tested = max(1, len(x) // 10)
    rest = actions - x @ np.linalg.lstsq(x[tested:], actions[tested:])[0]
    points = torch.from_numpy(x).float()
    distances = torch.cdist(points[:tested], points[tested:])
    near = distances.topk(min(10, len(x) - tested), largest=False).indices.numpy()
    errors = rest[:tested], rest[:tested] - rest[tested:][near].mean(axis=1)
    error = np.sqrt(np.square(errors).mean(axis=1)).min(axis=0)
    return (error / actions.std(axis=0, dtype=float).clip(min=1e-30)).clip(max=1)


@dataclass
class Summary:
    log: Episodes
    roles: dict[str, list[str]]
    space: gym.spaces.Box
    declared: tuple[bool, bool]  # whether the lower and the upper bounds were given

    def __post_init__(self) -> None:
        log, roles = self.log, self.roles
        self.rows, (self.starts, self.stops) = np.flatnonzero(log.used), log.spans()
        self.sample = np.random.default_rng(0).choice(self.rows, min(len(self.rows), 10_000), False)
        self.returns = np.add.reduceat(np.where(log.used, log.rewards, 0), self.starts, dtype=float)
        arrays = {"observations": log.observations, "actions": log.actions}
        self.columns = [
            (role.removesuffix("s"), name, array[:, i])
            for role, array in (arrays | {"reward": log.rewards[:, None]}).items()
            for i, name in enumerate(roles[role])
        ]

    def text(self) -> str:
        log, lengths, returns = self.log, self.stops - self.starts, self.returns
        marks = [
            f"{role} {name!r}"
            for role in ("episode", "terminal", "timeout", "time")
            for name in self.roles[role]
        ]
        lines = [
            f"{len(self.rows):,} steps in {len(lengths):,} episodes of {lengths.min():,} to "
            f"{lengths.max():,} steps, told by {', '.join(marks) or 'no column'}",
            f"{log.terminal.sum():,} episodes end in a terminal; the others are cut off",
            f"returns: mean {returns.mean():.5g}, from {returns.min():.5g} to {returns.max():.5g}",
        ]
        rows = [["column", "role", "least", "mean", "most", ""]]
        for role, name, column in self.columns:
            values = column[self.rows]
            figures = values.min(), values.mean(dtype=float), values.max()
            remark = "constant" if figures[0] == figures[2] else ""
            rows.append([name, role, *(f"{x:.6g}" for x in figures), remark])
        table = formats.terminal(formats.Table(lines[0], rows, lines[1:]))
        return "\n".join([table, *self.action_lines(), *(f"note: {x}" for x in self.notes())])

    def action_lines(self) -> list[str]:
        log, lines, enough = self.log, [], len(self.sample) >= 50
        states, actions = log.observations[self.sample], log.actions[self.sample]
        shares = unexplained(states, actions) if enough else None
        sources = ["given" if given else "from the data" for given in self.declared]
        for i, name in enumerate(self.roles["actions"]):
            low, high, values = self.space.low[i], self.space.high[i], log.actions[self.rows, i]
            line = f"{name!r} is bounded by {low:.6g} ({sources[0]}) and {high:.6g} ({sources[1]})"
            if beyond := np.count_nonzero((values < low) | (values > high)):
                excess = max(low - values.min(), values.max() - high)
                line += f"; training will clip {beyond:,} values, by up to {excess:.3g}"
            lines.append(line)
            if (kinds := len(np.unique(actions[:, i]))) in (2, 3) and enough:
                lines.append(f"  it takes only {kinds} values, but is treated as continuous")
            if shares is not None and kinds > 1:
                verdict = ": too little to learn much more than a copy" * bool(shares[i] < 0.1)
                lines.append(f"  given the state, {shares[i]:.0%} of its spread is left{verdict}")
        return lines

    def notes(self) -> list[str]:
        short = len(self.rows) < osc.SHORT_LOG
        return (
            self.log.notes
            + [f"the log is too short to trust: aim for {osc.SHORT_LOG:,} steps"] * short
        )

    def draw(self, path: Path) -> None:
        """The returns, and for each of up to 24 columns its first episode and its histogram."""
        from matplotlib.figure import Figure

        shown = self.columns[-24:]
        figure = Figure((10, 1.3 * len(shown) + 1.8))
        axes = figure.subplots(len(shown) + 1, 2, width_ratios=[3, 1])
        axes[0, 0].plot(self.returns, ".", markersize=3)
        axes[0, 0].set_title("return, by episode", loc="left")
        axes[0, 1].hist(self.returns, 30)
        first = slice(self.starts[0], min(self.stops[0], self.starts[0] + 1_000))
        for (left, right), (role, name, column) in zip(axes[1:], shown, strict=True):
            left.plot(column[first], linewidth=1)
            left.set_title(f"{name} ({role}), in the first episode", loc="left", parse_math=False)
            right.hist(column[self.sample].astype(float), 30)
        edge = 0.35 / figure.get_figheight()
        figure.subplots_adjust(0.08, edge, 0.98, 1 - edge, wspace=0.15, hspace=0.8)
        figure.savefig(path, dpi=80)
