"""What `transformers` and FSDP2 make of the work of the `finetune` example.

llama.py record                              writes the small models of tests/reference/llama
llama.py train MODEL TEXT LEN BATCH STEPS LR prints each step's loss and gradient norm
llama.py loss MODEL TEXT LEN BATCH STEP      prints the loss of that step's batch, and the model's type
llama.py fsdp MODEL TEXT LEN BATCH STEPS LR  under torchrun, prints each step's seconds
"""

import json
import random
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

REFERENCE = Path("tests/reference/llama")
SMALL = {"vocab_size": 67, "intermediate_size": 19, "num_hidden_layers": 2, "initializer_range": 0.3}
STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# One in each spelling. Between them they have every setting that the example implements.
CONFIGS: dict[str, dict[str, object]] = {
    "tied": {
        "hidden_size": 18,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        "rope_theta": 50.0,
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 32, **STRETCH},
        "torch_dtype": "bfloat16",
    },
    "untied": {
        "hidden_size": 13,
        "num_attention_heads": 1,
        "head_dim": 6,
        "attention_bias": True,
        "mlp_bias": True,
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "dtype": "float32",
    },
    "grouped": {"hidden_size": 12, "num_attention_heads": 6, "num_key_value_heads": 2, "dtype": "float16"},
}


def batches(model: str, text: str, length: int, batch: int) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(tokens[: len(tokens) // (length * batch) * length * batch]).view(-1, batch, length)


def steps(model: LlamaForCausalLM, data: torch.Tensor, lr: float) -> Iterator[list[float]]:
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    for tokens in data:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield [loss.item(), norm.item()]


def load(model: str) -> LlamaForCausalLM:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()


def train(model: str, text: str, length: str, batch: str, count: str, lr: str) -> list[list[float]]:
    return list(steps(load(model), batches(model, text, int(length), int(batch))[: int(count)], float(lr)))


def loss(model: str, text: str, length: str, batch: str, step: str) -> dict[str, object]:
    loaded, report = AutoModelForCausalLM.from_pretrained(model, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    tokens = batches(model, text, int(length), int(batch))[int(step) - 1]
    return {"loss": loaded(tokens, labels=tokens).loss.item(), "dtype": str(loaded.dtype)}


def fsdp(model: str, text: str, length: str, batch: str, count: str, lr: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    loaded, mesh = load(model), init_device_mesh("cpu", (ranks,))
    for module in *loaded.model.layers, loaded:
        fully_shard(module, mesh=mesh)
    data = batches(model, text, int(length), int(batch))[: int(count)].chunk(ranks, dim=1)[rank]
    times = [time.perf_counter()] + [time.perf_counter() for _ in steps(loaded, data, float(lr))]
    if rank == 0:
        print(json.dumps([end - start for start, end in zip(times, times[1:], strict=False)]))
    dist.destroy_process_group()


def tokenizer_of(text: str) -> Tokenizer:
    """It would add a token, cut the text short and pad it, if it were allowed to."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    tokenizer.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=60, special_tokens=["<s>", "<pad>", "\r", "\ufeff"])
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=5000)
    return tokenizer


def record() -> None:
    shutil.rmtree(REFERENCE, ignore_errors=True)
    REFERENCE.mkdir()
    chance, text = random.Random(0), REFERENCE / "text.txt"
    words = ["mesh", "rank", "shard", "gather", "reduce", "the", "a", "of", "step", "unit", "<pad>"]
    text.write_text("".join(" ".join(chance.choices(words, k=9)) + ".\n" for _ in range(90)))
    expected = {}
    for seed, (name, settings) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        folder, config = REFERENCE / name, json.dumps({"model_type": "llama", **SMALL, **settings}, indent=1)
        model = LlamaForCausalLM(LlamaConfig(**json.loads(config)))
        for vector in (weight for weight in model.parameters() if weight.dim() == 1):
            vector.data += 0.2 * torch.randn_like(vector)
        model.to(model.config.dtype).save_pretrained(folder, max_shard_size="12KB")
        (folder / "config.json").write_text(config + "\n")
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}\n')
        tokenizer_of(text.read_text()).save(str(folder / "tokenizer.json"), pretty=False)
        expected[name] = train(str(folder), str(text), "17", "7", "8", "0.01")
    versions = {"torch": torch.__version__, "transformers": transformers.__version__}
    (REFERENCE / "expected.json").write_text(json.dumps({"versions": versions, "steps": expected}) + "\n")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    match sys.argv[1:]:
        case ["record"]:
            record()
        case ["train", *args]:
            print(json.dumps(train(*args)))
        case ["loss", *args]:
            print(json.dumps(loss(*args)))
        case ["fsdp", *args]:
            fsdp(*args)
        case _:
            sys.exit(__doc__)
