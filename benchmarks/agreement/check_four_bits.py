#!/usr/bin/env python3
"""Checks Rushlight's weights in four bits against `bitsandbytes`, on the CPU.

cargo build --release -p rushlight-models --example probe
check_four_bits.py target/release/examples/probe
"""

import argparse
import importlib
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch

from check_models import Checks, check_gradients, load, logits_of, save_tiny, tf, tiny_rows
from model_cases import DECODERS, ENCODERS

# It has no type annotations to check against.
bnb: Any = importlib.import_module("bitsandbytes")

NESTED = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
VARIANTS: dict[str, dict[str, Any]] = {
    "NF4, nested": NESTED,
    "NF4": {"bnb_4bit_quant_type": "nf4"},
    "FP4": {},
    "NF4, nested, stored as floats": NESTED | {"bnb_4bit_quant_storage": torch.float32},
    "NF4, nested, the head too": NESTED | {"llm_int8_skip_modules": ["q_proj", "c_fc", "key"]},
}


def load_packed(folder: Path, is_decoder: bool, settings: dict[str, Any]) -> Any:
    config = tf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings
    )
    return load(folder, is_decoder, quantization_config=config, device_map="cpu")


def decoded_weights(model: Any) -> dict[str, Any]:
    """Each packed matrix as `[outputs, inputs]`."""
    packed = {name: it for name, it in model.named_parameters() if hasattr(it, "quant_state")}
    assert packed
    decode = bnb.functional.dequantize_4bit
    return {name: decode(it.data, it.quant_state) for name, it in packed.items()}


def differences(checks: Checks, folder: Path, theirs: Any, is_decoder: bool, **job: Any) -> Any:
    """How far each packed value of `theirs` is from Rushlight's, as a share of its matrix's largest."""
    answer = checks.ask(folder, rows=tiny_rows(is_decoder), save=True, **job)
    ours = dict(load(answer["out"] / "model", is_decoder).named_parameters())
    all_differences = []
    for name, expected in decoded_weights(theirs).items():
        found = ours[name].t() if ".c_" in name else ours[name]
        all_differences.append(((found - expected) / expected.abs().max()).abs().flatten())
    return torch.cat(all_differences)


def check_stored(checks: Checks, name: str, base: Path, is_decoder: bool) -> None:
    for variant, settings in VARIANTS.items():
        theirs, folder = load_packed(base, is_decoder, settings), checks.folder()
        theirs.save_pretrained(folder)
        shutil.copy(base / "tokenizer.json", folder)
        apart = differences(checks, folder, theirs, is_decoder)
        what = f"{name}, {variant}"
        checks.report(f"{what}: values", bool(apart.max() == 0), f"{apart.max():.1e}")
        rows = tiny_rows(is_decoder)
        expected = {"logits": logits_of(theirs, rows)}
        checks.close(f"{what}: logits", 1e-4, checks.ask(folder, rows=rows), expected)


def check_rounded(checks: Checks, name: str, base: Path) -> None:
    theirs, rows = load_packed(base, True, NESTED), tiny_rows(True)
    apart = differences(checks, base, theirs, True, four_bits=True)
    # On the CPU, bitsandbytes rounds about one scale in a thousand to the entry beside the nearest.
    share, step = (apart > 1e-6).float().mean(), 0.9 / 64
    is_close = bool(share < 0.01 and apart.max() < step)
    checks.report(f"{name}, rounded: values", is_close, f"{share:.2%}, by up to {apart.max():.1e}")

    answer = checks.ask(base, rows=rows, lora=4, tune=True, four_bits=True)
    adapter, merged = answer["out"] / "adapter", answer["out"] / "model"
    model = peft.PeftModel.from_pretrained(theirs, adapter, is_trainable=True).eval()
    for reader, loaded in [("peft", model), ("merged", load(merged, True))]:
        expected = {"logits": logits_of(loaded, rows)}
        checks.close(f"{name}, rounded, with LoRA: {reader}", 1e-4, answer, expected)
    check_gradients(checks, f"{name}, rounded, with LoRA", model, adapter, rows, lora=4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("probe", type=Path)
    parser.add_argument("--device", default="cpu", help="Rushlight's device")
    args = parser.parse_args()
    torch.random.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        checks = Checks(args.probe, args.device, Path(scratch))
        for name in ["llama", "gpt2", "bert"]:
            is_decoder = name in DECODERS
            settings = (DECODERS | ENCODERS)[name] | {"tie_word_embeddings": False}
            base = save_tiny(checks, settings, is_decoder)
            check_stored(checks, name, base, is_decoder)
            if is_decoder:
                check_rounded(checks, name, base)
    print(f"{checks.failures} failed")
    sys.exit(checks.failures > 0)


if __name__ == "__main__":
    main()
