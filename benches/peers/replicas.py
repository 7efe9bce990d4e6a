"""What `devicemesh bench elastic` does, under torchft: 3 replicas of one rank, which are started again.

Usage: replicas.py LAYERS WIDTH HEARTBEAT_MS. torchft listens on every interface, so run it in a namespace.
"""

import json
import multiprocessing
import os
import sys
import time
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torchft
from torchft.coordination import LighthouseServer

REPLICAS, ROWS = 3, 32
# After a kill, Gloo now and then waits this out. torchft's default is 60 s.
TIMEOUT = timedelta(seconds=10)


def train(number: int, lighthouse: str, layers: int, width: int) -> None:
    torch.set_num_threads(1)
    blocks = ((torch.nn.Linear(width, width), torch.nn.ReLU()) for _ in range(layers))
    model = torch.nn.Sequential(*(module for block in blocks for module in block))
    adamw = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    parts = {"model": model, "adamw": adamw}
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=TIMEOUT),
        state_dict=lambda: {name: part.state_dict() for name, part in parts.items()},
        load_state_dict=lambda state: [part.load_state_dict(state[name]) for name, part in parts.items()],
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=str(number),
        hostname="127.0.0.1",
    )
    # One flat gradient, since a healthy replica dies in torchft's DDP class when another is killed.
    sizes = [param.numel() for param in model.parameters()]
    flat, rows = torch.zeros(sum(sizes)), torch.randn(ROWS, width)
    for param, gradient in zip(model.parameters(), flat.split(sizes), strict=True):
        param.grad = gradient.view_as(param)
    while True:
        manager.start_quorum()
        flat.zero_()
        torch.nn.functional.mse_loss(model(rows), rows).backward()
        manager.allreduce(flat).wait()
        if manager.should_commit():
            adamw.step()
            line = {"step": manager.current_step(), "members": manager.num_participants(), "pid": os.getpid()}
            os.write(1, f"{json.dumps(line | {'time': time.time()})}\n".encode())


def main() -> None:
    layers, width, heartbeat = map(int, sys.argv[1:])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    server = LighthouseServer("127.0.0.1:0", 1, join_timeout_ms=60000, heartbeat_timeout_ms=heartbeat)
    address = f"http://127.0.0.1:{server.address().rsplit(':', 1)[1]}"
    # So Python's start is not in the figures.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch", "torch._dynamo", "torchft"])
    replicas: dict[int, multiprocessing.process.BaseProcess] = {}
    while True:
        for number in range(REPLICAS):
            if number not in replicas or not replicas[number].is_alive():
                replicas[number] = forks.Process(target=train, args=(number, address, layers, width))
                replicas[number].start()
        wait([replica.sentinel for replica in replicas.values()])


if __name__ == "__main__":
    main()
