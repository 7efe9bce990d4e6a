"""Checkpoints of `torch.distributed.checkpoint`, for `devicemesh import`. It runs under torchrun.

dcp.py record                on 4 ranks, writes the small checkpoints of tests/reference/dcp
dcp.py llama FOLDER TP SIZE  trains a Llama under FSDP2 for 6 steps, and saves it after 3
dcp.py large FOLDER          saves 48 tensors of 16 MiB
"""

import gzip
import json
import os
import shutil
import sys
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from llama import batches
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

REFERENCE = Path("tests/reference").resolve()
TOKENIZER, TEXT = REFERENCE / "llama/tied", REFERENCE / "llama/text.txt"
LENGTH, BATCH = 17, 4
SLOTS = "exp_avg", "exp_avg_sq"
SIZES: dict[str, dict[str, object]] = {
    "tiny": {
        "hidden_size": 8,
        "intermediate_size": 6,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "tie_word_embeddings": True,
    },
    "small": {
        "hidden_size": 96,
        "intermediate_size": 202,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
    },
}
Tensors = dict[str, torch.Tensor]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def note(path: Path, value: object) -> None:
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value) + "\n")


def expect(folder: Path, files: dict[str, Tensors]) -> None:
    """Notes the type, shape and CRC-32 of each tensor that an import should have, by the stem of its file."""

    def describe(tensor: torch.Tensor) -> str:
        tensor = whole(tensor)
        dtype = {torch.bfloat16: "BF16", torch.float16: "F16"}.get(tensor.dtype, "F32")
        flat = (tensor.float() if dtype == "F32" else tensor).flatten().clone()
        return f"{dtype} {list(tensor.shape)} {zlib.crc32(bytes(flat.view(torch.uint8).tolist()))}"

    tensors = {f"{stem} {name}": describe(it) for stem, part in files.items() for name, it in part.items()}
    note(folder / "tensors.json", tensors)


def with_moments(model: nn.Module, optimizer: torch.optim.AdamW) -> dict[str, Tensors]:
    params = dict(model.named_parameters())
    moments = {slot: {name: optimizer.state[it][slot] for name, it in params.items()} for slot in SLOTS}
    return {"model": params, **{f"optimizer-{slot}": tensors for slot, tensors in moments.items()}}


def clip(model: nn.Module) -> float:
    """`clip_grad_norm_` refuses gradients that are on different meshes."""
    norm = float(torch.stack([whole(it.grad).norm() for it in model.parameters()]).norm())
    for param in model.parameters():
        param.grad.mul_(min(1.0, 1.0 / (norm + 1e-6)))
    return norm


def write_model(folder: Path, sizes: dict[str, object]) -> LlamaConfig:
    """What `finetune --model` needs of a model whose weights are in a checkpoint."""
    settings = {"model_type": "llama", "vocab_size": 67, "initializer_range": 0.2, **sizes}
    note(folder / "model/config.json", settings)
    if dist.get_rank() == 0:
        shutil.copy(TOKENIZER / "tokenizer.json", folder / "model")
    return LlamaConfig(**settings)


