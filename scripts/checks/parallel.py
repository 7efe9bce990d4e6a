"""Tensor, context and pipeline parallelism at the size of real models: memory, resuming and speed."""

import json
import random
import re
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from . import output, python_with, require
from .decoder import Cost, cost, on_text, peak_mib, peer, steps, train, workplace

TOKENS = 1024
# It has 99.8M parameters. PyTorch's pipelines cannot tie weights.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 24000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 10,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
}


@contextmanager
def llama() -> Iterator[Path]:
    """A folder with that config, and random tokens."""
    with TemporaryDirectory(dir="target") as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA))
        tokens = random.Random(1).choices(range(24000), k=1 << 17)
        Path(folder, "tokens.bin").write_bytes(array("H", tokens).tobytes())
        yield Path(folder)


def from_scratch(folder: Path, flags: str, tokens: int = TOKENS) -> list[str]:
    return train(f"--model {folder} --from-scratch --data {folder}/tokens.bin --seq-len {tokens + 1} {flags}")


def our_cost(flags: str, tokens: int = TOKENS) -> Cost:
    with llama() as folder:
        return cost(from_scratch(folder, flags, tokens))


def side_by_side(flags: str) -> float:
    """Half the time of a step when two jobs of one rank run at once. No split of one job can beat it."""
    with ThreadPoolExecutor(2) as jobs:
        return sum(job.seconds for job in jobs.map(our_cost, [flags, flags])) / 4


def pytorch_seconds(kind: str) -> float:
    start = [f"{python_with('torch', 'numpy')}/torchrun", "--standalone", "--nproc-per-node=2"]
    with llama() as folder:
        work = ["benches/peers/parallel.py", kind, f"{folder}/config.json", str(TOKENS)]
        return float(output(*start, *work, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"))


def split_activations(_sample: bool) -> None:
    def activations(mesh: str) -> float:
        with llama() as folder:
            runs = (
                from_scratch(folder, f"--mesh {mesh} --batch 1 --steps 2", tokens) for tokens in (4, 4096)
            )
            few, many = map(peak_mib, runs)
        return many - few

    whole = activations("1")
    for mesh in "tp=4", "cp=4":
        own = activations(mesh)
        finding = (
            f"with {mesh} and 4,096 tokens, activations take {own:.0f} MiB, {own / whole:.1%} of {whole:.0f}"
        )
        require(own <= 0.3 * whole, finding)


def planned_memory(_sample: bool) -> None:
    for flags in [
        "--mesh tp=4 --batch 1",
        "--mesh cp=4 --batch 1",
        "--mesh pp=4 --batch 4",
        "--mesh pp=2,shard=2 --batch 8 --interleave 2",
        "--mesh pp=2,cp=2,tp=2 --batch 2",
        "--mesh replicate=2,shard=2,tp=2 --batch 4 --recompute",
    ]:
        with llama() as folder:
            command = from_scratch(folder, f"{flags} --steps 2")
            said = re.search(r"a rank needs about ([\d.]+) (MiB|GiB)", output(*command, "--dry-run"))
            assert said is not None
            planned, measured = float(said[1]) * (1024 if said[2] == "GiB" else 1), peak_mib(command)
        require(
            abs(planned / measured - 1) < 0.15, f"{flags}: planned {planned:.0f} MiB, measured {measured:.0f}"
        )


def moving_run(_sample: bool) -> None:
    meshes = "pp=2,shard=2,tp=3", "replicate=2,cp=3,tp=2", "pp=3,shard=3", "pp=2,replicate=2,cp=2,tp=2"
    with workplace() as folder:
        flags = on_text(folder, 64)
        *undisturbed, (next_loss, _) = steps(train(f"{flags} --mesh 1 --steps 9"))
        moved = []
        for number, mesh in enumerate(meshes, 1):
            out = f"--out {folder}/out" * (mesh == meshes[-1])
            moved += steps(
                train(f"{flags} --mesh {mesh} --steps {2 * number} --checkpoint {folder}/series {out}")
            )
        off = [max(abs(a[at] / b[at] - 1) for a, b in zip(moved, undisturbed, strict=True)) for at in (0, 1)]
        require(
            max(off) < 1e-5,
            f"over {meshes}, SmolLM2's losses are within {off[0]:.1e}, and its norms {off[1]:.1e}",
        )
        found = json.loads(peer("loss", folder / "out", folder, "9", length=64))["loss"]
        require(
            abs(found / next_loss - 1) < 1e-5,
            f"transformers gives its export the loss {found}, for {next_loss}",
        )


ALL = [split_activations, planned_memory, moving_run]
