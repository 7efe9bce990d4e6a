"""Pre-emption as schedulers do it, and our launcher against the installed torchrun."""

import json
import os
import random
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from . import BINARY, example, output, python_with, require
from .hosts import make_hosts

UNFINISHED = "the run is unfinished: it was pre-empted after step"

# Prints the names of each of torchrun's flags, with whether it takes a value and whether it has a variable.
DESCRIBE_FLAGS = """
import json
from torch.distributed.argparse_util import check_env, env
from torch.distributed.run import get_args_parser
flags = [it for it in get_args_parser()._actions if it.option_strings and it.dest != "help"]
print(json.dumps([[it.option_strings, it.nargs != 0, isinstance(it, (env, check_env))] for it in flags]))
"""


def endless(folder: Path, mesh: str) -> list[str]:
    return example("hsdp", f"--mesh {mesh} --batch 16 --steps 1000000 --checkpoint {folder}/run")


def latest_step(folder: Path) -> int:
    manifests = folder.glob("run/step-*/manifest.json")
    return max((int(path.parent.name.removeprefix("step-")) for path in manifests), default=0)


def wait_for(holds: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 120
    while not holds():
        if time.monotonic() > deadline:
            require(False, what)
        time.sleep(0.01)


def has_begun(log: Path) -> bool:
    return log.exists() and re.search("step 1 |resumed from", log.read_text()) is not None


def preempt_pipeline(command: list[str], log: Path, delay: float) -> int:
    """Sends SIGTERM to the process group of `COMMAND 2>&1 | tee LOG`, and returns the command's status."""
    log.unlink(missing_ok=True)
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, process_group=0)
    with (
        job,
        subprocess.Popen(["tee", log], stdin=job.stdout, stdout=subprocess.DEVNULL, process_group=job.pid),
    ):
        try:
            assert job.stdout is not None
            job.stdout.close()
            wait_for(lambda: has_begun(log), f"{shlex.join(command)} begins to train")
            time.sleep(delay)
            os.killpg(job.pid, signal.SIGTERM)
            return job.wait(timeout=120)
        finally:
            job.kill()


def preemptions(sample: bool) -> None:
    chance, trials = random.Random(1), 4 if sample else 20
    ways = [
        ([], "2x2"),
        ([BINARY, "run", "--nproc-per-node=2"], "1x2"),
        ([], "1"),
        (["env", "RANK=0", "WORLD_SIZE=1"], "1"),
    ]
    with TemporaryDirectory() as name:
        folder = Path(name)
        for trial in range(trials):
            (launcher, mesh), before = ways[trial % len(ways)], latest_step(folder)
            command = [*launcher, *endless(folder, mesh)]
            status = preempt_pipeline(command, folder / "log", chance.uniform(0, 0.5))
            if status != 143 or latest_step(folder) <= before:
                found = f"status {status}, and went from step {before} to {latest_step(folder)}"
                require(False, f"trial {trial}, {shlex.join(command)}, gave {found}")
    print(f"  ok: {trials} times, SIGTERM to the whole pipeline left a later checkpoint and status 143")


