"""Checkpoints of torchtitan's own Llama and optimizer, for `devicemesh import`. It runs under torchrun.

titan.py record        on 1 rank, writes tests/reference/dcp/titan.tar.gz
titan.py llama FOLDER  trains it under FSDP2 for 6 steps, and saves it after 3
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from dcp import SIZES, SLOTS, Tensors, expect, note_weights, record, train, whole, write_model
from torch.distributed.checkpoint import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.optimizer import default_adamw
from torchtitan.models import llama3
from torchtitan.models.common import ComplexRoPE, Embedding, Linear, RMSNorm
from torchtitan.models.common.attention import ScaledDotProductAttention
from transformers import LlamaConfig

TINY = SIZES["tiny"] | {"hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}


def describe(like: LlamaConfig) -> llama3.Llama3Model.Config:
    width, vocabulary, eps = like.hidden_size, like.vocab_size, like.rms_norm_eps
    layers = llama3._build_llama3_layers(
        n_layers=like.num_hidden_layers,
        dim=width,
        n_heads=like.num_attention_heads,
        n_kv_heads=like.num_key_value_heads,
        hidden_dim=like.intermediate_size,
        rope=ComplexRoPE.Config(dim=like.head_dim, max_seq_len=32, theta=10_000),
        attn_backend="flex",
    )
    for layer in layers:
        # Its own attention has no backward on a CPU.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
        layer.attention_norm.eps = layer.ffn_norm.eps = eps
    return llama3.Llama3Model.Config(
        dim=width,
        vocab_size=vocabulary,
        tok_embeddings=Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        norm=RMSNorm.Config(normalized_shape=width, eps=eps),
        lm_head=Linear.Config(in_features=width, out_features=vocabulary),
        layers=layers,
        enable_weight_tying=like.tie_word_embeddings,
    )


def llama(folder: Path, sizes: dict[str, object]) -> None:
    torch.manual_seed(0)
    config = describe(write_model(folder, sizes))
    model, mesh = config.build(), init_device_mesh("cpu", (dist.get_world_size(),))
    for param in model.parameters():
        torch.nn.init.normal_(param, float(param.dim() == 1), 0.2)
    for module in *model.layers.values(), model:
        fully_shard(module, mesh=mesh)
    optimizers = default_adamw(lr=0.005, eps=1e-6).build(model_parts=[model])

    def converted(tensors: Tensors) -> Tensors:
        """By torchtitan's own code: the model's `state_dict` splits `wqkv`, and the adapter does the rest."""
        plain = config.build()
        for name, param in plain.named_parameters():
            param.data = whole(tensors[name])
        return dict(llama3.Llama3StateDictAdapter(config, None).to_hf(plain.state_dict()))

    def save_as_its_trainer_does() -> None:
        rest = {"optimizer": optimizers, "train_state": {"step": 3, "ntokens_seen": 204}}
        save({**model.state_dict(), **rest}, checkpoint_id=folder / "dcp")
        params, state = dict(model.named_parameters()), optimizers.state_dict()
        moments = {f"optimizer-{it}": {name: state[f"state.{name}.{it}"] for name in params} for it in SLOTS}
        expect(folder, {stem: converted(it) for stem, it in {"model": params, **moments}.items()})

    train(folder, mesh, model, model, optimizers, save_as_its_trainer_does)
    if sizes != TINY:
        note_weights(folder, converted(dict(model.named_parameters())))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    match sys.argv[1:]:
        case ["record"]:
            record({"titan": lambda folder: llama(folder, TINY)})
        case ["llama", folder]:
            llama(Path(folder), SIZES["small"])
        case _:
            sys.exit(__doc__)
    dist.destroy_process_group()
