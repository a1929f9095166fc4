"""Run algorithms × tasks × seeds, then print the table.

    python benchmark/run.py quick

    python benchmark/run.py table1 table2 --slurm PARTITION --gpus 1

    python benchmark/run.py --algorithms osc td3_bc --tasks hopper-medium --stand-in --steps 50_000

The first words may name suites of suites.py, such as quick, methods or table1. Any flag not
listed here goes to the scripts that have it. Run the same command again to go on after a break.
"""

import dataclasses
import importlib
import itertools
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

sys.path[:0] = [str(ROOT := Path(__file__).parents[1]), str(ROOT / "algorithms")]

import osc
import torch
import tyro

from benchmark import collect, launch, machine, results, table
from benchmark.suites import SUITES, Suite

Flags = dict[str, list[str]]  # by the name of the setting, the words that set it


@dataclass
class Args:
    algorithms: tuple[str, ...] = ()  # the scripts to run; with a suite, which of its own
    tasks: tuple[str, ...] = ()  # D4RL tasks, Minari ids, pendulum, toys or grid
    seed: int = 0  # the first seed
    num_seeds: int | None = None  # by default the suite's own number, or 3
    stand_in: bool = False  # collect labelled stand-in data in place of D4RL's
    policies: Path | None = None  # for stand-ins: see collect.py
    rows: int | None = None  # for stand-ins: see collect.py
    out: Path | None = None  # by default runs/SUITE; with several suites, OUT/SUITE
    jobs: int | None = None  # jobs at once; by default one for each GPU, or else for each core
    seeds_per_job: int | None = None  # trained as one stack; by default all on a GPU, else 1
    dry_run: bool = False  # only list the commands
    slurm: str | None = None  # submit to this Slurm partition
    gpus: int = 0  # GPUs for each Slurm job: 0 or 1
    minutes: int = 240  # a Slurm job's time limit, at which it is saved and queued again
    memory_gb: int = 8  # a Slurm job's memory


def split_flags(words: list[str]) -> Flags:
    flags: Flags = {}
    for word in words:
        if word.startswith("--"):
            name = word[2:].split("=")[0].removeprefix("no-").replace("-", "_")
            flags[name] = [word]
        else:
            osc.require(flags, f"unknown suite {word}; there are {', '.join(SUITES)}")
            flags[name].append(word)
    return flags


def choose_suite(name: str | None, args: Args) -> Suite:
    scripts = machine.scripts()
    for algorithm in args.algorithms:
        osc.require(
            algorithm in scripts, f"no algorithm {algorithm}; there are {', '.join(scripts)}"
        )
    suite = SUITES[name] if name else Suite({a: a for a in args.algorithms}, [], seeds=3)
    wanted = args.algorithms or scripts
    methods = {label: line for label, line in suite.methods.items() if line.split()[0] in wanted}
    tasks = list(dict.fromkeys(osc.d4rl_task(task) or task for task in args.tasks or suite.tasks))
    for task in tasks:
        if not (task in ("grid", *collect.SCRIPTED) or osc.d4rl_task(task) or osc.is_minari(task)):
            osc.make_env(task)
            raise osc.InputError(f"{task} is a simulator with no data of its own")
    seeds, rows = args.num_seeds or suite.seeds, args.rows or suite.rows
    return dataclasses.replace(suite, methods=methods, tasks=tasks, seeds=seeds, rows=rows)


def stand_in(task: str, suite: Suite, args: Args) -> collect.Args | None:
    wanted = args.stand_in or args.policies or suite.rows or suite.stand_in
    if not (task in collect.SCRIPTED or (wanted and osc.d4rl_task(task))):
        return None
    return collect.Args(task, None if task in collect.SCRIPTED else args.policies, rows=suite.rows)


def flags_of(script: str) -> set[str]:
    known = {field.name for field in dataclasses.fields(importlib.import_module(script).Args)}
    return known - {"env", "dataset", "resume", "start_from"}  # these are the runner's to set


def plan(suite: Suite, args: Args, extra: Flags, out: Path, on_gpu: bool) -> list[launch.Job]:
    jobs = []
    for label, line in suite.methods.items():
        script, *words = line.split()
        flags = split_flags(words) | {k: x for k, x in extra.items() if k in flags_of(script)}
        for task in suite.tasks:
            data = stand_in(task, suite, args)
            source = ["--env", data.env, "--dataset", str(data.path)] if data else ["--env", task]
            if "antmaze" in task and not on_gpu and "eval_workers" not in flags:
                source += ["--eval-workers", "0"]  # no core is spare
            size = args.seeds_per_job or (suite.seeds if on_gpu or task == "grid" else 1)
            for first in range(args.seed, args.seed + suite.seeds, size):
                count = min(size, args.seed + suite.seeds - first)
                folder = out / (data.path.stem if data else task) / label / f"from{first}"
                command = [machine.script(script), *source, *sum(flags.values(), [])]
                command += ["--seed", str(first), "--num-seeds", str(count), "--out", str(folder)]
                jobs.append(launch.Job(task, folder, [*command, "--resume"]))
    return jobs


