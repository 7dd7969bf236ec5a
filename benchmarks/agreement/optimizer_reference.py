"""Print what PyTorch's optimizers and the schedules of transformers give on a small problem.

The library's tests repeat the problem and compare. To renew their reference values:

    python benchmarks/agreement/optimizer_reference.py \
        > crates/rushlight/tests/suite/library/fixtures/optimizer_reference.json
"""

import json
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.optim import SGD, Adam, AdamW, Muon, Optimizer

STEPS = 20
SHAPES = {"wide": (4, 6), "tall": (7, 3), "bias": (3,), "seldom": (2,)}

Parameters = dict[str, torch.Tensor]
Builder = Callable[[Parameters], list[Optimizer]]


def pattern(shape: tuple[int, ...], salt: int) -> torch.Tensor:
    """Irregular values that are exact in f32."""
    index = torch.arange(math.prod(shape))
    values = (index * index * 7 + index * salt * 5 + salt * 13) % 29 - 14
    return (values / 8).reshape(shape)


def train(build: Builder, max_norm: float = math.inf) -> dict[str, list[float]]:
    """The parameters after all steps, under the names of SHAPES, and each step's gradient norm."""
    parameters = {name: pattern(shape, 0) for name, shape in SHAPES.items()}
    optimizers = build(parameters)
    norms = []
    for step in range(1, STEPS + 1):
        for name, value in parameters.items():
            is_unused = name == "seldom" and step % 3 != 0
            value.grad = None if is_unused else value * 0.5 + pattern(SHAPES[name], step)
        norms.append(float(torch.nn.utils.clip_grad_norm_(parameters.values(), max_norm)))
        for optimizer in optimizers:
            optimizer.step()
    values = {name: value.flatten().tolist() for name, value in parameters.items()}
    return values | {"norms": norms}


def decaying_matrices(kind: Callable[..., Optimizer], **settings: Any) -> Builder:
    def build(parameters: Parameters) -> list[Optimizer]:
        matrices = {"params": [parameters["wide"], parameters["tall"]]}
        vectors = {"params": [parameters["bias"], parameters["seldom"]], "weight_decay": 0.0}
        return [kind([matrices, vectors], **settings)]

    return build


def adamw_with_groups(parameters: Parameters) -> list[Optimizer]:
    groups: list[dict[str, Any]] = [
        {"params": [parameters["wide"]], "lr": 0.005},
        {"params": [parameters["tall"]], "lr": 0.005, "weight_decay": 0.0},
        {"params": [parameters["bias"]], "weight_decay": 0.3},
        {"params": [parameters["seldom"]], "weight_decay": 0.0},
    ]
    return [AdamW(groups, lr=0.05, weight_decay=0.1, betas=(0.8, 0.95), eps=1e-3)]


def muon(names: list[str], **settings: Any) -> Builder:
    def build(parameters: Parameters) -> list[Optimizer]:
        others = [
            {"params": [value], "weight_decay": 0.1 if value.ndim >= 2 else 0.0}
            for name, value in parameters.items()
            if name not in names
        ]
        chosen = [parameters[name] for name in names]
        return [Muon(chosen, lr=0.02, **settings), AdamW(others, lr=0.02)]

    return build


def rates(schedule: Callable[..., Any]) -> list[float]:
    optimizer = SGD([torch.zeros(1)], lr=0.5)
    scheduler = schedule(optimizer, num_warmup_steps=3)
    values = []
    for _ in range(STEPS + 1):
        values.append(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    return values


def main() -> None:
    sgd = partial(decaying_matrices, SGD, lr=0.05, weight_decay=0.1)
    linear = partial(transformers.get_linear_schedule_with_warmup, num_training_steps=STEPS)
    cosine = partial(transformers.get_cosine_schedule_with_warmup, num_training_steps=STEPS)
    results = {
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "sgd": train(sgd()),
        "sgd_momentum": train(sgd(momentum=0.9)),
        "sgd_nesterov_clipped": train(sgd(momentum=0.9, nesterov=True), max_norm=8.0),
        "adam": train(decaying_matrices(Adam, lr=0.05, weight_decay=0.1)),
        "adamw": train(decaying_matrices(AdamW, lr=0.05)),
        "adamw_groups_clipped": train(adamw_with_groups, max_norm=1.0),
        "muon": train(muon(["wide", "tall"])),
        "muon_options": train(
            muon(["tall"], momentum=0.8, nesterov=False, adjust_lr_fn="match_rms_adamw")
        ),
        "constant": rates(transformers.get_constant_schedule_with_warmup),
        "linear": rates(linear),
        "cosine": rates(cosine),
    }
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in results.items()]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
