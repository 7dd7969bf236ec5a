#!/usr/bin/env python3
"""Times one PyTorch training step, as the baseline for `rushlight bench train`.

A step is forward, mean cross-entropy, backward, clipping to norm 1 and AdamW, on fresh random
input, with f32 master weights. Prints one JSON line. Weights are random, so nothing is downloaded.

    torch_step.py gpt2-tuned --batch 32 --seq 1024 --mode compile
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

sys.path.append(str(Path(__file__).resolve().parents[1] / "agreement"))
import common

VOCABULARY, PADDED_VOCABULARY = 50257, 50304
CONTEXT, WIDTH, HEADS, LAYERS = 1024, 768, 12, 12
PRESETS: dict[str, dict[str, object]] = {
    "gpt2": {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}

Step = Callable[[], Tensor]


class TunedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        batch, seq, _ = x.shape
        parts = self.qkv(self.norm1(x)).split(WIDTH, dim=2)
        q, k, v = (part.view(batch, seq, HEADS, -1).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, seq, WIDTH))
        branch = self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))
        return torch.add(x, branch)


class TunedGpt2(nn.Module):
    """GPT-2 as an expert writes it for speed, with a padded vocabulary and no dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(PADDED_VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(TunedBlock() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return functional.linear(self.norm(self.blocks(x)), self.tokens.weight)


def build(name: str) -> tuple[nn.Module, int]:
    """The model, and the number of its classes or tokens."""
    if name == "gpt2-tuned":
        return TunedGpt2(), VOCABULARY
    if name == "resnet50":
        network = importlib.import_module("timm").create_model(name)
        return network.to(memory_format=torch.channels_last), 1000
    library = importlib.import_module("transformers")
    if name in PRESETS:
        config = library.AutoConfig.for_model(**PRESETS[name])
    else:
        config = library.AutoConfig.from_pretrained(name)
    network = library.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    return common.Logits(network), config.vocab_size


def draw_batch(args: argparse.Namespace, classes: int) -> tuple[Tensor, Tensor]:
    if args.model == "resnet50":
        images = torch.randn(args.batch, 224, 224, 3, device=args.device).permute(0, 3, 1, 2)
        return images, torch.randint(classes, [args.batch], device=args.device)
    ids, labels = torch.randint(classes, (2, args.batch, args.seq), device=args.device)
    return ids, labels


def training_step(args: argparse.Namespace) -> Step:
    torch.backends.cudnn.benchmark = True
    model, classes = build(args.model)
    model.to(args.device).train()
    optimizer = common.adamw(model.parameters(), 1e-4, 0.1, capturable=args.graph)

    def mean_loss(inputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten())

    mode = None if args.mode == "compile" else args.mode
    run = mean_loss if args.mode == "eager" else torch.compile(mean_loss, mode=mode)

    def step() -> Tensor:
        inputs, labels = draw_batch(args, classes)
        with common.autocast(args):
            loss = run(inputs, labels)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return captured(step) if args.graph else step


def captured(step: Step) -> Step:
    """Returns a function that replays `step`, optimizer included, as one CUDA graph."""
    new_stream: Callable[[], torch.cuda.Stream] = torch.cuda.Stream
    side = new_stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        loss = step()

    def replay() -> Tensor:
        graph.replay()
        return loss

    return replay


def timed(step: Step, count: int) -> tuple[float, float]:
    """The mean seconds of `count` steps, and the last loss."""
    start = time.perf_counter()
    for _ in range(count - 1):
        step()
    loss = step().item()
    return (time.perf_counter() - start) / count, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model",
        help="gpt2-tuned, resnet50 (timm), or of `transformers` gpt2, smollm2-135m or a folder",
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seq", type=int, default=1024)
    common.add_device_flags(parser)
    parser.add_argument("--mode", choices=["eager", "compile", "reduce-overhead"], default="eager")
    parser.add_argument("--graph", action="store_true", help="capture the step in one CUDA graph")
    parser.add_argument("--warmup", type=int, default=5)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()

    cuda = args.device == "cuda"
    started = time.perf_counter()
    step = training_step(args)
    timed(step, 1)
    first_step_s = time.perf_counter() - started
    timed(step, max(args.warmup, 1))
    group = 5 if cuda else 1  # steps between reads, so that the host may run ahead of the GPU
    samples = [timed(step, group) for _ in range(max(args.steps // group, 1))]
    step_s = statistics.median(seconds for seconds, _ in samples)
    report = {
        "peer": f"torch {torch.__version__} {args.mode}{' graph' * args.graph}",
        "model": args.model,
        "batch": args.batch,
        "seq": args.seq,
        "dtype": common.dtype_name(args),
        "device": torch.cuda.get_device_name() if cuda else "cpu",
        "first_step_s": round(first_step_s, 2),
        "step_ms": round(step_s * 1e3, 3),
        "items_per_s": round(
            args.batch * (1 if args.model == "resnet50" else args.seq) / step_s, 1
        ),
        "loss": round(samples[-1][1], 4),
        "peak_bytes": torch.cuda.max_memory_allocated() if cuda else None,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
