"""PyTorch's side of the comparison. It runs under torchrun, and prints one line of JSON.

pytorch.py all-reduce BYTES CALLS   over Gloo
pytorch.py hsdp|ddp RxS STEPS       the model of `devicemesh bench step`
    ... cuda WIDTH ROWS             the same on GPUs, over NCCL, with that size
pytorch.py async-save MB FOLDER     the state of `devicemesh bench checkpoint`, under FSDP2
pytorch.py mesh                     builds 2x4, and ends
"""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

LAYERS, WIDTH, ROWS = 8, 2048, 32


def seconds(call: Callable[[], object], count: int) -> float:
    times = [time.perf_counter()]
    for _ in range(count):
        call()
        times.append(time.perf_counter())
    return median(end - start for start, end in zip(times, times[1:], strict=False))


def mib(device: str) -> float:
    dist.barrier()
    if device == "cuda":
        return float(torch.cuda.max_memory_reserved() / 2**20)
    return int(re.findall(r"^Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text(), re.M)[0]) / 1024


def all_reduce(size: int, calls: int) -> dict[str, float]:
    data = torch.zeros(size // 4)
    seconds(lambda: dist.all_reduce(data), 5)
    taken = seconds(lambda: dist.all_reduce(data), calls)
    dist.all_reduce(data.fill_(1))
    assert data.eq(dist.get_world_size()).all()
    return {"time_us": taken * 1e6}


def step(
    strategy: str, mesh_shape: str, steps: int, device: str = "cpu", width: int = WIDTH, rows: int = ROWS
) -> dict[str, float]:
    from torch.distributed.fsdp import fully_shard

    shape = [int(size) for size in mesh_shape.split("x")]
    mesh = init_device_mesh(device, tuple(shape), mesh_dim_names=("replicate", "shard"))
    # The first optimizer imports a great deal, which is no part of the model's memory.
    torch.optim.AdamW(nn.Linear(1, 1).parameters(), fused=True)
    idle = mib(device)
    with torch.device("meta"):
        layers = [nn.Linear(width, width) for _ in range(LAYERS)]
    model = nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU())))
    if strategy == "hsdp":
        for module in *layers, model:
            fully_shard(module, mesh=mesh if shape[0] > 1 else mesh["shard"])
    model.to_empty(device=device)
    for weight in model.parameters():
        (weight.data.to_local() if strategy == "hsdp" else weight.data).uniform_(-(width**-0.5), width**-0.5)
    if strategy == "ddp":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    places = torch.arange(rows * width, device=device) + dist.get_rank()
    x, y = ((pitch * places).sin().view(rows, width) for pitch in (1, 2))
    losses = []

    def once() -> None:
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        dist.barrier()

    seconds(once, 2)
    taken = seconds(once, steps)
    assert losses[-1] < losses[0]
    return {"step_ms": taken * 1e3, "idle_mib": idle, "peak_mib": mib(device)}


def async_save(mb: int, folder: Path) -> dict[str, float]:
    """How long it holds training up, with a stager that has its memory already."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = nn.Sequential(*(nn.Linear(1000, mb * 1000 // (LAYERS * 12), bias=False) for _ in range(LAYERS)))
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    # It refers to the live tensors, so it is made once, and its cost is left out.
    state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager, own_group, stalls = DefaultStager(options), dist.new_group(backend="gloo"), []
    for _ in range(6):
        dist.barrier()
        start = time.perf_counter()
        saving = dcp.async_save(state, checkpoint_id=folder, process_group=own_group, async_stager=stager)
        stalls.append(time.perf_counter() - start)
        saving.result()
        dist.barrier()
        if dist.get_rank() == 0:
            written = sum(file.stat().st_size for file in folder.iterdir())
            assert 0.99 < written / 1e6 / mb < 1.01, written
            shutil.rmtree(folder)
    return {"stall_s": median(stalls[1:])}


if __name__ == "__main__":
    torch.set_num_threads(1)
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if "cuda" in sys.argv[1:] else None
    if device is None:
        dist.init_process_group("gloo")
    else:
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", device_id=device)
    match sys.argv[1:]:
        case ["all-reduce", size, calls]:
            figures = all_reduce(int(size), int(calls))
        case ["hsdp" | "ddp" as strategy, shape, steps]:
            figures = step(strategy, shape, int(steps))
        case ["hsdp" | "ddp" as strategy, shape, steps, "cuda", width, rows]:
            figures = step(strategy, shape, int(steps), "cuda", int(width), int(rows))
        case ["async-save", mb, folder]:
            figures = async_save(int(mb), Path(folder))
        case ["mesh"]:
            figures = {"ranks": init_device_mesh("cpu", (2, 4), mesh_dim_names=("replicate", "shard")).size()}
        case _:
            sys.exit(__doc__)
    worst = torch.tensor(list(figures.values()), dtype=torch.float64, device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps(dict(zip(figures, worst.tolist(), strict=True))))
    dist.destroy_process_group()
