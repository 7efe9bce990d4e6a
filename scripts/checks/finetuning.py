"""The `finetune` example on a real model, against `transformers` and FSDP2."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from . import MODEL, example, output, python_with, ranks_of, require

LENGTH, RATE = "128", "1e-4"


@contextmanager
def workplace() -> Iterator[Path]:
    """A new folder, with the manual as text.txt."""
    output("cargo", "build", "--release", "--quiet", "--features", "candle", "--example", "finetune")
    with TemporaryDirectory(dir="target") as folder:
        pages = sorted(Path("docs").glob("*.md"))
        Path(folder, "text.txt").write_text("".join(page.read_text() for page in pages))
        yield Path(folder)


def finetune(folder: Path, flags: str) -> list[str]:
    return example(
        "finetune", f"--text {folder}/text.txt --seq-len {LENGTH} --lr {RATE} --no-shuffle {flags}"
    )


def steps(command: list[str]) -> list[list[float]]:
    lines = (line.split() for line in output(*command).splitlines() if line.startswith("step "))
    return [[float(words[3]), float(words[5])] for words in lines]


def peer(job: str, model: str | Path, folder: Path, *rest: str, ranks: int = 0) -> str:
    """What `llama.py` prints for batches of 2, under torchrun if there are ranks."""
    programs = python_with("torch", "transformers")
    start = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    arguments = ["scripts/peers/llama.py", job, str(model), f"{folder}/text.txt", LENGTH, "2", *rest]
    variables = {"OMP_NUM_THREADS": "1"} if ranks else {}
    return output(f"{programs}/{start[0]}", *start[1:], *arguments, **variables).splitlines()[-1]


def finetune_values(_sample: bool) -> None:
    with workplace() as folder:
        ours = steps(finetune(folder, f"--mesh 1x2 --batch 2 --steps 5 --out {folder}/out"))
        *theirs, sixth = json.loads(peer("train", MODEL, folder, "6", RATE))
        pairs = (pair for step in zip(ours, theirs, strict=True) for pair in zip(*step, strict=True))
        off = max(abs(found / expected - 1) for found, expected in pairs)
        require(off < 1e-3, f"5 steps' losses and norms are within {off:.1e} of those of transformers")

        reloaded = steps(finetune(folder, f"--model {folder}/out --batch 2 --steps 1"))[0]
        for step, (expected, _) in ("1", reloaded), ("6", sixth):
            found = json.loads(peer("loss", folder / "out", folder, step))
            same = abs(found["loss"] / expected - 1) < 1e-3 and found["dtype"] == "torch.float32"
            require(same, f"on batch {step}, transformers gives the result {found}, for {expected}")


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


def finetune_memory(_sample: bool) -> None:
    peaks = []
    for strategy in "hsdp", "ddp":
        with workplace() as folder:
            flags = f"--mesh 1x4 --batch 4 --strategy {strategy} --checkpoint {folder}/series"
            runs = f"{flags} --steps 2", f"{flags} --steps 3 --out {folder}/out"
            peaks.append(max(peak_mib(finetune(folder, run)) for run in runs))
    hsdp, ddp = peaks
    require(hsdp <= 0.6 * ddp, f"on 1x4 a rank peaks at {hsdp:.0f} MiB, {hsdp / ddp:.0%} of DDP's {ddp:.0f}")


def our_step() -> float:
    """In seconds. The first is left out."""
    with workplace() as folder:
        command = finetune(folder, "--mesh 1x2 --batch 2 --steps 5")
        progress = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return median(map(float, re.findall(r" in ([\d.]+) s,", progress)[1:]))


def fsdp_step() -> float:
    with workplace() as folder:
        return float(median(json.loads(peer("fsdp", MODEL, folder, "5", RATE, ranks=2))[1:]))


ALL = [finetune_values, finetune_memory]
