"""What PyTorch computes for each op of compare_ops.py.

A case draws its inputs and settings in the order in which crates/rushlight/examples/op_runner/ops.rs
takes them. To add an op, write a function here and a line there.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from op_inputs import Case

Function = Callable[..., Any]
Op = Callable[[Case], Tensor | Sequence[Tensor]]
OPS: dict[str, Op] = {}

POSITIVE = (0.1, 4.0)


def op(case: Op) -> Op:
    OPS[case.__name__] = case
    return case


def ops(names: str = "", **renamed: Function) -> Callable[[Function], Function]:
    """Registers a case for several functions, which have Rushlight's names unless `renamed`."""

    def register(case: Function) -> Function:
        named = {name: getattr(F, name, None) or getattr(torch, name) for name in names.split()}
        OPS.update({name: partial(case, f) for name, f in (named | renamed).items()})
        return case

    return register


def resized(x: Tensor, dim: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[dim] = size
    return shape


@ops("exp tanh erf sin cos floor ceil trunc round sign sigmoid gelu relu6 silu mish softplus")
@ops("hardsigmoid hardswish expm1 mean norm", log_sigmoid=F.logsigmoid)
@ops(gelu_tanh=partial(F.gelu, approximate="tanh"))
def of_floats(f: Function, c: Case) -> Any:
    return f(c.tensor(within=(-7, 7)))


@ops("abs neg square relu sum max min", diagonal=lambda x: x.diagonal(0, -2, -1))
@ops("any all")
def of_numbers(f: Function, c: Case) -> Any:
    c.allow_integers()
    return f(c.tensor(c.shape(2)))


@ops("log sqrt rsqrt log1p log2 reciprocal tan")
def of_positives(f: Function, c: Case) -> Any:
    return f(c.tensor(within=(0.1, 1.4)))


@ops("var std prod")
def of_several(f: Function, c: Case) -> Any:
    return f(c.tensor([c.random.randint(2, 5), 3], (0.5, 1.5)))


@ops("leaky_relu elu")
def with_slope(f: Function, c: Case) -> Any:
    return f(c.tensor(), c.set(0.25))


@ops("add sub mul eq ne lt le gt ge maximum minimum")
def of_two_numbers(f: Function, c: Case) -> Any:
    c.allow_integers()
    shape = c.shape(0)
    return f(c.tensor(c.broadcasting_to(shape)), c.tensor(c.broadcasting_to(shape)))


@ops("div pow")
def of_two_positives(f: Function, c: Case) -> Any:
    x = c.tensor(within=POSITIVE)
    return f(x, c.tensor(c.broadcasting_to(x.shape), (0.5, 2)))


@ops("remainder", floor_divide=partial(torch.div, rounding_mode="floor"))
def of_division(f: Function, c: Case) -> Any:
    c.allow_integers()
    x = c.tensor(within=(-30, 30))
    return f(x, c.tensor(c.broadcasting_to(x.shape), c.random.choice([(1, 5), (-5, -1)])))


@ops("argmax argmin", sum_dim=torch.sum, max_dim=torch.amax, min_dim=torch.amin)
@ops(max_with_index=torch.max, any_dim=torch.any, all_dim=torch.all)
def reducing_numbers(f: Function, c: Case) -> Any:
    c.allow_integers()
    x = c.tensor()
    return f(x, c.dim(x), c.flag())


@ops("logsumexp", mean_dim=torch.mean, prod_dim=torch.prod)
@ops(norm_dim=lambda x, dim, keepdim: x.norm(2, dim, keepdim))
def reducing_floats(f: Function, c: Case) -> Any:
    x = c.tensor(within=(-1.3, 1.3))
    return f(x, c.dim(x), c.flag())


@ops(var_dim=torch.var, std_dim=torch.std)
def spread(f: Function, c: Case) -> Any:
    x = c.tensor()
    dim = c.dim(x)
    return f(x, dim, correction=c.between(0, min(1, x.shape[dim] - 1)), keepdim=c.flag())


@ops("softmax log_softmax cumprod")
def along_floats(f: Function, c: Case) -> Any:
    x = c.tensor(within=(-1.3, 1.3))
    return f(x, c.dim(x))


@ops("cumsum unbind", flip=lambda x, dim: x.flip(dim))
def along_numbers(f: Function, c: Case) -> Any:
    c.allow_integers()
    x = c.tensor()
    return f(x, c.dim(x))


@ops("tril triu")
def triangle(f: Function, c: Case) -> Any:
    c.allow_integers()
    return f(c.tensor(c.shape(2)), c.between(-4, 4))


@ops("repeat_interleave", roll=lambda x, shift, dim: x.roll(shift, dim))
def counted_along(f: Function, c: Case) -> Any:
    c.allow_integers()
    x = c.tensor()
    return f(x, c.between(0, 9), c.dim(x))


@ops("cat stack")
def joining(f: Function, c: Case) -> Any:
    c.allow_integers()
    x = c.tensor()
    return f([x, c.tensor(x.shape)], c.dim(x))


@op
def clamp(c: Case) -> Tensor:
    return c.tensor().clamp(c.set(-1.5), c.set(2.0))


@op
def select(c: Case) -> Tensor:
    c.allow_integers()
    shape = c.shape()
    return torch.where(c.mask(c.broadcasting_to(shape)), c.tensor(shape), c.tensor(shape[-1:]))


@op
def lerp(c: Case) -> Tensor:
    x = c.tensor()
    return x.lerp(c.tensor(c.broadcasting_to(x.shape)), c.tensor(x.shape, (0, 1)))


@op
def masked_fill(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    return x.masked_fill(c.mask(c.broadcasting_to(x.shape)), c.set(-3.0))


@op
def normalize(c: Case) -> Tensor:
    x = c.tensor(within=POSITIVE)
    return F.normalize(x, 2, c.dim(x), c.set(1e-3))


@op
def glu(c: Case) -> Tensor:
    return F.glu(c.tensor([*c.shape(0, 2), 6]), c.set(-1))


@op
def sort(c: Case) -> Sequence[Tensor]:
    c.allow_integers()
    x = c.tensor(c.random.choice([c.shape(), [2, 700]]))
    return x.sort(dim=c.dim(x), descending=c.flag(), stable=True)


@op
def topk(c: Case) -> Sequence[Tensor]:
    """PyTorch's own leaves the order of ties open."""
    c.allow_integers()
    x = c.tensor()
    dim = c.random.randrange(x.dim())
    k = c.between(0, x.shape[dim])
    return [
        part.narrow(dim, 0, k) for part in x.sort(dim=c.set(dim), descending=c.flag(), stable=True)
    ]


@op
def searchsorted(c: Case) -> Tensor:
    shape = c.shape(1, 2)
    rows = c.given(torch.randint(-5, 5, shape, generator=c.generator).sort().values)
    values = c.tensor([*shape[:-1], 9], (-6, 6), torch.int64)
    return torch.searchsorted(rows, values, right=c.flag())


@op
def slice_step(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    span = slice(c.between(-9, 3), c.between(-3, 20), c.between(1, 4))
    return x.movedim(dim, 0)[span].movedim(0, dim)


@op
def narrow(c: Case) -> Tensor:
    x = c.tensor()
    dim = c.dim(x)
    start = c.between(0, x.shape[dim] - 1)
    return x.narrow(dim, start, c.between(0, x.shape[dim] - start))


@op
def slice_scatter(c: Case) -> Tensor:
    x = c.tensor()
    dim = c.dim(x)
    start = c.between(0, x.shape[dim] - 1)
    return x.slice_scatter(c.tensor(resized(x, dim, x.shape[dim] - start)), dim, start)


@op
def split(c: Case) -> Sequence[Tensor]:
    x = c.tensor()
    first = c.random.randint(0, x.shape[-1])
    return torch.split_with_sizes(x, c.set([first, x.shape[-1] - first]), c.set(-1))


@op
def reshape(c: Case) -> Tensor:
    x = c.tensor()
    return x.reshape(c.set(c.random.sample(x.shape, x.dim())))


@op
def repeat(c: Case) -> Tensor:
    x = c.tensor(c.shape(0, 3))
    return x.repeat(c.set([c.random.randint(1, 3) for _ in range(x.dim() + 1)]))


@op
def pad(c: Case) -> Tensor:
    x = c.tensor(c.shape(3, 4))
    widths = c.set([[c.random.randrange(size) for _ in range(2)] for size in x.shape[:-3:-1]])
    mode = ("constant", "reflect", "replicate", "circular")[c.between(0, 3)]
    return F.pad(x, [*widths[0], *widths[1]], mode, 1.5 if mode == "constant" else None)


@op
def one_hot(c: Case) -> Tensor:
    return torch.nn.functional.one_hot(c.indices(c.shape(0, 2), 5), c.set(5))


@op
def embedding(c: Case) -> Tensor:
    return F.embedding(c.indices(c.shape(1, 2), 7), c.tensor([7, *c.shape(1, 1)]))


@op
def gather(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    return x.gather(dim, c.indices(resized(x, dim, 6), x.shape[dim]))


@op
def index_select(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    return x.index_select(dim, c.indices([6], x.shape[dim]))


@op
def index_add(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    return x.index_add(dim, c.indices([6], x.shape[dim]), c.tensor(resized(x, dim, 6)))


@op
def scatter_add(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    indices = c.indices(resized(x, dim, 6), x.shape[dim])
    return x.scatter_add(dim, indices, c.tensor(indices.shape))


@op
def scatter(c: Case) -> Tensor:
    """PyTorch leaves the winner among equal indices open, so there are none."""
    c.allow_integers()
    x = c.tensor()
    dim = c.dim(x)
    order = torch.rand(x.shape, generator=c.generator).argsort(dim)
    indices = c.given(order.narrow(dim, 0, c.random.randint(1, x.shape[dim])))
    return x.scatter(dim, indices, c.tensor(indices.shape))


@op
def matmul(c: Case) -> Tensor:
    batch, (m, k, n) = c.shape(0, 2), c.shape(3, 3)
    left = c.random.choice([[*c.broadcasting_to(batch), m, k]] * 3 + [[k]])
    right = c.random.choice([[*c.broadcasting_to(batch), k, n]] * 3 + [[k]])
    return c.tensor(left) @ c.tensor(right)


@op
def linear(c: Case) -> Tensor:
    x, (outputs,) = c.tensor(), c.shape(1, 1)
    return torch.nn.functional.linear(x, c.tensor([outputs, x.shape[-1]]), c.tensor([outputs]))


@op
def einsum(c: Case) -> Tensor:
    sizes = {letter: c.random.randint(1, 4) for letter in "abcdE"}
    terms = [
        "".join(c.random.choices(list(sizes), k=c.random.randint(0, 3)))
        for _ in range(c.between(1, 3))
    ]
    batch = c.random.choice([[], [2, 3]])
    shapes = [[*c.broadcasting_to(batch), *(sizes[letter] for letter in term)] for term in terms]
    used = sorted(set("".join(terms)))
    result = "".join(c.random.sample(used, c.random.randint(0, len(used))))
    equation = ",".join("..." + term for term in terms) + c.random.choice(
        ["", "->..." + result, "->" + result]
    )
    return torch.einsum(c.set(equation), *(c.tensor(shape, (-2, 2)) for shape in shapes))


@op
def masked_select(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    return x.masked_select(c.mask(c.broadcasting_to(x.shape)))


@op
def chunk(c: Case) -> Sequence[Tensor]:
    c.allow_integers()
    return c.tensor([*c.shape(0, 2), 6]).chunk(c.between(1, 3), c.set(-1))


@op
def transpose(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor()
    return x.transpose(c.dim(x), c.dim(x))


@op
def flatten(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor(c.shape(2))
    return x.flatten(c.between(0, x.dim() - 2), c.between(-2, -1))


@op
def linspace(c: Case) -> Tensor:
    x = c.tensor(c.shape(1, 1))
    first, last = (c.set(c.random.uniform(-4, 4)) for _ in range(2))
    return x * torch.linspace(first, last, len(x))


@op
def eye(c: Case) -> Tensor:
    c.allow_integers()
    x = c.tensor(c.shape(1, 1))
    return x + torch.eye(len(x), dtype=x.dtype)
