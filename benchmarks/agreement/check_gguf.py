#!/usr/bin/env python3
"""Checks the files of `rushlight export` in llama.cpp.

cargo build --release --bins --example probe
check_gguf.py target/release/rushlight target/release/examples/probe LLAMA_BIN TEXT [--only PART]

LLAMA_BIN is the folder of llama.cpp's programs. TEXT is some 50 kB of prose, on which perplexity is
measured and the tiny tokenizers are trained.
"""

import argparse
import itertools
import json
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch

from check_models import INSTRUCT, Checks, checking, save_tiny
from llama_server import serving
from model_cases import DECODERS, TEXTS

VOCABULARY = 1024
VARIED = [
    *TEXTS,
    "  two spaces,\ttabs\t\tand\r\nline ends\n\n\n  42 3.14159 1,000,000   7",
    "I'm sure THEY'LL say it's fine; don't, won't.",
    "def f(x):\n    return {'a/b': x ** 2}  # comment\n",
    "Żółć, naïve café, Привет, مرحبا, 日本語のテキスト, 한국어, 🦀👩‍🔬",
]
QUESTIONS = ["What is the capital of France?", "Name three colours.", "What is 12 + 30?"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# What llama.cpp lacks in the tiny models is turned off, once `export` has refused it.
PLAINER = {
    "attention_bias": False,
    "mlp_bias": False,
    "conv_bias": False,
    "hidden_act": "silu",
    "num_hidden_layers": 4,
    "no_rope_layer_interval": 4,
    "use_sliding_window": False,
}
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA_WORDS = (
    CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CAPITAL, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}*{SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{CAPITAL}+{SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The pattern of each tokenizer of bytes, and whether it takes a word that is a token as it is.
WORDS = {
    "Llama 3": (LLAMA_WORDS, True),
    "Phi-4": (LLAMA_WORDS, False),
    "Qwen": (LLAMA_WORDS.replace("{1,3}", ""), False),
    "Qwen3.5": (
        LLAMA_WORDS.replace("{1,3}", "")
        .replace(r"\p{L}+", r"[\p{L}\p{M}]+")
        .replace(r"^\s\p{L}", r"^\s\p{L}\p{M}"),
        False,
    ),
    "Tekken": (TEKKEN_WORDS, True),
    "Phi-4-mini": (
        TEKKEN_WORDS.replace(f"{SMALL}+|", f"{SMALL}+{CONTRACTION}?|").replace(
            rf"{SMALL}*|\p{{N}}", rf"{SMALL}*{CONTRACTION}?|\p{{N}}{{1,3}}"
        ),
        False,
    ),
}


@dataclass
class Bench:
    checks: Checks
    binary: str
    programs: Path
    text: Path

    def run(self, *words: object) -> str:
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr.strip()[-600:])
        return done.stdout + done.stderr

    def export(self, model: object, quant: str = "f16") -> Path:
        out = self.checks.folder() / "model.gguf"
        self.run(self.binary, "export", "--model", model, "--out", out, "--quant", quant)
        return out

    def perplexity(self, model: Path) -> float:
        output = self.run(self.programs / "llama-perplexity", "-m", model, "-f", self.text)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output)[0])


def trained_tokenizer(kind: str, text: Path) -> Any:
    """One of WORDS, or else of SentencePiece's kind, as Gemma or Llama 2 has it."""
    steps, special = tokenizers.pre_tokenizers, ["<s>", "</s>", "<|start|>", "<|end|>"]
    made: Any = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind in WORDS:
        words = steps.Split(tokenizers.Regex(WORDS[kind][0]), "isolated")
        made.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(False, use_regex=False)])
        alphabet = steps.ByteLevel.alphabet()
    else:
        made.pre_tokenizer, alphabet = steps.Metaspace(), []
    trainers: Any = tokenizers.trainers
    settings = {"special_tokens": special, "initial_alphabet": alphabet, "show_progress": False}
    made.train([str(text)], trainers.BpeTrainer(vocab_size=700, **settings))
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    described = json.loads(made.to_str())
    if kind in WORDS:
        described["model"]["ignore_merges"] = WORDS[kind][1]
        return described
    pieces = {
        piece: id
        for piece, id in described["model"]["vocab"].items()
        if id < 4 or "\n" not in piece
    }
    pieces = {
        piece: id for id, piece in enumerate([*pieces, *(f"<0x{it:02X}>" for it in range(256))])
    }
    pairs = [(piece[:at], piece[at:]) for piece in pieces for at in range(len(piece))]
    merges = [pair for pair in pairs if pair[0] in pieces and pair[1] in pieces]
    described["model"] |= {"vocab": pieces, "merges": merges, "byte_fallback": True}
    marks = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    marks = marks if kind == "Gemma" else [{"type": "Prepend", "prepend": "▁"}, *marks]
    return described | {
        "pre_tokenizer": None,
        "normalizer": {"type": "Sequence", "normalizers": marks},
    }


