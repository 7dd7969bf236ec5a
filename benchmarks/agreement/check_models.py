#!/usr/bin/env python3
"""Checks Rushlight's encoders, adapters and chats against `transformers` and `peft`.

cargo build --release -p rushlight-models --example probe
check_models.py target/release/examples/probe
"""

import argparse
import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from typing import Any

import peft
import safetensors.torch
import tokenizers
import torch
import transformers

from model_cases import CHAT, DECODERS, ENCODERS, PEFT_VARIANTS, SIZES, TEXTS

# These build their classes at run time, where a type checker cannot follow.
tf: Any = transformers

BASE = "HuggingFaceTB/SmolLM2-135M"
INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["red", "green", "blue"]
# What `peft` and multimodal models add to a parameter's name.
WRAPPING = ["base_model.model.", "modules_to_save.", "default.", ".default", "language_model."]


class Checks:
    """Asks the probe for Rushlight's results, and counts those that differ."""

    def __init__(self, probe: Path, device: str, scratch: Path) -> None:
        pipe = subprocess.PIPE
        self.probe = subprocess.Popen([probe, device], stdin=pipe, stdout=pipe, text=True)
        self.scratch = scratch
        self.folders = 0
        self.failures = 0

    def folder(self) -> Path:
        self.folders += 1
        return self.scratch / str(self.folders)

    def ask(self, model: str | Path, **job: Any) -> Any:
        assert self.probe.stdin and self.probe.stdout
        out = self.folder()
        job |= {"model": str(model), "out": str(out)}
        print(json.dumps(job), file=self.probe.stdin, flush=True)
        answer = json.loads(self.probe.stdout.readline())
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer | {"out": out}

    def report(self, what: str, passed: bool, detail: str = "") -> None:
        self.failures += not passed
        print(f"{'ok' if passed else 'FAILED':6} {what:66} {detail}", flush=True)

    def close(self, what: str, limit: float, answer: Any, expected: dict[str, Any]) -> None:
        """Compares each expected tensor with the probe's file of that name."""
        differences = []
        for name, tensor in expected.items():
            found = torch.frombuffer(
                bytearray((answer["out"] / name).read_bytes()), dtype=torch.float32
            )
            differences.append((found.view(tensor.shape) - tensor).abs().max())
        largest = torch.stack(differences).max().item()
        self.report(what, largest <= limit, f"{largest:.1e} over {len(expected)} tensors")


@contextlib.contextmanager
def checking(probe: Path, device: str) -> Iterator[Checks]:
    """Ends the program afterwards, with a failure if any check has failed."""
    torch.manual_seed(0)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(probe.resolve(), device, Path(scratch))
        yield checks
    sys.exit(f"{checks.failures} checks failed" if checks.failures else 0)


def auto_class(model: str | Path, is_decoder: bool) -> Any:
    file = Path(model, "config.json")
    if file.exists() and "text_config" in json.loads(file.read_text()):
        return tf.AutoModelForImageTextToText
    return tf.AutoModelForCausalLM if is_decoder else tf.AutoModelForSequenceClassification


def load(model: str | Path, is_decoder: bool, **settings: Any) -> Any:
    auto = auto_class(model, is_decoder)
    return auto.from_pretrained(model, dtype=torch.float32, **settings).eval()


def logits_of(model: Any, rows: list[list[int]]) -> Any:
    def pad(lists: list[list[int]]) -> Any:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(it) for it in lists], True)

    mask = pad([[1] * len(row) for row in rows])
    return model(input_ids=pad(rows), attention_mask=mask).logits.flatten(0, -2)


