"""A step of a Llama on two ranks of PyTorch's, in f32 over Gloo. Start it under torchrun. It prints seconds.

parallel.py tp CONFIG TOKENS           DTensor's tensor parallelism, with the loss split by vocabulary
parallel.py tp-sequence CONFIG TOKENS  the same with sequence parallelism, as torchtitan has it
parallel.py pp CONFIG TOKENS           1F1B with 8 microbatches, and stages that are balanced by cost
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from decoder import HEAD_WIDTH, Layer
from pytorch import seconds
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional

MICROBATCHES = 8


class Stage(nn.Module):  # type: ignore[misc]
    def __init__(
        self, config: dict[str, int], tokens: int, layers: int, is_first: bool, is_last: bool
    ) -> None:
        super().__init__()
        vocabulary, width = config["vocab_size"], config["hidden_size"]
        sizes = (
            width,
            config["intermediate_size"],
            config["num_attention_heads"],
            config["num_key_value_heads"],
        )
        self.embedding = nn.Embedding(vocabulary, width) if is_first else nn.Identity()
        self.layers = nn.ModuleList(Layer(*sizes) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-6) if is_last else nn.Identity()
        self.head = nn.Linear(width, vocabulary, bias=False) if is_last else nn.Identity()
        angles = torch.arange(tokens)[:, None] * 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
        self.turns = angles.cos(), angles.sin()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embedding(x)
        for layer in self.layers:
            x = layer(x, *self.turns)
        return self.head(self.norm(x))


def loss_of(scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten())


def tensor_parallel(
    config: dict[str, int], text: torch.Tensor, by_sequence: bool
) -> tuple[Stage, Callable[[], None]]:
    model = Stage(config, text.shape[1] - 1, config["num_hidden_layers"], is_first=True, is_last=True)
    mesh, between = dist.device_mesh.init_device_mesh("cpu", (2,)), Shard(1) if by_sequence else Replicate()
    plan = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "head": parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        **{f"layers.*.{name}": parallel.ColwiseParallel() for name in ("projections.*", "gate", "up")},
        **{
            f"layers.*.{name}": parallel.RowwiseParallel(output_layouts=between)
            for name in ("output", "down")
        },
    }
    norms = "norm", "layers.*.attention_norm", "layers.*.mlp_norm"
    if by_sequence:
        plan |= {name: parallel.SequenceParallel() for name in norms}
    parallel.parallelize_module(model, mesh, plan)

    # The layers after a norm share its result, so they share one gather, and one sum in backward.
    def share(_norm: nn.Module, _inputs: object, normed: torch.Tensor) -> torch.Tensor:
        if by_sequence:
            return normed.redistribute(placements=[Replicate()])
        return dist.tensor.DTensor.from_local(normed, mesh, [Replicate()], run_check=False)

    for module in model.modules():
        if isinstance(module, nn.RMSNorm):
            module.register_forward_hook(share)

    def learn() -> None:
        with parallel.loss_parallel():
            loss_of(model(text[:1, :-1]), text[:1, 1:]).backward()

    return model, learn


def pipeline(config: dict[str, int], text: torch.Tensor) -> tuple[Stage, Callable[[], None]]:
    rank, layers, tokens = dist.get_rank(), config["num_hidden_layers"], text.shape[1] - 1
    width = config["hidden_size"]
    layer = width * (
        3 * config["intermediate_size"] + 2 * width + 2 * HEAD_WIDTH * config["num_key_value_heads"] + tokens
    )
    first = round((layers + width * config["vocab_size"] / layer) / 2)
    model = Stage(config, tokens, [first, layers - first][rank], is_first=rank == 0, is_last=rank == 1)
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_of)

    def learn() -> None:
        schedule.step(*[text[:, :-1]] * (rank == 0), target=text[:, 1:], return_outputs=False)

    return model, learn


def step_seconds(kind: str, config: dict[str, int], tokens: int) -> float:
    torch.manual_seed(0)
    text = torch.randint(config["vocab_size"], (MICROBATCHES, tokens + 1))
    model, learn = (
        pipeline(config, text) if kind == "pp" else tensor_parallel(config, text, kind == "tp-sequence")
    )
    # One call cannot take both plain tensors and DTensors. Stages do not sum their norms.
    kinds = [
        [it for it in model.parameters() if (type(it) is nn.Parameter) == plain] for plain in (True, False)
    ]
    optimizer = torch.optim.AdamW([{"params": alike} for alike in kinds if alike], 1e-4, fused=True)

    def once() -> None:
        learn()
        for alike in filter(None, kinds):
            nn.utils.clip_grad_norm_(alike, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()

    once()
    return seconds(once, 2 if kind == "pp" else 4)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tp" | "tp-sequence" | "pp" as kind, config, tokens]:
            dist.init_process_group("gloo")
            taken = step_seconds(kind, json.loads(Path(config).read_text()), int(tokens))
            if dist.get_rank() == 0:
                print(taken)
            dist.destroy_process_group()
        case _:
            sys.exit(__doc__)
