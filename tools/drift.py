"""Would a policy lead to states that the logs have not seen? Ask a model of one step.

Actions that are each ordinary can add up to a state that is not, where no estimate holds.
"""

from collections.abc import Callable

import numpy as np
import osc
import torch
from torch import Tensor, nn
from tqdm import trange

STARTS, HORIZON, NEIGHBOURS = 64, 100, 10_000


class Drift:
    def __init__(self, run: osc.Run, steps: int, trained: np.ndarray, unseen: np.ndarray) -> None:
        """A state is familiar if it is as near the rows `trained` as 99% of `unseen` are."""
        self.run, states, width = run, run.state_dim, run.args.width
        self.model = osc.MLP(run, "step", [states + run.action_dim, width, width, states + 1])
        draws, adam = osc.Draws(run, "step", run.args.batch_size), osc.Adam(self.model, 2e-3)
        sample = run.sample(osc.Draws(run, "units", 2_000))
        self.unit = (sample.next_state - sample.state).square().mean(dim=(0, 1)).sqrt() + 1e-6
        for step in trange(steps, desc="dynamics", disable=None, leave=False):
            batch = run.sample(draws.at(step))
            change, alive = self.predict(batch.state, batch.action)
            error = (change - (batch.next_state - batch.state) / self.unit).square().mean(dim=2)
            ending = nn.functional.binary_cross_entropy_with_logits(
                alive, batch.alive, reduction="none"
            )
            adam.minimize(
                (batch.alive * error + ending).mean(dim=1), osc.cosine(draws.step() / steps)
            )
        rng = np.random.default_rng(0)
        rows = [torch.from_numpy(rng.permutation(x)[:NEIGHBOURS]) for x in (trained, unseen)]
        self.known, others = (run.batch(x).state for x in rows)
        # Dense logs have neighbours nearer than the model's own error, hence the floor.
        self.edge = self.distance(others).quantile(0.99).clamp(min=0.25)

    def predict(self, state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The change of state, in units of its usual size, and the logit of going on."""
        output = self.model(torch.cat([state, action], dim=2))
        return output[..., :-1], output[..., -1]

    def distance(self, states: Tensor) -> Tensor:
        return torch.cat([torch.cdist(x, self.known).amin(dim=1) for x in states.split(1_000)])

    @torch.no_grad()
    def familiar(self, act: Callable[[np.ndarray], Tensor], starts: Tensor) -> float:
        """The share of the imagined steps from the rows `starts` that end in a familiar state."""
        run, n = self.run, self.run.state_dim
        state = run.batch(starts[:, :STARTS]).state
        going, inside, total = torch.ones(state.shape[:2]), 0.0, 1e-12
        for step in range(HORIZON):
            raw = run.shift[:n] + state / run.scale[:n].where(run.scale[:n] > 0, 1)
            change, alive = self.predict(
                state, act(raw.flatten(0, 1).numpy()).view(*going.shape, -1)
            )
            state = (state + change * self.unit).clamp(-1e3, 1e3)
            if step % 4 == 0:
                near = self.distance(state.flatten(0, 1)) <= self.edge
                inside, total = (
                    inside + float(going.flatten() @ near.float()),
                    total + float(going.sum()),
                )
            going = going * alive.sigmoid()
        return inside / total
