"""What `transformers`, PEFT and TensorBoard make of the work of `devicemesh train` on chats.

chat.py record                        writes tests/reference/chat
chat.py tokens FILE MODEL...          prints, for each model, the sequences of each chat
chat.py templates MODEL FOLDER        writes a copy of the model's tokenizer for each real template
chat.py train MODEL FILE BATCH STEPS LR [ADAPTER]   prints each step's loss and gradient norm
chat.py new-adapter MODEL FOLDER      writes an adapter that is not zero
chat.py answer MODEL PROMPT [ADAPTER] prints the answer
chat.py events FOLDER                 prints TensorBoard's scalars
chat.py padded|packed MODEL FILE BATCH STEPS   under torchrun, times LoRA under FSDP2
"""

import json
import random
import sys
import time
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from llama import resident_mib
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

REFERENCE = Path("tests/reference/chat")
IGNORED = -100
# The tokens, and a label for each.
Sequence = tuple[list[int], list[int]]
Record = dict[str, Any]

# The special tokens of each real template's models. The first opens a chat, and the second ends a turn.
LLAMA_3 = ["<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
QWEN = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
MISTRAL = ["<s>", "</s>", "[INST]", "[/INST]"]
TEMPLATES = {
    "smollm2": QWEN[:3],
    **dict.fromkeys(["llama3", "llama3_1", "llama3_2"], LLAMA_3),
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507"], QWEN),
    **dict.fromkeys(["mistral", "mistral_v2"], MISTRAL),
}


def read(file: str | Path) -> list[Record]:
    return [json.loads(line) for line in Path(file).read_text().split("\n") if line]


def sequences(tokenizer: PreTrainedTokenizerBase, record: Record) -> list[Sequence]:
    """An assistant's turn trains the tokens of the text that it adds to its prompt."""
    messages = record["messages"]

    def text(turns: list[Record], generation: bool = False) -> str:
        options = {"tools": record.get("tools"), "add_generation_prompt": generation}
        return str(tokenizer.apply_chat_template(turns, tokenize=False, **options))

    def labelled(prompt: str, whole: str) -> Sequence:
        encoded = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
        tokens, kept = encoded.input_ids, sum(end <= len(prompt) for _, end in encoded.offset_mapping)
        return tokens, [IGNORED] * kept + tokens[kept:]

    turns = []
    for end in (at for at, message in enumerate(messages) if at and message["role"] == "assistant"):
        prompt, whole = text(messages[:end], True), text(messages[: end + 1])
        if not whole.startswith(prompt):
            # The template shows the system turn only in a prompt.
            assert messages[0]["role"] == "system"
            whole = prompt + text(messages[1 : end + 1]).removeprefix(text(messages[1:end], True))
        turns.append((prompt, whole))
    separate = [labelled(*turn) for turn in turns]
    if not all(later[0].startswith(earlier[1]) for earlier, later in zip(turns, turns[1:], strict=False)):
        return separate
    tokens, labels = separate[-1]
    for _, earlier in separate[:-1]:
        labels[: len(earlier)] = map(max, labels, earlier)
    return [(tokens, labels)]


def tokens_of(file: str | Path, model: str | Path) -> list[list[Sequence]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [sequences(tokenizer, record) for record in read(file)]


def batches(file: str | Path, model: str | Path, batch: int, steps: int) -> Iterator[list[Sequence]]:
    samples = tokens_of(file, model)
    for first in range(0, batch * steps, batch):
        yield [it for at in range(first, first + batch) for it in samples[at % len(samples)]]


def padded(batch: list[Sequence]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    def pad(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.tensor([row + [filler] * (max(map(len, rows)) - len(row)) for row in rows])

    tokens, labels = [it[0] for it in batch], [it[1] for it in batch]
    inputs = {"input_ids": pad(tokens, 0), "attention_mask": pad([[1] * len(row) for row in tokens], 0)}
    return inputs, pad(labels, IGNORED)


def load(model: str | Path, adapter: str | Path | None = None) -> torch.nn.Module:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=True) if adapter else loaded


def train(
    model: torch.nn.Module, data: Iterator[list[Sequence]], lr: float, tuned: bool = False
) -> list[list[float]]:
    """`tuned` takes other settings than the defaults, as the test of those flags does."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [it for it in trained if (it.dim() > 1) == is_matrix], "weight_decay": 0.5 * is_matrix}
        for is_matrix in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, lr, (0.8, 0.9)) if tuned else torch.optim.AdamW(trained, lr)
    schedule, steps = transformers.get_scheduler("cosine" if tuned else "constant", optimizer, 2, 8), []
    for inputs, labels in map(padded, data):
        logits, targets = model(**inputs, use_cache=False).logits[:, :-1], labels[:, 1:]
        loss = cross_entropy(logits[targets != IGNORED].double(), targets[targets != IGNORED])
        loss.backward()
        norm = torch.cat([weight.grad.flatten().double().norm()[None] for weight in trained]).norm()
        torch.nn.utils.clip_grads_with_norm_(trained, 0.5 if tuned else 1.0, norm.float())
        steps.append([loss.item(), norm.item()])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return steps


def new_adapter(model: str | Path, folder: str | Path) -> None:
    torch.manual_seed(0)
    targets = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
    adapted = get_peft_model(load(model), LoraConfig(r=3, lora_alpha=5, target_modules=targets))
    for weight in (weight for name, weight in adapted.named_parameters() if "lora_B" in name):
        weight.data.normal_(std=0.02)
    adapted.save_pretrained(folder)
    Path(folder, "README.md").unlink()


def answer(model: str, prompt: str, adapter: str | None = None) -> str:
    tokenizer, chat = AutoTokenizer.from_pretrained(adapter or model), [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = load(model, adapter).eval().generate(**inputs, max_new_tokens=64, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def events(folder: str) -> dict[str, list[list[float]]]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(folder).Reload()
    return {tag: [[it.step, it.value] for it in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def timed(is_packed: bool, model: str, file: str, batch: str, count: str) -> None:
    """Padded is what `Trainer` does. Packed has no padding, balanced ranks, and only the trained logits."""
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data, idle = list(batches(file, model, int(batch), int(count))), resident_mib("VmRSS")
    adapted = get_peft_model(load(model), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    mesh = init_device_mesh("cpu", (ranks,))
    for module in *adapted.base_model.model.model.layers, adapted:
        fully_shard(module, mesh=mesh)
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimizer, seconds = torch.optim.AdamW(trained, 1e-3, fused=True), []
    for everyone in data:
        start, shares = time.perf_counter(), [list[Sequence]() for _ in range(ranks)]
        for sequence in sorted(everyone, key=lambda it: -len(it[0])):
            min(shares, key=lambda share: sum(len(it[0]) for it in share)).append(sequence)
        if is_packed:
            tokens, labels = (torch.tensor([sum((it[at] for it in shares[rank]), [])]) for at in (0, 1))
            positions = torch.cat([torch.arange(len(it[0])) for it in shares[rank]])[None]
            rows = (labels[0, 1:] != IGNORED).nonzero()[:, 0]
            inputs = {"input_ids": tokens, "position_ids": positions, "logits_to_keep": rows}
            logits, targets = adapted(**inputs, use_cache=False).logits[0], labels[0, rows + 1]
        else:
            inputs, labels = padded(everyone[rank::ranks])
            logits = adapted(**inputs, use_cache=False).logits[:, :-1].flatten(0, 1)
            targets = labels[:, 1:].flatten()
        total = sum(label != IGNORED for _, row in everyone for label in row)
        (cross_entropy(logits, targets, reduction="sum") * ranks / total).backward()
        del logits
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(resident_mib("VmHWM"))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        print(json.dumps({"seconds": seconds, "idle_mib": idle, "peak_mib": peak.item()}))
    dist.destroy_process_group()


def sentencepiece(texts: list[str], size: int) -> Tokenizer:
    """It is laid out as that of Llama 2 and the first Mistrals."""
    trainee = Tokenizer(models.BPE())
    trainee.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainee.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, special_tokens=first, show_progress=False)
    )
    learnt = json.loads(trainee.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(first[:3])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, special: list[str], kind: str = "llama", /, **settings: object
) -> None:
    """Special tokens that the tokenizer lacks are only in tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    names = {"bos_token": special[0], "eos_token": special[1], "additional_special_tokens": special[2:]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **names, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1) + "\n")
    size = len(AutoTokenizer.from_pretrained(folder))
    (folder / "config.json").write_text(json.dumps({"model_type": kind, "vocab_size": size}) + "\n")


def templates(model: str, folder: str) -> None:
    """The templates are those that TRL has collected."""
    prose = sentencepiece([page.read_text() for page in Path("docs").glob("*.md")], 3000)
    for name, special in TEMPLATES.items():
        template = Path(str(distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja"))).read_text()
        if special == MISTRAL:
            options = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
            write_tokenizer(Path(folder, name), prose, special, **options)
            write_tokenizer(Path(folder, f"{name}-as-mistral"), prose, special, "mistral", **options)
        else:
            tokenizer = AutoTokenizer.from_pretrained(model).backend_tokenizer
            write_tokenizer(Path(folder, name), tokenizer, special, chat_template=template)


def record() -> None:
    import pyarrow
    import pyarrow.parquet

    chance, model, file = random.Random(0), REFERENCE / "model", REFERENCE / "chats.jsonl"
    words = ["mesh", "rank", "shard", "the", "a", "of", "step", "сеть", "网格", "شبكة", "🦉", "\n", " "]
    chats = []
    for number in range(13):
        roles = ["system"] * (number % 3 == 0) + ["user", "assistant"] * chance.randint(1, 3)
        texts = [" ".join(chance.choices(words, k=chance.choice([1, 2, 3, 9]))) for _ in roles]
        chats.append(
            {"id": number, "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]}
        )
    file.write_text("".join(json.dumps(chat, ensure_ascii=False) + "\n" for chat in chats))
    for codec in "snappy", "zstd":
        table = pyarrow.Table.from_pylist(chats)
        pyarrow.parquet.write_table(
            table, REFERENCE / f"{codec}.parquet", compression=codec, row_group_size=5
        )

    texts = [" ".join(chance.choices([*words[:7], "user", "assistant", "system", "\n\n"], k=400))]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor, tokenizer.decoder = processors.ByteLevel(), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet))
    write_tokenizer(model, tokenizer, ["<start>", "<end>", "<turn>"])
    for name, legacy in ("llama2", False), ("legacy", True):
        options = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
        write_tokenizer(REFERENCE / name, sentencepiece(texts, 300), MISTRAL, **options)
    sizes = {"hidden_size": 12, "intermediate_size": 19, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = AutoConfig.for_model(
        "llama",
        attention_bias=True,
        vocab_size=307,
        num_hidden_layers=2,
        initializer_range=0.3,
        tie_word_embeddings=True,
        **sizes,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model)
    new_adapter(model, REFERENCE / "adapter")

    def rendered(folder: str, template: str, records: str) -> list[list[Sequence]]:
        tokenizer = AutoTokenizer.from_pretrained(REFERENCE / folder)
        tokenizer.chat_template = (REFERENCE / template).read_text()
        return [sequences(tokenizer, it) for it in read(REFERENCE / records)[:4]]

    cases = [
        ("model", "model/chat_template.jinja", "chats.jsonl"),
        ("model", "thinking.jinja", "chats.jsonl"),
        ("model", "thinking.jinja", "tools.jsonl"),
        ("llama2", "instructions.jinja", "chats.jsonl"),
        ("legacy", "instructions.jinja", "chats.jsonl"),
    ]
    expected = {
        "tokens": [[*case, rendered(*case)] for case in cases],
        "full": train(load(model), batches(file, model, 3, 8), 0.01),
        "tuned": train(load(model), batches(file, model, 3, 8), 0.01, tuned=True),
        "lora": train(load(model, REFERENCE / "adapter"), batches(file, model, 3, 8), 0.01),
    }
    (REFERENCE / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    match sys.argv[1:]:
        case ["record"]:
            record()
        case ["tokens", file, *folders]:
            print(json.dumps([tokens_of(file, folder) for folder in folders]))
        case ["templates", *args]:
            templates(*args)
        case ["train", model, file, batch, steps, lr, *adapter]:
            data = batches(file, model, int(batch), int(steps))
            print(json.dumps(train(load(model, *adapter), data, float(lr))))
        case ["new-adapter", *args]:
            new_adapter(*args)
        case ["answer", *args]:
            print(json.dumps(answer(*args)))
        case ["events", folder]:
            print(json.dumps(events(folder)))
        case ["padded" | "packed" as job, *args]:
            timed(job == "packed", *args)
        case _:
            sys.exit(__doc__)
