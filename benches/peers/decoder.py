"""PyTorch's side of `devicemesh bench decoder`. It needs no `transformers`, and prints one line of JSON.

decoder.py products numpy|torch TOKENS  the GFLOP/s at SmolLM2-135M's shapes. NumPy has OpenBLAS.
decoder.py step DEVICE TOKENS LAYERS    under torchrun, an eager step of Llama 3.2 1B's sizes in bf16
"""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist
from pytorch import seconds
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, MLP_WIDTH, HEADS, KEY_HEADS, HEAD_WIDTH = 128256, 2048, 8192, 32, 8, 64
SMALL_MATRICES = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]


def product_gflops(library: str, tokens: int) -> float:
    def matrix(rows: int, columns: int) -> Any:  # noqa: ANN401
        values = torch.rand(rows, columns)
        return values.numpy() if library == "numpy" else values

    multiply = __import__(library).matmul

    def time_of(inputs: int, outputs: int) -> float:
        x, weight, dy = matrix(tokens, inputs), matrix(outputs, inputs), matrix(tokens, outputs)
        products = [(x, weight.T), (dy, weight), (dy.T, x)]
        results = [multiply(left, right) for left, right in products]
        work = 4 * list(zip(products, results, strict=True))
        return seconds(lambda: [multiply(*factors, out=result) for factors, result in work], 5) / 4

    flops = sum(6 * tokens * inputs * outputs for inputs, outputs in SMALL_MATRICES)
    return flops / sum(time_of(*shape) for shape in SMALL_MATRICES) / 1e9


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, mlp_width: int, heads: int, key_heads: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        counts = heads, key_heads, key_heads
        self.projections = nn.ModuleList(nn.Linear(width, count * HEAD_WIDTH, bias=False) for count in counts)
        self.output = nn.Linear(heads * HEAD_WIDTH, width, bias=False)
        self.gate, self.up = (nn.Linear(width, mlp_width, bias=False) for _ in range(2))
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def turned(heads: torch.Tensor) -> torch.Tensor:
            first, second = heads.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        normed = self.attention_norm(x)
        q, k, v = (
            linear(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for linear in self.projections
        )
        mixed = functional.scaled_dot_product_attention(
            turned(q), turned(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, 1e-6)
        self.layers = nn.ModuleList(Layer(WIDTH, MLP_WIDTH, HEADS, KEY_HEADS) for _ in range(layers))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x, cos, sin = self.embedding(tokens[None, :-1]), angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return functional.cross_entropy((self.norm(x[0]) @ self.embedding.weight.T).float(), tokens[1:])


def step_ms(device: str, length: int, layers: int) -> float:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    dist.init_process_group()
    with torch.device(device):
        model, tokens = Llama(layers), torch.arange(length + 1).square() % VOCABULARY
        angles = torch.arange(length)[:, None] * 1e4 ** -(torch.arange(0, HEAD_WIDTH, 2) / HEAD_WIDTH)
    mesh = dist.device_mesh.init_device_mesh(device, (1,))
    for module in *model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []

    def once() -> None:
        loss = model(tokens, angles)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    once()
    taken = seconds(once, 5)
    assert losses[-1] < losses[0]
    dist.destroy_process_group()
    return taken * 1e3


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["products", "numpy" | "torch" as library, tokens]:
            print(json.dumps({"product_gflops": product_gflops(library, int(tokens))}))
        case ["step", device, tokens, layers]:
            print(json.dumps({"step_ms": step_ms(device, int(tokens), int(layers))}))
        case _:
            sys.exit(__doc__)
