#!/usr/bin/env python3
"""Times PyTorch's FlashAttention-2 and cuDNN kernels on the work of `--example attention`.

That is causal bf16 attention over 16,384 tokens. The forward pass is credited with two products over
half of the scores, and the backward pass with five.
"""

from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

TOKENS = 16384
WIDTH = 4096
WARMUP_STEPS = 3
TIMED_STEPS = 20


def seconds(work: Callable[[], object]) -> float:
    """The mean time on the GPU. The warm-up is still queued when the timed calls begin."""
    for _ in range(WARMUP_STEPS):
        work()
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(TIMED_STEPS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / TIMED_STEPS / 1e3


def measure(size: int, length: int) -> str:
    heads = WIDTH // size
    q, k, v = (
        torch.randn(TOKENS // length, length, count, size, device="cuda", dtype=torch.bfloat16)
        .transpose(1, 2)
        .requires_grad_()
        for count in (heads, heads // 4, heads // 4)
    )

    def attend() -> torch.Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )

    output = attend()
    forward = seconds(attend)
    backward = seconds(lambda: torch.autograd.grad(output, (q, k, v), output, retain_graph=True))
    product = TOKENS * length * WIDTH / 1e12
    speeds = f"{2 * product / forward:.0f} / {5 * product / backward:.0f}"
    return f"{speeds}, {(forward + backward) * 1e3:.3f} ms together"


def main() -> None:
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        print(f"TFLOP/s forward / backward of {backend.name} on {torch.cuda.get_device_name()}")
        for size in (64, 128, 256):
            for length in (256, 1024, 4096, 16384):
                with sdpa_kernel(backend):
                    print(f"head {size}, rows of {length}: {measure(size, length)}", flush=True)


if __name__ == "__main__":
    main()