def save_tiny(checks: Checks, settings: dict[str, Any], is_decoder: bool) -> Path:
    """Saves a random model whose config keeps `settings` in the spelling that they are given in."""
    folder = checks.folder()
    folder.mkdir()
    file = folder / "config.json"
    file.write_text(json.dumps(settings))
    model = auto_class(folder, is_decoder).from_config(tf.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        scalars = [it for name, it in model.named_buffers() if name.endswith("layer_scalar")]
        for parameter in [*model.parameters(), *scalars]:
            parameter += 0.15 * torch.randn_like(parameter)
        # Gemma 4 leaves the scaling of scores to its norms. Without it, attention is so sharp that
        # PyTorch's own steps part ways over a weight's last bit.
        for layer in model.modules():
            if hasattr(layer, "q_norm") and layer.scaling == 1:
                layer.q_norm.weight *= layer.head_dim**-0.5
            # At its starting decays the delta rule forgets within a token. That would leave its
            # state untested, and its outputs so near 0 that their norm magnifies any rounding.
            if hasattr(layer, "A_log"):
                layer.A_log -= 4
    model.save_pretrained(folder)
    file.rename(folder / "as_saved.json")
    file.write_text(json.dumps(settings))
    words = {"type": "WordLevel", "vocab": {"</s>": 0, "<|endoftext|>": 1}, "unk_token": "</s>"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


def tiny_rows(is_decoder: bool) -> list[list[int]]:
    """Rows that hold each padding id, since those get no gradient."""
    lengths = [22, 22] if is_decoder else [37, 3, 12]
    return [[0, 1, 2] + torch.randint(50, [length - 3]).tolist() for length in lengths]


def as_held(name: str, gradient: Any, model: Any) -> dict[str, Any]:
    """A gradient of experts, under the name and in the layout of Rushlight's parameter."""
    module, own = name.split(".experts.")
    if own.endswith("_bias"):
        return {name: gradient}
    if "lora_" not in own:
        return {f"{name}.weight": gradient.mT if model.config.model_type == "gpt_oss" else gradient}
    rank, stack = model.peft_config["default"].r, "gate_up" if "base_layer" in own else "down"
    if "lora_A" in own:
        return {f"{module}.experts.{stack}_proj.lora_A.weight": gradient.unflatten(0, [-1, rank])}
    by_expert = gradient.unflatten(1, [rank, -1]).permute(2, 0, 1)
    return {f"{module}.experts.{stack}_proj.lora_B.weight": by_expert}


def check_gradients(
    checks: Checks, what: str, model: Any, folder: Path, rows: list[list[int]], **job: Any
) -> None:
    if job.get("packed"):
        # The shortest goes first, since dynamic rotary positions remember the longest row so far.
        alone = {len(row): logits_of(model, [row]) for row in sorted(rows, key=len)}
        logits = torch.cat([alone[len(row)][::2] for row in rows])
    else:
        logits = logits_of(model, rows)
    targets = torch.randint(logits.shape[1], [len(logits)])
    model.zero_grad()
    torch.autograd.backward(torch.nn.functional.cross_entropy(logits, targets))
    expected: dict[str, Any] = {}
    for name, parameter in model.named_parameters():
        # Text gives the other towers no gradient.
        if parameter.grad is not None:
            for part in WRAPPING:
                name = name.replace(part, "")
            is_input_first = model.config.model_type == "gpt2" and ".c_" in name
            is_input_first &= "lora" not in name
            if ".experts." in name:
                expected |= as_held(name, parameter.grad, model)
                continue
            expected[name] = parameter.grad.t() if is_input_first else parameter.grad
            if "trainable_tokens" in name:
                # At this width, Rushlight's parameter holds an eighth of each row.
                expected[name] = 8 * parameter.grad
    answer = checks.ask(folder, rows=rows, targets=targets.tolist(), **job)
    assert set(answer["parameters"]) == set(expected), set(answer["parameters"]) ^ set(expected)
    checks.close(f"{what}: logits and gradients", 1e-4, answer, expected | {"logits": logits})


def check_architecture(checks: Checks, name: str) -> None:
    settings = (DECODERS | ENCODERS)[name]
    is_decoder = name in DECODERS
    folder, rows = save_tiny(checks, settings, is_decoder), tiny_rows(is_decoder)
    model = load(folder, is_decoder)
    check_gradients(checks, name, model, folder, rows)
    if is_decoder:
        uneven = [rows[0][:9], rows[1], rows[0][:1], rows[0][3:17]]
        what, fresh = f"{name}, packed, recomputed", load(folder, True)
        check_gradients(checks, what, fresh, folder, uneven, packed=True, recompute=True)

    (folder / "as_saved.json").replace(folder / "config.json")
    answer = checks.ask(folder, rows=rows, cached=is_decoder)
    expected = {"logits": logits_of(model, rows)}
    if is_decoder:
        model, cache, steps = load(folder, True), None, []
        keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        for piece in [rows[0][:2], *([token] for token in rows[0][2:])]:
            output = model(torch.tensor([piece]), use_cache=True, **{keyword: cache})
            cache = output[keyword]
            steps.append(output.logits[0, -1])
        expected["cached"] = torch.stack(steps)
    checks.close(f"{name}: as transformers saves it", 1e-4, answer, expected)


def check_adapter(checks: Checks, name: str) -> None:
    is_decoder = name in DECODERS
    base = save_tiny(checks, (DECODERS | ENCODERS)[name], is_decoder)
    rows = tiny_rows(is_decoder)
    answer = checks.ask(base, rows=rows, lora=4, tune=True)
    adapter, merged = answer["out"] / "adapter", answer["out"] / "model"
    model = peft.PeftModel.from_pretrained(load(base, is_decoder), adapter, is_trainable=True)
    for reader, loaded in [("peft", model.eval()), ("merged", load(merged, is_decoder))]:
        expected = {"logits": logits_of(loaded, rows)}
        checks.close(f"{name} with LoRA: {reader}", 1e-4, answer, expected)
    check_gradients(checks, f"{name} with LoRA", model, adapter, rows, lora=4)
    if is_decoder:
        uneven, what = [rows[0][:9], rows[1]], f"{name} with LoRA, packed"
        check_gradients(checks, what, model, adapter, uneven, lora=4, packed=True)

    config = peft.LoraConfig(
        r=3,
        use_rslora=True,
        target_modules="all-linear",
        init_lora_weights=False,
        task_type="CAUSAL_LM" if is_decoder else "SEQ_CLS",
    )
    theirs, folder = peft.get_peft_model(load(base, is_decoder), config).eval(), checks.folder()
    for path, parameter in theirs.named_parameters():
        # Training on text leaves the factors of the other towers so.
        if "text_config" in theirs.config and "lora_B" in path and "language_model" not in path:
            torch.nn.init.zeros_(parameter)
    theirs.save_pretrained(str(folder))
    expected = {"logits": logits_of(theirs, rows)}
    checks.close(f"{name}: an adapter from peft", 1e-4, checks.ask(folder, rows=rows), expected)


def check_untrained_rows(checks: Checks, name: str, is_tied: bool) -> None:
    """Has Rushlight train the rows of both special tokens, which equal each other."""
    what = f"{name}, {'tied' if is_tied else 'untied'}, with trained rows"
    base = save_tiny(checks, DECODERS[name] | {"tie_word_embeddings": is_tied}, True)
    weights = safetensors.torch.load_file(base / "model.safetensors")
    for table in [it for it in weights.values() if it.shape[:1] == (SIZES["vocab_size"],)]:
        table[0] = table[1]
    safetensors.torch.save_file(weights, base / "model.safetensors", {"format": "pt"})
    ends = {"bos_token": "<|endoftext|>", "eos_token": "</s>"}
    (base / "tokenizer_config.json").write_text(json.dumps(ends))

    rows = tiny_rows(True)
    answer = checks.ask(base, rows=rows, lora=4, tune=True)
    assert sum("trainable_tokens" in it for it in answer["parameters"]) == (1 if is_tied else 2)
    adapter = answer["out"] / "adapter"
    model = peft.PeftModel.from_pretrained(load(base, True), adapter, is_trainable=True).eval()
    readers = {"peft": model, "merged": load(answer["out"] / "model", True)}
    readers["transformers"] = auto_class(base, True).from_pretrained(adapter).eval()
    for reader, loaded in readers.items():
        checks.close(f"{what}: {reader}", 1e-4, answer, {"logits": logits_of(loaded, rows)})
    again = checks.folder()
    model.save_pretrained(str(again))
    check_gradients(checks, what, model, again, rows, lora=4)


def check_peft_variants(checks: Checks, name: str, is_tied: bool) -> None:
    """Each gives the logits of `peft`, as it is opened and once it is saved, or else is refused."""
    sizes = DECODERS[name] | {"tie_word_embeddings": is_tied, "attention_bias": True}
    base, rows = save_tiny(checks, sizes, True), tiny_rows(True)
    for variant, (settings, is_refused_if_tied) in PEFT_VARIANTS.items():
        what = f"{name}, {'tied' if is_tied else 'untied'}: {variant}"
        text = json.dumps({"target_modules": ["q_proj"]} | settings)
        if name == "gpt2":
            text = text.replace("embed_tokens", "wte").replace("q_proj", "c_attn")
        model, folder = load(base, True), checks.folder()
        if "resized" in variant:
            model.resize_token_embeddings(53)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, **json.loads(text))).eval()
        with torch.no_grad():
            for parameter in filter(lambda it: it.requires_grad, model.parameters()):
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(str(folder))
        if is_tied and is_refused_if_tied:
            try:
                checks.ask(folder, rows=rows)
                checks.report(what, False, "not refused")
            except RuntimeError as error:
                checks.report(what, "is not supported" in str(error), "refused")
            continue
        answer = checks.ask(folder, rows=rows, save=True)
        checks.close(what, 1e-4, answer, {"logits": logits_of(model, rows)})
        merged = {"logits": logits_of(load(answer["out"] / "model", True), rows)}
        checks.close(f"{what}, merged", 1e-4, answer, merged)