def tiny(bench: Bench, settings: dict[str, Any], tokenizer: Any, changes: dict[str, Any]) -> Path:
    changes = changes | {"vocab_size": VOCABULARY, "vocab_size_per_layer_input": VOCABULARY}
    text = settings.get("text_config", settings)
    if text["model_type"] != "smollm3":
        changes.pop("num_hidden_layers", None)
    if "sliding_window" in text and "gemma" not in text["model_type"]:
        changes["sliding_window"] = 40
    text = text | changes
    settings = settings | {"text_config": text} if "text_config" in settings else text
    folder = save_tiny(bench.checks, settings, True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    own = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    return folder


def check_families(bench: Bench) -> None:
    checks, tokenizer = bench.checks, trained_tokenizer("Qwen", bench.text)
    for name, settings in DECODERS.items():
        for changes in [{}, PLAINER]:
            folder = tiny(bench, settings, tokenizer, changes)
            try:
                file = bench.export(folder)
            except RuntimeError as error:
                checks.report(
                    f"{name}: refused", "llama.cpp cannot" in str(error), str(error)[-90:]
                )
                continue
            with serving(bench.programs, file) as server:
                context = server.ask("/props")["default_generation_settings"]["n_ctx"]
                ids = torch.randint(4, 700, [min(30, context - 2)]).tolist()
                theirs = server.likeliest(ids, 100)
            stored = bytearray((checks.ask(folder, rows=[ids])["out"] / "logits").read_bytes())
            ours = torch.frombuffer(stored, dtype=torch.float32)[-VOCABULARY:].log_softmax(0)
            gap = max(abs(ours[id].item() - value) for id, value in theirs.items())
            checks.report(f"{name}: the 100 likeliest tokens", gap < 0.02, f"{gap:.1e}")
            break


def check_ids(bench: Bench, name: str, model: object, file: Path, has_template: bool) -> None:
    chat = [{"role": role, "content": "A b"} for role in ["system", "user", "assistant", "user"]]
    ours = bench.checks.ask(str(model), texts=VARIED, chats=[{"messages": chat}])
    with serving(bench.programs, file) as server:
        wrong = [it for it, ids in zip(VARIED, ours["texts"], strict=True) if server.ids(it) != ids]
        if has_template:
            prompt = server.ask("/apply-template", messages=chat)["prompt"]
            wrong += [prompt] if server.ids(prompt) != ours["chats"][0]["prompt"] else []
    bench.checks.report(f"{name}: token ids", not wrong, repr(wrong) if wrong else "")


def check_tokenizers(bench: Bench) -> None:
    kinds = [(kind, "llama") for kind in [*WORDS, "Llama 2", "Gemma"]] + [("Gemma", "gemma4_text")]
    for kind, family in kinds:
        folder = tiny(bench, DECODERS[family], trained_tokenizer(kind, bench.text), PLAINER)
        check_ids(bench, f"{kind} in {family}", folder, bench.export(folder), True)
    check_ids(
        bench, "distilgpt2", "distilbert/distilgpt2", bench.export("distilbert/distilgpt2"), False
    )


def check_tuned(bench: Bench) -> None:
    checks, data, run = bench.checks, bench.checks.scratch / "chats.jsonl", bench.checks.folder()
    lines = [line for line in bench.text.read_text().splitlines() if len(line) > 30]
    pairs = itertools.pairwise(lines[:41])
    data.write_text("".join(json.dumps({"prompt": a, "response": b}) + "\n" for a, b in pairs))
    flags = "--lora 8 --steps 10 --batch 4 --no-sample --val-fraction 0"
    bench.run(
        bench.binary, "train", "--model", INSTRUCT, "--data", data, "--out", run, *flags.split()
    )
    wide = bench.export(run / "adapter")
    check_ids(bench, "tuned", run, wide, True)

    chats = [{"messages": [{"role": "user", "content": question}]} for question in QUESTIONS]
    data.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    output = bench.run(bench.binary, "predict", "--model", run, "--data", data, "--max-tokens", 200)
    with serving(bench.programs, wide) as server:
        for chat, line in zip(chats, output.splitlines(), strict=False):
            ours = json.loads(line)
            theirs = server.ask("/v1/chat/completions", temperature=0, max_tokens=200, **chat)
            text, finish = (
                theirs["choices"][0]["message"]["content"],
                theirs["choices"][0]["finish_reason"],
            )
            is_same = text == ours["text"] and finish == ours["finish"] == "stop"
            checks.report("tuned: a greedy reply, and its stop", is_same, repr(text[:60]))

    for quant in ["q8_0", "q4_k_m"]:
        check_rounding(bench, "tuned", run / "adapter", quant)


def check_rounding(bench: Bench, name: str, model: object, quant: str) -> None:
    wide = bench.export(model)
    files = [bench.export(model, quant), wide.with_name("theirs.gguf")]
    bench.run(bench.programs / "llama-quantize", wide, files[1], quant)
    found, expected = map(bench.perplexity, files)
    sizes = " and ".join(f"{file.stat().st_size / 1e6:.1f}" for file in files)
    detail = f"{found} against {expected}, in {sizes} MB"
    bench.checks.report(f"{name}: perplexity in {quant}", abs(found / expected - 1) < 0.01, detail)


def check_whole_blocks(bench: Bench) -> None:
    """Most of SmolLM2's rows are too short for the formats of four and six bits."""
    check_rounding(bench, "distilgpt2", "distilbert/distilgpt2", "q4_k_m")


def main() -> None:
    parts = {
        "families": check_families,
        "tokenizers": check_tokenizers,
        "tuned": check_tuned,
        "blocks": check_whole_blocks,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    for name in ["probe", "programs", "text"]:
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    with checking(args.probe, "cpu") as checks:
        for name in args.only:
            parts[name](Bench(checks, args.binary, args.programs, args.text))


if __name__ == "__main__":
    main()
