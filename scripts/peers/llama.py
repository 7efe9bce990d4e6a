"""What `transformers` and FSDP2 make of the work of `devicemesh train`.

llama.py record                              adds the small models that tests/reference/llama lacks
llama.py train MODEL TEXT LEN BATCH STEPS LR prints each step's loss, taken in f64, and gradient norm
llama.py loss MODEL TEXT LEN BATCH STEP      prints the loss of that step's batch, and the model's type
llama.py exports FOLDER                      prints the error of the 8th loss of each small model there
llama.py fsdp MODEL TEXT LEN BATCH STEPS LR  under torchrun, prints each step's seconds, and a rank's memory
llama.py compiled ...                        the same, with each layer and the loss compiled
"""

import json
import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

REFERENCE = Path("tests/reference/llama")
SMALL = {"vocab_size": 67, "intermediate_size": 19, "num_hidden_layers": 2, "initializer_range": 0.3}
STRETCH = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Between them they have every setting that the decoder implements, in each spelling.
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
    "mistral": {
        "model_type": "mistral",
        "hidden_size": 12,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 5,
        "rope_scaling": {"type": "linear", "factor": 3.0},
    },
    "qwen2": {
        "model_type": "qwen2",
        "hidden_size": 18,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 4,
        "max_window_layers": 1,
    },
    "qwen3": {
        "model_type": "qwen3",
        "hidden_size": 11,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 6,
        "attention_bias": True,
        "max_position_embeddings": 64,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **STRETCH},
    },
    "smollm3": {
        "model_type": "smollm3",
        "hidden_size": 12,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "no_rope_layer_interval": 2,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    },
}


def batches(model: str, text: str, length: int, batch: int) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(tokens[: len(tokens) // (length * batch) * length * batch]).view(-1, batch, length)


def cross_entropy(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())


def in_f64(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return cross_entropy(scores.double(), tokens)


def steps(
    model: PreTrainedModel,
    data: torch.Tensor,
    lr: float,
    loss_of: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = in_f64,
) -> Iterator[list[float]]:
    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    for tokens in data:
        loss = loss_of(model(tokens[:, :-1], use_cache=False).logits, tokens)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield [loss.item(), norm.item()]


def load(model: str) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()


def train(model: str, text: str, length: str, batch: str, count: str, lr: str) -> list[list[float]]:
    return list(steps(load(model), batches(model, text, int(length), int(batch))[: int(count)], float(lr)))


def loss(model: str, text: str, length: str, batch: str, step: str) -> dict[str, object]:
    loaded, report = AutoModelForCausalLM.from_pretrained(model, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    tokens = batches(model, text, int(length), int(batch))[int(step) - 1]
    return {"loss": loaded(tokens, labels=tokens).loss.item(), "dtype": str(loaded.dtype)}


def exports(folder: str) -> dict[str, float]:
    expected, errors = json.loads((REFERENCE / "expected.json").read_text()), {}
    tokens = torch.tensor(expected["tokens"]).view(8, 7, 17)[-1]
    for name in CONFIGS:
        model, report = AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", output_loading_info=True)
        assert not any(report.values()), report
        errors[name] = abs(model(tokens, labels=tokens).loss.item() / expected["steps"][name][-1][0] - 1)
    return errors


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def fsdp(compiled: bool, model: str, text: str, length: str, batch: str, count: str, lr: str) -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = batches(model, text, int(length), int(batch))[: int(count)].chunk(ranks, dim=1)[rank]
    idle = resident_mib("VmRSS")
    loaded, mesh = load(model), init_device_mesh("cpu", (ranks,))
    # As torchtitan does it: the layers are alike, so they are compiled once.
    for layer in loaded.model.layers if compiled else []:
        layer.compile()
    for module in *loaded.model.layers, loaded:
        fully_shard(module, mesh=mesh)
    loss_of = torch.compile(cross_entropy) if compiled else cross_entropy
    times = [time.perf_counter()] + [time.perf_counter() for _ in steps(loaded, data, float(lr), loss_of)]
    if rank == 0:
        seconds = [end - start for start, end in zip(times, times[1:], strict=False)]
        print(json.dumps({"seconds": seconds, "idle_mib": idle, "peak_mib": resident_mib("VmHWM")}))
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


def make(folder: Path, settings: dict[str, object], tokenizer: str) -> None:
    config = {"model_type": "llama", **SMALL, **settings}
    text = json.dumps(config, indent=1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(text)), dtype=torch.float32)
    for vector in (weight for weight in model.parameters() if weight.dim() == 1):
        vector.data += 0.2 * torch.randn_like(vector)
    dtype = getattr(torch, str(config.get("dtype", config.get("torch_dtype", "bfloat16"))))
    model.to(dtype).save_pretrained(folder, max_shard_size="12KB")
    (folder / "config.json").write_text(text + "\n")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}\n')
    (folder / "tokenizer.json").write_text(tokenizer)


def continuation(model: PreTrainedModel, prompt: list[int], count: int) -> list[int]:
    text = list(prompt)
    for _ in range(count):
        text.append(int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax()))
    return text[len(prompt) :]


def record() -> None:
    """What exists is kept, since the recorded checkpoints of PyTorch depend on its text and tokenizer."""
    REFERENCE.mkdir(exist_ok=True)
    chance, text, first = random.Random(0), REFERENCE / "text.txt", REFERENCE / next(iter(CONFIGS))
    words = ["mesh", "rank", "shard", "gather", "reduce", "the", "a", "of", "step", "unit", "<pad>"]
    text.write_text("".join(" ".join(chance.choices(words, k=9)) + ".\n" for _ in range(90)))
    tokenizer = (
        (first / "tokenizer.json").read_text() if first.exists() else tokenizer_of(text.read_text()).to_str()
    )
    for seed, (name, settings) in enumerate(CONFIGS.items()):
        torch.manual_seed(seed)
        if not (REFERENCE / name).exists():
            make(REFERENCE / name, settings, tokenizer)
    data = batches(str(first), str(text), 17, 7)[:8]
    tokens = data.flatten().tolist()
    expected = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "tokens": tokens,
        "continued": {name: continuation(load(f"{REFERENCE}/{name}"), tokens[:6], 12) for name in CONFIGS},
        "steps": {name: list(steps(load(f"{REFERENCE}/{name}"), data, 0.01)) for name in CONFIGS},
    }
    (REFERENCE / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    match sys.argv[1:]:
        case ["record"]:
            record()
        case ["train", *args]:
            print(json.dumps(train(*args)))
        case ["exports", folder]:
            print(json.dumps(exports(folder)))
        case ["loss", *args]:
            print(json.dumps(loss(*args)))
        case ["fsdp" | "compiled" as job, *args]:
            fsdp(job == "compiled", *args)
        case _:
            sys.exit(__doc__)
