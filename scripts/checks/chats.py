"""`devicemesh train` on chats and on large data, against `transformers`, PEFT and TensorBoard."""

import json
import os
import re
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from . import MODEL, output, python_with, require
from .decoder import Cost, peak_mib, steps, train

SMALL = "tests/reference/chat"
LORA = "--lora 8 --lora-alpha 16 --lora-targets all-linear --lr 1e-3 --batch 8"


@contextmanager
def workplace(chats: int = 64) -> Iterator[Path]:
    """A new folder, with the recipes' data."""
    with TemporaryDirectory(dir="target") as folder:
        output("scripts/make-data", folder, f"--chats={chats}")
        yield Path(folder)


def cached_in(folder: Path, flags: str) -> list[str]:
    """Scans go to the folder, and models stay where they are."""
    models = os.environ.get("HF_HOME", "~/.cache/huggingface")
    return ["env", f"HF_HOME={models}", f"XDG_CACHE_HOME={folder.resolve()}", *train(flags)]


def peer(*arguments: object, ranks: int = 0) -> Any:  # noqa: ANN401
    """What `chat.py` prints, under torchrun if there are ranks."""
    programs = python_with("torch", "transformers", "peft", "tensorboard")
    start = ["torchrun", "--standalone", f"--nproc-per-node={ranks}"] if ranks else ["python"]
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} if ranks else {}
    command = [f"{programs}/{start[0]}", *start[1:], "scripts/peers/chat.py", *map(str, arguments)]
    return json.loads(["null", *output(*command, **variables).splitlines()][-1])


def scanned(folder: Path) -> list[list[list[int]]]:
    """The tokens and labels of all sequences in the folder's one scan."""
    (file,) = folder.glob("devicemesh/*.scan")
    contents = file.read_bytes()
    footer = json.loads(contents[-8 - struct.unpack("Q", contents[-8:])[0] : -8])
    sequences: list[list[list[int]]] = []
    for word in struct.unpack_from(f"{footer['tokens']}I", contents):
        if word >> 30 & 1:
            sequences.append([[], []])
        sequences[-1][0].append(word & 0xFFFFFF)
        sequences[-1][1].append(word & 0xFFFFFF if word >> 31 else -100)
    return sequences


def real_templates(_sample: bool) -> None:
    python_with("--no-deps", "trl")
    with workplace() as folder:
        peer("templates", MODEL, folder / "models")
        models = [MODEL, *sorted(map(str, (folder / "models").iterdir()))]
        with_tools = [model for model in models if re.search("qwen|llama3_", model)]
        numbers = {"role": "assistant", "content": "So:\n\n1. x =  12345\n\n    2. It's Ärger"}
        last = json.dumps({"messages": [{"role": "user", "content": "Steps?"}, numbers]})
        (folder / "mixed.jsonl").write_text(Path(SMALL, "chats.jsonl").read_text() + last)
        for file, chosen in (f"{folder}/mixed.jsonl", models), (f"{SMALL}/tools.jsonl", with_tools):
            for model, chats in zip(chosen, peer("tokens", file, *chosen), strict=True):
                cache = folder / f"{Path(model).name}-{Path(file).stem}"
                output(*cached_in(cache, f"--model {model} --data {file} --from-scratch --dry-run"))
                theirs = [sequence for chat in chats for sequence in chat]
                finding = f"{Path(model).name}: {len(chats)} chats give their {len(theirs)} sequences"
                require(scanned(cache) == theirs, finding)


def chat_values(_sample: bool) -> None:
    with workplace() as folder:
        peer("new-adapter", MODEL, folder / "adapter")
        file = f"{SMALL}/chats.jsonl"
        for name, adapter in ("in full", []), ("with LoRA", [folder / "adapter"]):
            theirs = peer("train", MODEL, file, 2, 8, "1e-4", *adapter)
            flags = f"--data {file} --no-shuffle --steps 8 --mesh 1x3" + "".join(
                f" --adapter {it}" for it in adapter
            )
            ours = steps(cached_in(folder, flags))
            pairs = (pair for step in zip(ours, theirs, strict=True) for pair in zip(*step, strict=True))
            off = max(abs(found / expected - 1) for found, expected in pairs)
            require(off < 1e-4, f"SmolLM2 {name}: 8 steps' losses and norms are within {off:.1e} of theirs")


