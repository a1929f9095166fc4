"""Export a run's policy as one ONNX file, from raw observations to raw actions.

    python tools/export.py RUN

    python tools/export.py RUN/seed0 --out policy.onnx --support

The input is `observation`, float32 [batch, columns], and the output is `action`. --support adds
the output `unusual`: the share of logged actions that OSC's diffusion model finds less unusual.
--support-only exports that check alone, with the inputs `observation` and `action`.
"""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import numpy as np
import osc
import torch
import tyro
from torch import Tensor, nn

from tools import common, support

INSTALL = "onnx onnxscript onnxruntime"


@dataclass
class Args:
    run: tyro.conf.Positional[Path]  # a run's folder, or one seed's
    out: Path | None = None  # by default policy.onnx or support.onnx, in each seed's folder
    support: bool = False  # also say how unusual the policy's action is; needs an OSC run
    support_only: bool = False  # say that of any action, with no policy
    dataset: str | None = None  # for the support check: the run's data, if it has moved
    overwrite: bool = False  # replace a file that exists


class Graph(nn.Module):
    def __init__(self, function: Callable[..., tuple[Tensor, ...]], parts: Any) -> None:
        super().__init__()
        self.function, self.parts = function, parts

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self.function(*inputs)


def to_onnx(graph: Graph, inputs: dict[str, Tensor], outputs: list[str]) -> Any:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    batch, example = torch.export.Dim("batch"), tuple(x[:2].clone() for x in inputs.values())
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            graph.eval(), example, input_names=list(inputs), output_names=outputs,
            dynamic_shapes=(tuple({0: batch} for _ in inputs),), opset_version=18, verbose=False,
        )  # fmt: skip
    model = program.model_proto
    for part in [model.graph, *model.graph.node, *model.graph.value_info]:
        part.ClearField("metadata_props")  # stack traces, with this computer's paths
    return model


def column_names(trained: common.Trained) -> dict[str, str]:
    """The names that import_data.py kept, where the dataset is still there."""
    import minari

    with contextlib.suppress(OSError, ValueError, KeyError):
        path = minari.storage.get_dataset_path(trained.result["dataset"]) / "data/metadata.json"
        about = json.loads(path.read_bytes())
        return {key: json.dumps(about[key]) for key in ("observation_columns", "action_columns")}
    return {}


def export(trained: common.Trained, out: Path, args: Args) -> None:
    saved = osc.load(trained.folder / "policy.pt")
    reason = f"a policy of {(script := trained.script).ALGORITHM}.py has memory"
    osc.require(hasattr(script, "act"), f"{reason}, so it can't be one ONNX graph")
    checked = args.support or args.support_only
    check: Any = support.of_run(trained, args.dataset) if checked else None
    noise = torch.randn(1_000, len(saved["mean"]), generator=torch.Generator().manual_seed(0))
    inputs = {"observation": saved["mean"] + noise / saved["scale"].where(saved["scale"] > 0, 1)}
    action = script.load_policy(trained.folder)(inputs["observation"].numpy())
    expected = {} if args.support_only else {"action": action}
    expected |= {"unusual": check.quantiles(inputs["observation"], action)} if checked else {}
    inputs |= {"action": torch.from_numpy(action)} if args.support_only else {}

    def function(observation: Tensor, *given: Tensor) -> tuple[Tensor, ...]:
        if given:
            return (check(observation, *given),)
        chosen = script.act(saved, observation)
        return (chosen, check(observation, chosen)) if checked else (chosen,)

    model = to_onnx(Graph(function, check), inputs, list(expected))
    names = column_names(trained) if trained.result["data_kind"] == "Minari" else {}
    common.need("onnx", INSTALL).helper.set_model_props(model, names)
    content = model.SerializeToString()
    session = common.need("onnxruntime", INSTALL).InferenceSession(content)
    span = np.maximum((saved["high"] - saved["low"]).numpy(), np.abs(action).max(axis=0)) + 1e-30
    for size in 1, 7, 1_000:
        found = session.run(None, {name: x[:size].numpy() for name, x in inputs.items()})
        for (name, wanted), got in zip(expected.items(), found, strict=True):
            close = np.abs(got - wanted[:size]) <= (1e-4 * span if name == "action" else 5e-3)
            osc.require(
                close.all(), f"onnxruntime's `{name}` differs from that of {trained.folder}"
            )
    osc.write_whole(out, content)
    print(f"wrote {out}: {', '.join(inputs)} → {', '.join(expected)}; checked with onnxruntime")
    for key, value in names.items():
        print(f"  {key}: {value}")


@osc.short_errors()
def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    for module in INSTALL.split():
        common.need(module, INSTALL)
    found = common.find([args.run])
    several = f"{args.run} has {len(found)} policies; name one, such as {found[0].folder}"
    osc.require(len(found) == 1 or not args.out, several)
    for trained in found:
        out = args.out or trained.folder / ("support.onnx" if args.support_only else "policy.onnx")
        osc.require(out.suffix == ".onnx", f"--out {out} must end in .onnx")
        osc.require(args.overwrite or not out.exists(), f"{out} exists: add --overwrite")
        export(trained, out, args)


if __name__ == "__main__":
    main()
