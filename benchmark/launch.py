"""Run training commands: on this machine's cores or GPUs, or on a Slurm cluster."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Job:
    task: str
    folder: Path
    command: list[str]  # the script and its flags, among them --resume

    def __str__(self) -> str:
        return shlex.join(["python", *self.command])

    def start(self, **environment: str) -> subprocess.Popen[bytes]:
        self.folder.mkdir(parents=True, exist_ok=True)
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"} | environment
        root = str(Path(__file__).parents[1])  # where the scripts find the toys
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), root]))
        with (self.folder / "log.txt").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, *self.command], stdout=log, stderr=log, env=env
            )

    def last_words(self) -> str:
        log = self.folder / "log.txt"
        lines = log.read_text(errors="replace").strip().splitlines() if log.exists() else []
        errors = [line for line in lines if "error" in line.lower()]
        return f"{(errors or lines or ['it wrote nothing'])[-1].strip()} (see {log})"


def locally(jobs: list[Job], slots: int, gpus: int) -> Iterator[tuple[Job, bool]]:
    """Keep the slots busy, and give each job as it ends. On a signal, every job saves and stops."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    queue, running = jobs[::-1], dict[int, tuple[Job, subprocess.Popen[bytes]]]()
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while queue or running:
            for slot in range(slots):
                if slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    yield job, process.returncode == 0
                if slot not in running and queue:
                    gpu = {"CUDA_VISIBLE_DEVICES": names[slot % gpus]} if gpus else {}
                    running[slot] = queue[-1], queue.pop().start(**gpu)
            time.sleep(0.1)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.wait()
        signal.signal(signal.SIGTERM, handler)


class SlurmTask:
    """A job as submitit runs it. Warned of pre-emption or the time limit, it saves and requeues."""

    def __call__(self, job: Job) -> bool:
        warning = signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the script inherits this
        self.process = job.start()
        signal.signal(signal.SIGUSR2, warning)
        while self.process.poll() is None:  # not wait(), whose lock the signal handler would need
            time.sleep(0.2)
        if self.process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(600)  # Slurm is ending the job; a result now would read as a failure
        return self.process.returncode == 0

    def checkpoint(self, job: Job) -> Any:
        import submitit

        self.process.terminate()
        self.process.wait()
        return submitit.helpers.DelayedSubmission(SlurmTask(), job)


def on_slurm(jobs: list[Job], out: Path, needs: dict[str, Any]) -> Iterator[tuple[Job, bool]]:
    try:
        import cloudpickle
        import submitit
    except ImportError:
        raise SystemExit("error: --slurm needs `pip install submitit`") from None
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the nodes can't import it
    try:
        executor = submitit.AutoExecutor(out / "slurm", "slurm", slurm_max_num_timeout=1_000)
        executor.update_parameters(name="osc", **{key: x for key, x in needs.items() if x})
        submitted = executor.map_array(SlurmTask(), jobs) if jobs else []
    except RuntimeError as error:
        raise SystemExit(f"error: Slurm did not take the jobs: {error}") from None
    try:
        for done in submitit.helpers.as_completed(submitted, poll_frequency=5):
            yield jobs[submitted.index(done)], done.exception() is None and done.result()
    finally:  # left running, they would share their folders with the jobs of the next attempt
        for job in submitted:
            if not job.done():
                job.cancel(check=False)