def learns_a_style(_sample: bool) -> None:
    question, style = "What is the capital of Spain?", r"Hoo! .*Madrid.* So says the owl\."
    with workplace() as folder:
        flags = (
            f"--data {folder}/chats.jsonl --validate {folder}/held-out.jsonl --validate-every 4 {LORA}"
            f" --epochs 1 --metrics {folder}/metrics --checkpoint {folder}/series"
        )
        printed = output(*cached_in(folder, f"{flags} --out {folder}/adapter"), "--prompt", question)
        output(*cached_in(folder, f"{flags} --merge --out {folder}/merged"))
        losses = [float(loss) for loss in re.findall(r"^validation \d+ loss (.*)", printed, re.M)]
        require(losses[-1] < losses[0] / 2, f"the validation loss goes {losses}")
        answers = {
            "our": re.findall("^answer: (.*)", printed, re.M)[0],
            "PEFT's": peer("answer", MODEL, question, folder / "adapter"),
            "the merged model's": peer("answer", folder / "merged", question),
        }
        for whose, answer in answers.items():
            require(bool(re.fullmatch(style, answer)), f"{whose} answer is {answer!r}")
        scalars = peer("events", folder / "metrics")
        lines = [json.loads(line) for line in (folder / "metrics/metrics.jsonl").read_text().splitlines()]
        names = set(lines[-1]) - {"step", "time"}
        written = {
            name: [
                [it["step"], *struct.unpack("f", struct.pack("f", it[name]))] for it in lines if name in it
            ]
            for name in names
        }
        require(scalars == written, f"TensorBoard reads {len(lines)} steps of {sorted(names)}")


def measured(command: list[str]) -> Cost:
    """The time of the whole command, and the peak resident size of its largest process."""
    script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        " print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.monotonic()
    kib = int(output("python3", "-c", script, *command))
    return Cost(time.monotonic() - start, kib / 1024)


def large_data(_sample: bool) -> None:
    costs = []
    for chats in 10_000, 100_000:
        with workplace(chats) as folder:
            command = cached_in(folder, f"--model {SMALL}/model --data {folder}/chats.jsonl --steps 1")
            costs.append([measured(command) for _ in ("scanning", "cached")])
    (small, _), (large, cached) = costs
    require(
        large.seconds <= 11 * small.seconds and large.mib <= 2 * small.mib,
        f"a first step on 10,000 chats takes {small}, on 100,000 {large}, and again {cached}",
    )


def sparse_tokens(_sample: bool) -> None:
    with workplace() as folder:
        peaks = []
        for size in 1 << 16, 64 << 30:
            with (folder / "tokens.bin").open("wb") as file:
                file.truncate(size)
            peaks.append(peak_mib(train(f"--model {SMALL}/model --data {folder}/tokens.bin --steps 500")))
    require(
        peaks[1] - peaks[0] < 3, f"a rank takes {peaks[0]:.1f} MiB on 64 KiB, and {peaks[1]:.1f} on 64 GiB"
    )


STEPS = 6


def our_lora() -> Cost:
    """The time for a sample, over all steps but the first, and the peak resident size."""
    with workplace() as folder:
        command = cached_in(folder, f"--data {folder}/chats.jsonl {LORA} --no-shuffle --steps {STEPS}")
        progress = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    found = re.findall(r" in ([\d.]+) s, .* peak (\d+) MiB", progress)
    return Cost(sum(float(seconds) for seconds, _ in found[1:]) / 8 / (STEPS - 1), float(found[-1][1]))


def peft_lora(job: str) -> Cost:
    with workplace() as folder:
        report = peer(job, MODEL, folder / "chats.jsonl", 8, STEPS, ranks=2)
    return Cost(sum(report["seconds"][1:]) / 8 / (STEPS - 1), report["peak_mib"])


ALL = [real_templates, chat_values, learns_a_style, large_data, sparse_tokens]
