"""The training state of a real model: frozen weights, and Muon."""

import json

from . import BINARY, MIB, MODEL, output, python_with, require, weights_file


def bench_optimizer(flags: str) -> dict[str, float]:
    report: dict[str, float] = json.loads(
        output(BINARY, "bench", "optimizer", weights_file(), "--json", *flags.split())
    )
    return report


def frozen_memory(_sample: bool) -> None:
    for shards in 1, 2, 4:
        report = bench_optimizer(f"--mesh 1x{shards} --lora 8")
        state = 1.1 * (2 * report["frozen"] + 16 * report["trainable"]) / MIB
        # A rank that has shards also has the unit in use and the next one whole.
        whole_units = 0 if shards == 1 else shards * 2 * 2 * report["largest_unit"] / MIB
        used = report["total_mib"]
        require(
            used <= state + whole_units,
            f"on 1x{shards} the ranks use {used:.0f} MiB, of {state:.0f} and {whole_units:.0f} for units",
        )


def muon_speed(_sample: bool) -> None:
    ours = bench_optimizer("--mesh 1x2 --muon --steps 2")["optimizer_ms"] / 1e3
    torchrun = [f"{python_with('torch', 'transformers')}/torchrun", "--standalone", "--nproc-per-node=2"]
    theirs = float(output(*torchrun, "scripts/peers/muon.py", "time", MODEL, OMP_NUM_THREADS="1").split()[-1])
    require(ours < theirs, f"on 1x2 Muon and AdamW take {ours:.1f} s, and {theirs:.1f} s under FSDP2")


ALL = [frozen_memory, muon_speed]
