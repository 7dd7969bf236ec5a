"""The cases of compare_ops.py for losses and layers, in the manner of op_cases.py."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import rnn

from op_cases import POSITIVE, Function, op, ops
from op_inputs import Case

REDUCTIONS = ("mean", "sum", "none")


@ops("mse_loss l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits")
def loss(f: Function, c: Case) -> Any:
    x = c.tensor(within=(0.02, 0.98))
    return f(x, c.tensor(x.shape, (0.02, 0.98)), reduction=REDUCTIONS[c.between(0, 2)])


@op
def huber_loss(c: Case) -> Tensor:
    x = c.tensor()
    return F.huber_loss(
        x, c.tensor(x.shape), delta=c.set(1.5), reduction=REDUCTIONS[c.between(0, 2)]
    )


def logits_and_labels(c: Case) -> tuple[Tensor, Tensor]:
    logits = c.tensor(c.shape(2, 2))
    labels = torch.randint(logits.shape[1], logits.shape[:1], generator=c.generator)
    labels[1::3] = -100
    return logits, c.given(labels)


@op
def cross_entropy(c: Case) -> Tensor:
    return F.cross_entropy(*logits_and_labels(c))


@op
def nll_loss(c: Case) -> Tensor:
    return F.nll_loss(*logits_and_labels(c), reduction=REDUCTIONS[c.between(0, 2)])


@op
def cross_entropy_with(c: Case) -> Tensor:
    if c.random.random() < 0.5:
        logits, target = logits_and_labels(c)
    else:
        logits = c.tensor(c.shape(2, 2))
        target = c.tensor(logits.shape, (0, 1))
    weight, smoothing = c.tensor(logits.shape[1:], POSITIVE).detach(), c.set(0.125)
    reduction = REDUCTIONS[c.between(0, 2)]
    return F.cross_entropy(logits, target, weight, reduction=reduction, label_smoothing=smoothing)


@op
def layer_norm(c: Case) -> Tensor:
    x = c.tensor([*c.shape(0, 2), c.random.randint(4, 40)])
    return F.layer_norm(x, x.shape[-1:], c.tensor(x.shape[-1:]), c.tensor(x.shape[-1:]))


@op
def rms_norm(c: Case) -> Tensor:
    x = c.tensor([*c.shape(0, 2), c.random.randint(4, 40)])
    return F.rms_norm(x, list(x.shape[-1:]), c.tensor(x.shape[-1:]), 1e-5)


@op
def group_norm(c: Case) -> Tensor:
    x = c.tensor([*c.shape(1, 1), 12, *c.shape(0, 2)])
    return F.group_norm(x, c.between(1, 3), c.tensor([12]), c.tensor([12]))


@op
def attention(c: Case) -> Tensor:
    (batch, queries, keys), size = c.shape(3, 3), c.random.choice([4, 16])
    q, k, v = (
        c.tensor([batch, *rest, size], (-1, 1)) for rest in [(4, queries), (2, keys), (2, keys)]
    )
    return F.scaled_dot_product_attention(q, k, v, is_causal=c.flag(), enable_gqa=True)


@op
def multihead_attention(c: Case) -> Tensor:
    batch, queries, keys = c.shape(3, 3)
    x = c.tensor([batch, queries, 12], (-1, 1))
    memory = c.tensor([batch, keys, c.random.choice([5, 12])], (-1, 1)) if c.flag() else x
    seen = torch.rand(queries, memory.shape[1], generator=c.generator) < 0.7
    seen[:, 0] = True
    width, mask = memory.shape[2], ~c.given(seen)
    layer = torch.nn.MultiheadAttention(
        12, c.between(1, 4), kdim=width, vdim=width, batch_first=True
    )
    output: Tensor = c.layer(layer)(x, memory, memory, attn_mask=mask)[0]
    return output


@ops(lstm=torch.nn.LSTM, gru=torch.nn.GRU)
def recurrent(kind: Function, c: Case) -> Sequence[Tensor]:
    batch, steps, inputs, hidden = (c.random.randint(1, 6) for _ in range(4))
    x = c.tensor([batch, steps, inputs], (-1, 1))
    layers, both_ways = c.between(1, 2), c.flag()
    lengths = c.tensor([batch], (1, steps + 0.999), torch.int64)
    is_lstm = kind is torch.nn.LSTM
    states = [
        c.tensor([layers * (1 + both_ways), batch, hidden], (-1, 1)) for _ in range(1 + is_lstm)
    ]
    layer = c.layer(kind(inputs, hidden, layers, bidirectional=both_ways))
    packed = rnn.pack_padded_sequence(
        x, lengths.contiguous(), batch_first=True, enforce_sorted=False
    )
    output, last = layer(packed, tuple(states) if is_lstm else states[0])
    padded = rnn.pad_packed_sequence(output, batch_first=True, total_length=steps)[0]
    return [padded, *(last if is_lstm else [last])]


def image(c: Case, channels: int, name: str) -> Tensor:
    sizes = [c.random.randint(7, 12) for _ in range(1 if "1d" in name else 2)]
    return c.tensor([c.random.randint(1, 3), channels, *sizes], (-1, 1))


@ops("conv1d conv2d conv_transpose1d conv_transpose2d")
def convolution(f: Function, c: Case) -> Any:
    x = image(c, 6, f.__name__)
    stride, padding, dilation, groups = (c.between(*r) for r in [(1, 3), (0, 2), (1, 2), (1, 3)])
    kernel = [c.random.randint(1, 3) for _ in x.shape[2:]]
    weight = c.tensor([6, 6 // groups, *kernel], (-1, 1))
    return f(x, weight, c.tensor([6]), stride, padding, dilation=dilation, groups=groups)


@ops("max_pool1d max_pool2d avg_pool1d avg_pool2d")
def pooling(f: Function, c: Case) -> Any:
    x = image(c, 3, f.__name__)
    return f(x, c.between(2, 4), c.between(1, 3), c.between(0, 1), ceil_mode=c.flag())


@ops("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d")
def adaptive_pooling(f: Function, c: Case) -> Any:
    return f(image(c, 3, f.__name__), c.between(1, 9))


@ops("interpolate")
def resizing(f: Function, c: Case) -> Any:
    x, size = image(c, 2, "2d"), c.set([c.random.randint(1, 20) for _ in range(2)])
    smooth = [(mode, aligned) for mode in ("bilinear", "bicubic") for aligned in (False, True)]
    mode, aligned = [("nearest", None), *smooth][c.between(0, 4)]
    return f(x, size, mode=mode, align_corners=aligned)


@op
def batch_norm(c: Case) -> Tensor:
    x = image(c, 5, "2d")
    output: Tensor = c.layer(torch.nn.BatchNorm2d(5))(x)
    return output


@op
def batch_norm_eval(c: Case) -> Tensor:
    """With the running statistics that one batch leaves."""
    x = c.tensor([c.random.randint(2, 9), 5, *c.shape(0, 1)])
    layer = c.layer(torch.nn.BatchNorm1d(5, momentum=c.set(0.75)))
    layer(x)
    output: Tensor = layer.eval()(x)
    return output


def per_axis(c: Case, low: int, high: int) -> list[int]:
    return c.set([c.random.randint(low, high) for _ in range(2)])


@ops(uneven_conv2d=F.conv2d, uneven_conv_transpose2d=F.conv_transpose2d)
def uneven_convolution(f: Function, c: Case) -> Any:
    """With other settings for each axis, and an output padding."""
    x = image(c, 3, "2d")
    weight = c.tensor([3, 3, c.random.randint(1, 3), c.random.randint(1, 3)], (-1, 1))
    stride, padding, dilation = per_axis(c, 1, 3), per_axis(c, 0, 2), per_axis(c, 1, 2)
    if f is F.conv2d:
        return f(x, weight, None, stride, padding, dilation)
    output_padding = c.set([c.random.randrange(step) for step in stride])
    return f(x, weight, None, stride, padding, output_padding, dilation=dilation)


@ops(uneven_max_pool2d=F.max_pool2d, uneven_avg_pool2d=F.avg_pool2d)
def uneven_pooling(f: Function, c: Case) -> Any:
    """With other settings for each axis, and those that only one kind of pooling has."""
    x = image(c, 3, "2d")
    window = per_axis(c, 2, 3), per_axis(c, 1, 3), per_axis(c, 0, 1)
    if f is F.max_pool2d:
        return f(x, *window, ceil_mode=c.flag(), dilation=per_axis(c, 1, 2))
    return f(x, *window, ceil_mode=c.flag(), count_include_pad=c.flag())


@op
def second_derivative(c: Case) -> Tensor:
    """The result is a small network's gradient by its input."""
    c.dtype = torch.float32
    x, weight = image(c, 2, "2d"), c.tensor([4, 2, 3, 3], (-1, 1))
    features = c.layer(torch.nn.BatchNorm2d(4))(F.conv2d(x, weight))
    scores = F.max_pool2d(F.silu(features), 2).flatten(1).logsumexp(1)
    return torch.autograd.grad(scores.sum(), x, create_graph=True)[0]
