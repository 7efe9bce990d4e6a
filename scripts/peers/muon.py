"""`torch.optim.Muon`, as the other side.

muon.py record FILE   writes the reference results for the tests
muon.py time MODEL    under torchrun: prints the seconds of Muon and AdamW on a real model under FSDP2
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

SHAPES = [(24, 40), (40, 16)]
STEPS, RATE = 3, 0.02
CONFIGS: list[dict[str, Any]] = [
    {},
    {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
    {"weight_decay": 2.0, "ns_steps": 3, "adjust_lr_fn": "spectral_unclamped"},
]


def values(shape: tuple[int, int], seed: int) -> torch.Tensor:
    """The tests' `noise`."""
    index = torch.arange(shape[0] * shape[1])
    return (index * index + 7 * index + 131 * seed + 1).float().sin().view(shape)


def change(shape: tuple[int, int], config: dict[str, Any]) -> list[int]:
    """What the steps add to the weights, in millionths."""
    weight = torch.nn.Parameter(0.1 * values(shape, 0))
    optimizer = torch.optim.Muon([weight], RATE, **config)
    for step in range(1, STEPS + 1):
        weight.grad = values(shape, step)
        optimizer.step()
    return [round(1e6 * value) for value in (weight - 0.1 * values(shape, 0)).flatten().tolist()]


def seconds_under_fsdp(name: str) -> float:
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in *model.model.layers, model:
        fully_shard(module)
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    rest = [weight for weight in model.parameters() if all(weight is not other for other in matrices)]
    optimizers = torch.optim.Muon(matrices), torch.optim.AdamW(rest, 1e-4, fused=True)
    times = []
    for _ in range(3):
        for weight in model.parameters():
            weight.grad = weight.detach().clone()
        dist.barrier()
        start = time.perf_counter()
        for optimizer in optimizers:
            optimizer.step()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return median(times[1:])


if __name__ == "__main__":
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["record", file]:
            changes = [[change(shape, config) for shape in SHAPES] for config in CONFIGS]
            Path(file).write_text(json.dumps(changes, separators=(",", ":")) + "\n")
        case ["time", name]:
            taken = seconds_under_fsdp(name)
            if dist.get_rank() == 0:
                print(taken)
            dist.destroy_process_group()
        case _:
            sys.exit(__doc__)
