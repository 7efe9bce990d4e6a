"""`devicemesh train` and the `finetune` example on a real model, against `transformers` and FSDP2."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from . import BINARY, FEATURES, MODEL, PROFILE, example, output, python_with, ranks_of, require

RATE = "1e-4"


@dataclass
class Cost:
    """The median step but for the first, and a rank's peak resident size."""

    seconds: float
    mib: float


@contextmanager
def workplace() -> Iterator[Path]:
    """A new folder, with the manual as text.txt."""
    with TemporaryDirectory(dir="target") as folder:
        pages = sorted(Path("docs").glob("*.md"))
        Path(folder, "text.txt").write_text("".join(page.read_text() for page in pages))
        yield Path(folder)


def train(flags: str) -> list[str]:
    return [BINARY, "train", "--device", "cpu", *flags.split()]


def on_text(folder: Path, length: int = 128) -> str:
    return f"--text {folder}/text.txt --seq-len {length} --lr {RATE} --no-shuffle"


def finetune(flags: str) -> list[str]:
    output(
        "cargo",
        "build",
        "--quiet",
        f"--profile={PROFILE}",
        f"--features={FEATURES},candle",
        "--example=finetune",
    )
    return example("finetune", flags)


def steps(command: list[str]) -> list[list[float]]:
    lines = (line.split() for line in output(*command).splitlines() if line.startswith("step "))
    return [[float(words[3]), float(words[5])] for words in lines]


def peer(job: str, model: str | Path, folder: Path, *rest: str, length: int = 128, ranks: int = 0) -> str:
    """What `llama.py` prints for batches of 2, under torchrun if there are ranks."""
    programs = python_with("torch", "transformers")
    start = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    arguments = ["scripts/peers/llama.py", job, str(model), f"{folder}/text.txt", str(length), "2", *rest]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} if ranks else {}
    return output(f"{programs}/{start[0]}", *start[1:], *arguments, **variables).splitlines()[-1]


def real_values(_sample: bool) -> None:
    with workplace() as folder:
        *theirs, ninth = json.loads(peer("train", MODEL, folder, "9", RATE))
        for name, command in ("train", train), ("finetune", finetune):
            ours = steps(command(f"{on_text(folder)} --mesh 1x2 --steps 8 --out {folder}/{name}"))
            pairs = (pair for step in zip(ours, theirs, strict=True) for pair in zip(*step, strict=True))
            off = max(abs(found / expected - 1) for found, expected in pairs)
            require(
                off < 1e-4, f"{name}: 8 steps' losses and norms are within {off:.1e} of those of transformers"
            )

        reloaded = steps(train(f"{on_text(folder)} --model {folder}/train --steps 1"))[0]
        for step, (expected, _) in ("1", reloaded), ("9", ninth):
            found = json.loads(peer("loss", folder / "train", folder, step))
            same = abs(found["loss"] / expected - 1) < 1e-3 and found["dtype"] == "torch.float32"
            require(same, f"on batch {step}, transformers gives the result {found}, for {expected}")


def exports(_sample: bool) -> None:
    with workplace() as folder:
        models = sorted(config.parent for config in Path("tests/reference/llama").glob("*/config.json"))
        small = (
            "--data tests/reference/llama/text.txt --seq-len 17 --batch 7 --no-shuffle --lr 0.01 --steps 7"
        )
        for model in models:
            output(*train(f"{small} --model {model} --out {folder}/{model.name}"))
        python = f"{python_with('torch', 'transformers')}/python"
        errors = json.loads(output(python, "scripts/peers/llama.py", "exports", str(folder)))
        require(
            len(errors) == len(models) and max(errors.values()) < 1e-4,
            f"transformers loads each architecture's export, and its next loss is off by {errors}",
        )


def peak_mib(command: list[str]) -> float:
    """The largest proportional set size of any rank, sampled from outside."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            # A rank may end at any moment.
            with suppress(OSError):
                for pid in ranks_of(job.pid).values():
                    sizes = re.findall(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)
                    peak = max([peak, *map(int, sizes)])
            time.sleep(0.02)
    assert job.returncode == 0 and peak > 0, command
    return peak / 1024


def sharded_memory(_sample: bool) -> None:
    peaks = []
    for strategy in "hsdp", "ddp":
        with workplace() as folder:
            flags = (
                f"{on_text(folder)} --mesh 1x4 --batch 4 --strategy {strategy} --checkpoint {folder}/series"
            )
            runs = f"{flags} --steps 2", f"{flags} --steps 3 --out {folder}/out"
            peaks.append(max(peak_mib(train(run)) for run in runs))
    hsdp, ddp = peaks
    require(hsdp <= 0.6 * ddp, f"on 1x4 a rank peaks at {hsdp:.0f} MiB, {hsdp / ddp:.0%} of DDP's {ddp:.0f}")


def cost(command: list[str], threads: int = 1) -> Cost:
    start = ["env", f"DEVICEMESH_THREADS={threads}"]
    progress = subprocess.run([*start, *command], check=True, capture_output=True, text=True).stderr
    found = re.findall(r" in ([\d.]+) s, .* peak (\d+) MiB", progress)
    return Cost(median(float(seconds) for seconds, _ in found[1:] or found), float(found[-1][1]))


def long_sequences(_sample: bool) -> None:
    with workplace() as folder:
        flags = "--mesh 1x1 --batch 1 --steps 1"
        none, short, long = (cost(train(f"{on_text(folder, n)} {flags}"), 2).mib for n in (2, 800, 8000))
    growth = (long - none) / (short - none)
    require(
        growth <= 11,
        f"activations take {short - none:.0f} MiB at 800 tokens, {growth:.1f} times that at 8,000",
    )


def steps_at(length: int) -> int:
    return 7 if length < 512 else 4


def our_cost(length: int, with_candle: bool = False) -> Cost:
    with workplace() as folder:
        flags = f"{on_text(folder, length)} --mesh 1x2 --steps {steps_at(length)}"
        return cost(finetune(flags) if with_candle else train(flags))


def one_rank(length: int, threads: int) -> float:
    with workplace() as folder:
        return cost(train(f"{on_text(folder, length)} --mesh 1x1 --batch 1 --steps 3"), threads).seconds


def fsdp_cost(length: int, job: str = "fsdp") -> Cost:
    """Its memory is what it has above its idle process."""
    with workplace() as folder:
        report = json.loads(peer(job, MODEL, folder, str(steps_at(length)), RATE, length=length, ranks=2))
    return Cost(median(report["seconds"][1:]), report["peak_mib"] - report["idle_mib"])


ALL = [real_values, exports, sharded_memory, long_sequences]