def finished(job: launch.Job) -> bool:
    """Whether this very command ran to its end. With other flags, the script decides what to do."""
    try:
        found = [results.read(path) for path in job.folder.glob("seed*/result.json")]
    except (ValueError, OSError):
        return False
    return bool(found) and all(
        r["status"] == "finished" and r["command"] == str(job) for r in found
    )


def choose_suites(names: list[str], args: Args) -> dict[Path, Suite]:
    """Each suite, by the folder for its runs."""
    if len(names) > 1:
        suites = {(args.out or Path("runs")) / name: choose_suite(name, args) for name in names}
    else:
        name = names[0] if names else None
        suites = {args.out or Path("runs", name or "custom"): choose_suite(name, args)}
    suites = {out: suite for out, suite in suites.items() if suite.methods and suite.tasks}
    osc.require(suites, "nothing to run: name a suite, or give --algorithms and --tasks")
    return suites


def fetch(task: str, data: collect.Args | None) -> None:
    """Get a task's data now, so that its jobs do not race to."""
    if data:
        if not data.path.exists():
            collect.collect(data)
    elif osc.d4rl_task(task):
        osc.fetch_d4rl(task)
    elif task != "grid":
        osc.open_minari(task, simulate=True)


@osc.short_errors()
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else list(argv)
    names = list(itertools.takewhile(SUITES.__contains__, argv))
    argv = argv[len(names) :]
    args, words = tyro.cli(Args, args=argv, description=__doc__, return_unknown_args=True)
    for key in "num_seeds", "rows", "jobs", "seeds_per_job", "minutes", "memory_gb":
        osc.require((x := getattr(args, key)) is None or x > 0, f"{osc.flag(key)} must be above 0")
    extra, suites = split_flags(words), choose_suites(names, args)
    scripts = {line.split()[0] for suite in suites.values() for line in suite.methods.values()}
    for name in extra.keys() - set().union(*map(flags_of, scripts)):
        raise osc.InputError(f"{extra[name][0]} is not a flag that can go to these scripts")
    value = {name: "=".join(words).split("=")[-1] for name, words in extra.items()}
    threads = int(value["threads"]) if value.get("threads", "").isdigit() else 1
    gpus = 0 if value.get("device") == "cpu" else torch.cuda.device_count()
    on_gpu = bool(args.gpus if args.slurm else gpus)
    plans = {out: plan(suite, args, extra, out, on_gpu) for out, suite in suites.items()}
    jobs = sum(plans.values(), [])
    if args.dry_run:
        print(*jobs, sep="\n")
        return
    plans = {out: [job for job in planned if not finished(job)] for out, planned in plans.items()}
    done = len(jobs) - sum(map(len, plans.values()))
    print(f"{len(jobs)} jobs, of which {done} are finished already")
    waiting, failed = [], {}
    for out, suite in suites.items():
        for task in dict.fromkeys(job.task for job in plans[out]):
            try:
                fetch(task, stand_in(task, suite, args))
            except osc.InputError as error:
                failed[f"the data of {task}"] = str(error)
        waiting += [job for job in plans[out] if f"the data of {job.task}" not in failed]
    if args.slurm:
        needs = {
            "slurm_partition": args.slurm,
            "timeout_min": args.minutes,
            "mem_gb": args.memory_gb,
        }
        needs |= {
            "cpus_per_task": threads + 4 * args.gpus,
            "slurm_array_parallelism": args.jobs or 256,
        }
        needs["gpus_per_node"] = args.gpus
        outcomes = launch.on_slurm(waiting, next(iter(suites)), needs)
    else:
        slots = args.jobs or gpus or max(1, machine.cores() // max(1, threads))
        outcomes = launch.locally(waiting, slots, gpus)
    for count, (job, succeeded) in enumerate(outcomes, 1):
        print(
            f"[{count}/{len(waiting)}] {'finished' if succeeded else 'FAILED'} {job.folder}",
            flush=True,
        )
        if not succeeded:
            failed[str(job.folder)] = job.last_words()
    errors = [f"error: {what} failed: {why}" for what, why in failed.items()]
    for out in [out for out in suites if any(out.rglob("result.json"))]:
        print()
        try:
            table.show((out,))
        except SystemExit as error:  # the other suites still get their tables
            errors.append(str(error))
        plot = ["python", machine.short(ROOT / "benchmark/plot.py"), str(out)]
        print(f"\nto draw them: {shlex.join(plot)}")
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
