"""Small models and made-up data for each objective, on which a run is quick to break."""

import json
import random
import string
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROWS = 200
SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
Row = Callable[[str, str], dict[str, object]]


class Job(NamedTuple):
    model: str
    #: Makes a row of two random sentences.
    row: Row
    flags: str = ""


def text(a: str, b: str) -> dict[str, object]:
    return {"text": f"{a} {b}"}


def chat(a: str, b: str) -> dict[str, object]:
    return {"prompt": a, "response": b}


def pair(a: str, b: str) -> dict[str, object]:
    return {"prompt": a, "chosen": b, "rejected": b[::-1]}


def tagged(a: str, _: str) -> dict[str, object]:
    return {"tokens": a.split(), "tags": ["B-X" if "a" in word else "O" for word in a.split()]}


SHARDED = "--device cpu,cpu --shard-weights"
JOBS = {
    "text": Job("gpt2", text, "--from-scratch"),
    "chat": Job("llama", chat),
    "completion": Job("llama", chat, "--task completion --lora 4"),
    "dpo": Job("llama", pair, "--lora 4"),
    "kto": Job("llama", lambda a, b: chat(a, b) | {"label": "a" in b}),
    "distill": Job("llama", chat, "--teacher {folder}/teacher"),
    "grpo": Job(
        "llama",
        lambda a, _: {"prompt": a, "answer": a[0]},
        "--task grpo --grader contains --generations 4 --max-tokens 8 --beta 0.1 --lora 4",
    ),
    "classify": Job("bert", lambda a, _: {"text": a, "label": a[0]}),
    "multi-label": Job("bert", lambda a, _: {"text": a, "labels": sorted(set(a[:2]))}),
    "regress": Job("bert", lambda a, _: {"text": a, "score": len(a) / 7}),
    "tag": Job("bert", tagged),
    "embed": Job("bert", lambda a, b: {"anchor": a, "positive": b}),
    "four-bits": Job("llama", chat, "--lora 4 --bits 4"),
    "sharded": Job("llama", chat, SHARDED),
    "sharded-dpo": Job("llama", pair, SHARDED),
    "sharded-four-bits": Job("llama", chat, f"{SHARDED} --lora 4 --bits 4"),
}


def write_small_model(folder: Path) -> None:
    """The config and tokenizer of a two-layer GPT-2 over ASCII, to be trained from scratch."""
    tokens = [*map(chr, range(33, 127)), "Ġ", "Ċ", "th", "<|endoftext|>"]
    config = {
        "model_type": "gpt2",
        "vocab_size": len(tokens),
        "n_positions": 128,
        "n_embd": 128,
        "n_head": 2,
        "n_layer": 2,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("t h\n")


def write_llama(folder: Path, config: dict[str, object]) -> None:
    write_small_model(folder)
    (folder / "config.json").write_text(json.dumps(config))
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": json.loads((folder / "vocab.json").read_text()), "merges": []}
    tokenizer = {"pre_tokenizer": by_bytes, "decoder": by_bytes, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))


def write_bert(folder: Path) -> None:
    letters = [start + letter for letter in string.ascii_lowercase for start in ("", "##")]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": "bert"}))
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters]))
    (folder / "tokenizer_config.json").write_text('{"cls_token": "[CLS]", "sep_token": "[SEP]"}')


def write_rows(path: Path, row: Row) -> None:
    rng = random.Random(0)

    def sentence() -> str:
        lengths = [rng.randint(2, 6) for _ in range(rng.randint(2, 6))]
        return " ".join("".join(rng.choices("abcdefgh", k=length)) for length in lengths)

    path.write_text("".join(json.dumps(row(sentence(), sentence())) + "\n" for _ in range(ROWS)))


def write_all(binary: str, folder: Path) -> None:
    """Writes each job's data as `NAME.jsonl`, and the models, whose weights one step draws."""
    for name, job in JOBS.items():
        write_rows(folder / f"{name}.jsonl", job.row)
    write_small_model(folder / "gpt2")
    write_llama(folder / "llama-config", {"model_type": "llama", **SIZES})
    write_bert(folder / "bert-config")
    models = [("llama", "llama", "text"), ("teacher", "llama", "text"), ("bert", "bert", "embed")]
    for seed, (name, family, data) in enumerate(models):
        flags = f"--model {family}-config --data {data}.jsonl --out {name}-run --seed {seed}"
        command = [binary, "train", *flags.split(), "--from-scratch", "--steps", "1"]
        subprocess.run([*command, "--device", "cpu"], cwd=folder, check=True, capture_output=True)
        (folder / f"{name}-run/model").rename(folder / name)
