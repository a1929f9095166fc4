"""Updates as CUDA graphs."""

import re

import osc
import pytest
import torch
from helpers import checkpoint, every_script, result, same_weights, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        self.calls.append((str(op), [x.shape if torch.is_tensor(x) else x for x in leaves]))
        return op(*args, **(kwargs or {}))


@every_script
def test_every_update_could_be_replayed_as_a_graph(script, pendulum, monkeypatch):
    """It reads no value back, draws nothing, and bakes in no number that changes with the step."""
    checked = []

    def check(run, agent, stages, shortcut=None):
        for stage in stages:
            stepper, recordings = script.Stepper(run, stage), [Recorder(), Recorder()]
            stepper.rehearse()
            for recording, step in zip(recordings, (1, 1 + script.BLOCK), strict=True):
                draws = stepper.draws.at(step)
                with recording:
                    stepper.update(draws)
            assert recordings[0].calls == recordings[1].calls
            ops = " ".join(op for op, _ in recordings[0].calls)
            assert not re.search("local_scalar|nonzero|lift_fresh|rand|normal|bernoulli", ops)
            checked.append(stage.name)

    monkeypatch.setattr(script.Run, "fit", check)
    online = ["--online-steps", 100] * hasattr(script.Args, "online_steps")
    dropout = ["--dropout", 0.1] * (hasattr(script.Args, "dropout") and script.__name__ != "spqr")
    train(script, "out", *pendulum, *dropout, *online)
    assert checked[-1] == ("online" if online else "policy")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@every_script
def test_cuda_graphs_match_eager_updates(script, pendulum, tmp_path, monkeypatch):
    flags = [*pendulum, "--device", "cuda", "--eval-workers", 0, "--num-seeds", 2, "--steps", 120]
    flags += ["--online-steps", 70] * hasattr(script.Args, "online_steps")
    flags += ["--recipe", "paper"] * (script is osc)  # osc_finetune has `auto`
    graphs = checkpoint(train(script, tmp_path / "a", *flags))["agent"]
    monkeypatch.setattr(script.Stepper, "rehearse", lambda _: 0.0)
    torch.testing.assert_close(graphs, checkpoint(train(script, tmp_path / "b", *flags))["agent"])


@needs_gpu
def test_a_gpu_run_goes_on_exactly_and_on_a_cpu_too(pendulum, tmp_path):
    flags = *pendulum, "--device", "cuda", "--eval-workers", 0
    whole = train(osc, tmp_path / "whole", *flags, "--steps", 130)
    out = train(osc, tmp_path / "out", *flags, "--steps", 57)
    osc.main(["--resume", "--out", str(out), "--steps", "130"])
    assert same_weights(whole, out)
    osc.main(["--resume", "--out", str(out), "--steps", "140", "--device", "cpu"])
    assert (result(out)["steps"], result(out)["device"]) == (140, "cpu")