def torchrun_s_flags(_sample: bool) -> None:
    python = f"{python_with('torch', 'numpy')}/python"
    reference = Path("docs/reference.md").read_text()
    tables = re.findall(r"^\| (?:torchrun's flag|Has no effect|Is refused) \|.*?\n\n", reference, re.M | re.S)
    cells = " ".join(row.split("|")[1] for table in tables for row in table.strip().splitlines())
    flags: list[tuple[list[str], bool, bool]] = json.loads(output(python, "-c", DESCRIBE_FLAGS))
    theirs = {name for names, _, _ in flags for name in names if "_" not in name}
    ours = set(re.findall(r"`(--?[a-z-]+)", cells))
    require(ours == theirs, f"the reference has torchrun's {len(flags)} flags; odd ones: {ours ^ theirs}")

    def outcome(words: list[str], variables: dict[str, str]) -> tuple[int, str]:
        command = [BINARY, "run", *words, "sh", "-c", "echo $MASTER_ADDR $ROLE_NAME $TORCHELASTIC_RUN_ID"]
        ended = subprocess.run(command, check=False, capture_output=True, text=True, env=variables)
        return ended.returncode, ended.stdout + re.sub(r"(--|PET_)[\w-]+", "FLAG", ended.stderr)

    for names, takes_value, has_variable in flags:
        # No folder can be made there, and it is no number.
        value = ["/dev/null/x"] if takes_value else []
        outcomes = {outcome([name, *value], dict(os.environ)) for name in names}
        if has_variable:
            variable = "PET_" + max(names, key=len).lstrip("-").replace("-", "_").upper()
            outcomes.add(outcome([], os.environ | {variable: (value or ["1"])[0]}))
        if len(outcomes) != 1 or "unexpected argument" in str(outcomes):
            require(False, f"{names} and their variable differ, or are unknown: {outcomes}")
    print("  ok: each spelling of each, and its variable, has the same result")

    package = Path(output(python, "-c", "import torch; print(torch.__path__[0])").strip(), "distributed")
    sources = [package / "run.py", *package.glob("launcher/*.py"), *package.glob("elastic/**/*.py")]
    variables = {it for path in sources for it in re.findall(r'"(TORCH[A-Z]*_[A-Z_]+)"', path.read_text())}
    missing = sorted(variable for variable in variables if f"`{variable}`" not in reference)
    require(len(variables) > 10 and not missing, f"and its {len(variables)} variables; missing: {missing}")


def preempt(command: list[str], folder: Path, send: Callable[[subprocess.Popen[bytes]], object]) -> str:
    """Requires that the command saves and fails after `send`, and returns its status and output."""
    log, before = folder / "log", latest_step(folder)
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as job:
        try:
            wait_for(lambda: has_begun(log), f"{shlex.join(command)} begins to train")
            send(job)
            status = job.wait(timeout=120)
        finally:
            job.kill()
    said = log.read_text()
    saved = latest_step(folder) > before and f"{UNFINISHED} {latest_step(folder)}\n" in said
    require(saved and status != 0, f"it saves, says so and gives status {status}{'' if saved else said}")
    return f"status {status}\n{said}"


def signal_a_rank(job: subprocess.Popen[bytes]) -> None:
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(children[-1]), signal.SIGTERM)


def preempted_under_torchrun(_sample: bool) -> None:
    torchrun = [f"{python_with('torch', 'numpy')}/torchrun", "--no-python", "--nproc-per-node=2"]
    with TemporaryDirectory() as name:
        folder = Path(name)
        said = preempt([*torchrun, *endless(folder, "2")], folder, signal_a_rank)
        summary = re.search(r"Root Cause.*exitcode *: 143.*traceback : " + UNFINISHED, said, re.S)
        require(summary is not None, "after SIGTERM to a rank, torchrun's summary has 143 and the reason")
        command = [*torchrun, "--signals-to-handle=SIGTERM,SIGUSR1", *endless(folder, "2")]
        preempt(command, folder, lambda job: job.send_signal(signal.SIGUSR1))
        step = latest_step(folder)
        status = preempt_pipeline([*torchrun, *endless(folder, "2")], folder / "log", 0)
        require(status != 0 and latest_step(folder) > step, "so it does behind tee")

    ended = subprocess.run([*torchrun, *example("hsdp")], check=False, capture_output=True, text=True)
    cause = re.search(r"Root Cause.*traceback : .*needs 8 ranks, but this job has 2", ended.stderr, re.S)
    require(cause is not None, "the summary shows the cause of a failure")


def preempted_under_slurm(_sample: bool) -> None:
    with make_hosts(2) as hosts, hosts.slurm() as slurm, TemporaryDirectory() as name:
        folder, on_first = Path(name), [*hosts.on(0), *slurm]
        srun = ["srun", "--job-name=train", "--nodes=2", "--ntasks-per-node=2", *endless(folder, "2x2")]
        scancel = [*on_first, "scancel", "--signal=TERM", "--name=train"]
        said = preempt([*on_first, *srun], folder, lambda _job: output(*scancel))
        require(said.startswith("status 143\n"), "srun passes on the ranks' 143")


SAMPLED: list[Callable[[bool], None]] = [preemptions]
REST = [torchrun_s_flags, preempted_under_torchrun, preempted_under_slurm]
