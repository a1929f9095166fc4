"""Updates as CUDA graphs, and compiled."""

import re
import shutil
import subprocess
import sys

import bc
import osc
import pytest
import td3_bc
import torch
from helpers import ROOT, checkpoint, every_script, result, same_weights, train, words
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


@every_script
def test_a_traced_update_does_what_the_eager_one_does(script, pendulum, tmp_path, monkeypatch):
    """Past the end of a block of draws, where a slot or a step baked into the trace would show."""
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    monkeypatch.setattr(script, "unfused_adam", lambda *_, **__: NotImplemented)
    flags = [*pendulum, "--precision", "fp32", "--num-seeds", 2, "--steps", 54]
    flags += ["--online-steps", 8] * hasattr(script.Args, "online_steps")
    flags += ["--recipe", "paper"] * (script is osc)  # osc_finetune has `auto`
    eager = train(script, tmp_path / "a", *flags)
    assert same_weights(eager, train(script, tmp_path / "b", *flags, "--compile"))


def test_unfused_adam_is_the_fused_one(monkeypatch):
    nets = [torch.nn.ParameterList([torch.ones(5)]) for _ in range(2)]
    for net in nets:
        adam = osc.Adam(net, 0.1)
        for step in range(1, 20):
            adam.minimize((net[0] * torch.arange(5)).sin(), torch.tensor(1 / step))
        monkeypatch.setattr(torch, "_fused_adam_", osc.unfused_adam)
    torch.testing.assert_close(nets[0][0], nets[1][0])


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_run_matches_an_eager_one_and_resumes_exactly(pendulum, tmp_path):
    flags = *pendulum, "--precision", "fp32", "--steps", 60
    compiled = train(bc, tmp_path / "a", *flags, "--compile")
    eager = train(bc, tmp_path / "b", *flags)
    torch.testing.assert_close(checkpoint(compiled)["agent"], checkpoint(eager)["agent"])
    out = train(bc, tmp_path / "c", *flags, "--compile", "--steps", 7)
    bc.main(["--resume", "--out", str(out), "--steps", "60"])
    assert same_weights(compiled, out)


def test_compiling_with_no_compiler_is_a_short_error(pendulum, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    command = [sys.executable, ROOT / "algorithms/bc.py", *words(bc, *pendulum, "--compile")]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert "error: --compile failed" in error and "compiler" in error and "Traceback" not in error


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
def test_compiled_cuda_graphs_match_eager_updates(pendulum, tmp_path):
    flags = *pendulum, "--device", "cuda", "--eval-workers", 0, "--precision", "fp32", "--steps", 60
    compiled = checkpoint(train(td3_bc, tmp_path / "a", *flags, "--compile"))["agent"]
    eager = checkpoint(train(td3_bc, tmp_path / "b", *flags))["agent"]
    torch.testing.assert_close(compiled, eager, atol=1e-4, rtol=1e-3)


@needs_gpu
def test_a_gpu_run_goes_on_exactly_and_on_a_cpu_too(pendulum, tmp_path):
    flags = *pendulum, "--device", "cuda", "--eval-workers", 0
    whole = train(osc, tmp_path / "whole", *flags, "--steps", 130)
    out = train(osc, tmp_path / "out", *flags, "--steps", 57)
    osc.main(["--resume", "--out", str(out), "--steps", "130"])
    assert same_weights(whole, out)
    osc.main(["--resume", "--out", str(out), "--steps", "140", "--device", "cpu"])
    assert (result(out)["steps"], result(out)["device"]) == (140, "cpu")