def train(
    folder: Path,
    mesh: DeviceMesh,
    model: nn.Module,
    logits: Callable[[torch.Tensor], torch.Tensor],
    optimizer: torch.optim.Optimizer,
    save: Callable[[], None],
) -> None:
    """Makes 6 steps as `finetune` would, saves after 3, and notes the losses and norms of the rest."""
    steps, data = [], batches(str(TOKENIZER), str(TEXT), LENGTH, BATCH)[:6]
    for step, tokens in enumerate(data.chunk(mesh.size(), dim=1)[mesh.get_local_rank()], 1):
        loss = nn.functional.cross_entropy(logits(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        norm = clip(model)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        steps.append([step, loss.item() / dist.get_world_size(), norm])
        if step == 3:
            save()
    note(folder / "steps.json", steps[3:])


def note_weights(folder: Path, weights: Tensors) -> None:
    note(folder / "weights.json", {name: whole(it).flatten().tolist() for name, it in weights.items()})


def shards(folder: Path) -> dcp.HuggingFaceStorageWriter:
    return dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True)


def llama(folder: Path, parts: int, size: str) -> None:
    """Each matrix is split into so many tensor-parallel `parts`. The groups differ from AdamW's defaults."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(write_model(folder, SIZES[size]))
    mesh = init_device_mesh("cpu", (dist.get_world_size() // parts, parts), mesh_dim_names=("dp", "tp"))
    columns = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"
    for layer in model.model.layers:
        if parts > 1:
            plan = {name: ColwiseParallel() for name in columns}
            plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
            parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    groups = [
        {"params": [it for it in model.parameters() if it.dim() == 1], "lr": 0.002, "weight_decay": 0.0},
        {"params": [it for it in model.parameters() if it.dim() == 2]},
    ]
    optimizer = torch.optim.AdamW(groups, 0.005, betas=(0.9, 0.95), eps=1e-6, weight_decay=0.1)

    def save() -> None:
        state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save(state, checkpoint_id=folder / "dcp")
        expect(folder, with_moments(model, optimizer))
        if size != "tiny":
            dcp.save(state, storage_writer=shards(folder))

    train(folder, mesh["dp"], model, lambda tokens: model(tokens, use_cache=False).logits, optimizer, save)
    if size != "tiny":
        note_weights(folder, dict(model.named_parameters()))


def toy(folder: Path) -> None:
    """Two layers on 2x2, of which some ranks have nothing, in each of the ways to save."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3, bias=False))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), 0.25)
    for _ in range(2):
        model(torch.randn(5, 4)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights, moments = get_state_dict(model, optimizer)
    state = {"app": {"model": weights, "optim": moments}, "epoch": 1}
    dcp.save(state, checkpoint_id=folder / "dcp")
    dcp.save(state, checkpoint_id=folder / "by-rank", use_collectives=False)
    dcp.save(state, storage_writer=shards(folder))
    expect(folder, with_moments(model, optimizer))


class Command:
    """Loading its pickle in Python would make a file."""

    def __reduce__(self) -> tuple[object, ...]:
        return os.system, ("touch ran",)


def types(folder: Path) -> None:
    """Every type and order of elements, under wrappers, from one process."""
    values = torch.arange(24.0).view(2, 3, 4) / 4 - 2
    names = ["float32", "bfloat16", "float16", "float64", "bool"]
    names += [f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8)]
    tensors = {it: (values + 2 * it.startswith("u")).to(getattr(torch, it)) for it in names} | {
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "transposed": values.permute(2, 0, 1),
        "offset": values[1],
        "strided": values.bfloat16()[:, 1:, ::3],
    }
    inner = nn.Module()
    for name, tensor in tensors.items():
        inner.register_buffer(f"as_{name}", tensor)
    model = nn.ModuleDict({"module": torch.compile(nn.ModuleDict({"block": checkpoint_wrapper(inner)}))})
    expect(folder, {"model": {f"block.as_{name}": it for name, it in tensors.items()}})
    if dist.get_rank() > 0:
        return
    # The writer would clone a view, and so drop the rest of its storage.
    with mock.patch.object(torch.Tensor, "clone", lambda tensor: tensor):
        dcp.save({"model": model.state_dict(), "hook": Command()}, checkpoint_id=folder / "dcp", no_dist=True)
    torch.serialization.set_crc32_options(False)
    dcp.save({"x": values}, checkpoint_id=folder / "unchecked", no_dist=True)
    torch.serialization.set_crc32_options(True)
    refused = {"fine": values, "complex": values.cfloat(), "count": torch.tensor(2**24 + 1)}
    dcp.save(refused, checkpoint_id=folder / "refused", no_dist=True)


def large(folder: Path) -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    tensors = (
        distribute_tensor(torch.full((2048, 2048), float(it)), mesh, [Shard(it % 2)]) for it in range(48)
    )
    dcp.save({f"{index}.weight": it for index, it in enumerate(tensors)}, checkpoint_id=folder)


def pack(name: str) -> None:
    """Most of a small checkpoint is the same headers over and over, so it is kept compressed."""

    def anonymous(info: tarfile.TarInfo) -> tarfile.TarInfo | None:
        info.mtime, info.uid, info.gid, info.uname, info.gname = 0, 0, 0, "", ""
        return None if "tokenizer" in info.name else info

    (REFERENCE / "dcp").mkdir(exist_ok=True)
    with (
        gzip.GzipFile(REFERENCE / f"dcp/{name}.tar.gz", "wb", mtime=0) as file,
        tarfile.open(fileobj=file, mode="w") as archive,
    ):
        archive.add(name, ".", filter=anonymous)


def record(jobs: dict[str, Callable[[Path], None]]) -> None:
    # A checkpoint notes its own path, so that is kept relative.
    place = [mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(place)
    os.chdir(place[0])
    for name, job in jobs.items():
        job(Path(name))
        dist.barrier()
        if dist.get_rank() == 0:
            pack(name)
    if dist.get_rank() == 0:
        shutil.rmtree(place[0])


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    match sys.argv[1:]:
        case ["record"]:
            record({"toy": toy, "types": types, "llama": lambda folder: llama(folder, 2, "tiny")})
        case ["llama", folder, parts, size]:
            llama(Path(folder), int(parts), size)
        case ["large", folder]:
            large(Path(folder))
        case _:
            sys.exit(__doc__)
    dist.destroy_process_group()
