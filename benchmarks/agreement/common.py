"""What the PyTorch comparisons share: their flags, the data's windows, the loss and the optimizer."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

IGNORED = -100


def add_device_flags(
    parser: argparse.ArgumentParser, dtypes: Iterable[str] = ("f32", "bf16")
) -> None:
    cuda = torch.cuda.is_available()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if cuda else "cpu")
    parser.add_argument("--dtype", choices=list(dtypes), help="default: bf16 on CUDA, else f32")


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a Hugging Face folder or a hub id")
    parser.add_argument(
        "--data", type=Path, required=True, help="a UTF-8 file, or a folder of them"
    )
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--bits", type=int, choices=[4], help="needs bitsandbytes")
    add_device_flags(parser, ("f32", "bf16", "f16"))


def dtype_name(args: argparse.Namespace) -> str:
    return str(args.dtype or ("bf16" if args.device == "cuda" else "f32"))


def autocast(args: argparse.Namespace) -> torch.autocast:
    dtype = torch.float16 if dtype_name(args) == "f16" else torch.bfloat16
    return torch.autocast(args.device, dtype, enabled=dtype_name(args) != "f32")


class Logits(nn.Module):
    """A `transformers` model as a plain function from ids to logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(ids, use_cache=False).logits
        return logits


def load_model(args: argparse.Namespace, dropout: float | None = None) -> Logits:
    """An adapter's folder gives its base, frozen, with the adapter ready to train on."""
    import transformers

    # It builds its classes at run time, where a type checker cannot follow.
    tf: Any = transformers
    settings: dict[str, Any] = {"dtype": torch.float32}
    if args.bits:
        settings["device_map"] = args.device
        settings["quantization_config"] = tf.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if dtype_name(args) == "bf16" else torch.float32,
        )
    auto = tf.AutoModelForCausalLM
    if (Path(args.model) / "adapter_config.json").exists():
        import peft

        auto, settings["is_trainable"] = peft.AutoPeftModelForCausalLM, True
    model = auto.from_pretrained(args.model, **settings)
    for module in model.modules():
        if dropout is not None and isinstance(module, nn.Dropout):
            module.p = dropout
    return Logits(model).to(args.device)


def read_windows(args: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The ids and labels of every window of the data, with the last one padded and masked."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    visible = (
        path
        for path in args.data.rglob("*")
        if path.is_file() and not any(part[0] == "." for part in path.relative_to(args.data).parts)
    )
    tokens: list[int] = []
    for path in sorted(visible) if args.data.is_dir() else [args.data]:
        text = path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
        tokens += [*tokenizer(text, verbose=False).input_ids, tokenizer.eos_token_id]
    padding = -(len(tokens) - 1) % args.seq
    ids = torch.tensor(tokens[:-1] + [0] * padding, device=args.device)
    labels = torch.tensor(tokens[1:] + [IGNORED] * padding, device=args.device)
    return ids.view(-1, args.seq), labels.view(-1, args.seq)


def summed_loss(model: nn.Module, ids: Tensor, labels: Tensor, args: argparse.Namespace) -> Tensor:
    with autocast(args):
        logits = model(ids).flatten(0, 1)
        return nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum")


def count_scored(labels: Tensor) -> int:
    return int((labels != IGNORED).sum())


def adamw(
    parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, capturable: bool = False
) -> torch.optim.AdamW:
    """AdamW that decays only parameters of two or more dimensions."""
    listed = list(parameters)
    groups = [
        {"params": [p for p in listed if p.dim() >= 2], "weight_decay": weight_decay},
        {"params": [p for p in listed if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, fused=True, capturable=capturable)