@torch.no_grad()
def check_pretrained(checks: Checks, names: list[str]) -> None:
    for name in names:
        tokenizer, config = (
            tf.AutoTokenizer.from_pretrained(name),
            tf.AutoConfig.from_pretrained(name),
        )
        rows = tokenizer(TEXTS)["input_ids"]
        checks.report(f"{name}: tokens", checks.ask(name, texts=TEXTS)["texts"] == rows)
        if config.model_type in DECODERS:
            expected = {"logits": logits_of(load(name, True), rows[:1])}
            checks.close(f"{name}: logits", 1e-3, checks.ask(name, rows=rows[:1]), expected)
            continue
        headed = checks.folder()
        model = load(name, False, id2label=dict(enumerate(LABELS)), ignore_mismatched_sizes=True)
        model.save_pretrained(headed)
        expected = {"logits": logits_of(model, rows)}
        checks.close(f"{name}: logits", 1e-3, checks.ask(headed, rows=rows), expected)

        answer = checks.ask(name, rows=rows, labels=LABELS, tune=True)
        model = load(answer["out"] / "model", False)
        assert list(model.config.id2label.values()) == LABELS
        checks.close(
            f"{name}: saved with a new head", 1e-3, answer, {"logits": logits_of(model, rows)}
        )


def check_sentence_pieces(checks: Checks) -> None:
    """Tries the kind of `tokenizer.json` that Llama 2 and Mistral come with."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "▁a"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    steps = tokenizers.normalizers
    inner.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    inner.add_special_tokens(pieces[:3])
    texts = ["a a</s>a", " a  a</s> a"]
    variants: list[dict[str, Any]] = [{}, {"legacy": True}, {"add_prefix_space": False}]
    for model_type in ["llama", "mistral"]:
        for settings in variants:
            folder = checks.folder()
            folder.mkdir()
            inner.save(str(folder / "tokenizer.json"))
            (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
            config = {"tokenizer_class": "LlamaTokenizer", **settings}
            (folder / "tokenizer_config.json").write_text(json.dumps(config))
            expected = tf.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
            found = checks.ask(folder, texts=texts)["texts"]
            checks.report(f"{model_type} {settings}: tokens", found == expected, str(expected))


def check_chat(checks: Checks, what: str, model: str | Path, chat: Any, generate: int = 0) -> Any:
    tokenizer, expected = tf.AutoTokenizer.from_pretrained(model), []
    for flag in [False, True]:
        output = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=flag)
        expected.append(output["input_ids"])
    try:
        [found] = checks.ask(model, chats=[chat], generate=generate)["chats"]
    except RuntimeError as error:
        return checks.report(what, False, str(error))
    scored = [token for token, on in zip(found["ids"], found["scored"], strict=True) if on]
    is_same = [found["ids"], found["prompt"]] == expected
    checks.report(what, is_same, f"scores {tokenizer.decode(scored)!r}" if scored else "")
    return found


def check_chats(checks: Checks) -> None:
    check_chat(checks, "chat", INSTRUCT, CHAT)
    model = load(INSTRUCT, True)
    for question in ["What is the capital of France?", "Name three uses of a candle."]:
        chat = {"messages": [{"role": "user", "content": question}]}
        found = check_chat(checks, "chat prompt", INSTRUCT, chat, generate=40)
        if found is None:
            continue
        prompt = torch.tensor([found["prompt"]])
        reply = model.generate(prompt, do_sample=False, max_new_tokens=40)[0, prompt.shape[1] :]
        reply = [token for token in reply.tolist() if token != model.config.eos_token_id]
        checks.report("greedy reply", found["reply"] == reply, f"{len(reply)} tokens")


def main() -> None:
    parts = ["encoders", "adapters", "pretrained", "chats"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's; PyTorch uses the CPU")
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    parser.add_argument("--pretrained", nargs="+", default=[BASE, ENCODER])
    args = parser.parse_args()

    with checking(args.probe, args.device) as checks:
        if "encoders" in args.only:
            for name in ENCODERS:
                check_architecture(checks, name)
                check_adapter(checks, name)
        if "adapters" in args.only:
            for name, is_tied in itertools.product(["llama", "gpt2"], [True, False]):
                check_peft_variants(checks, name, is_tied)
        if "pretrained" in args.only:
            check_pretrained(checks, args.pretrained)
        if "chats" in args.only:
            check_sentence_pieces(checks)
            check_chats(checks)


if __name__ == "__main__":
    main()
