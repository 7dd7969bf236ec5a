"""Random inputs and settings for one case of compare_ops.py, and their description for Rushlight."""

import random
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
NUMBERS = (*FLOATS, torch.int64, torch.int32)
SIZES = (1, 2, 3, 4, 5, 7, 8, 17, 33)

T = TypeVar("T")
M = TypeVar("M", bound=torch.nn.Module)


class Case:
    """The same seed gives the same case. With `exact`, floats are widened to f64 once drawn."""

    def __init__(self, seed: str, exact: bool) -> None:
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.exact = exact
        self.dtype = self.random.choice(FLOATS)
        self.settings: list[Any] = []
        self.inputs: list[tuple[Tensor, dict[str, Any]]] = []
        self.leaves: list[Tensor] = []

    def set(self, setting: T) -> T:
        self.settings.append(setting)
        return setting

    def between(self, low: int, high: int) -> int:
        return self.set(self.random.randint(low, high))

    def flag(self) -> bool:
        return self.set(self.random.random() < 0.5)

    def dim(self, x: Tensor) -> int:
        return self.between(-x.dim(), x.dim() - 1)

    def allow_integers(self) -> None:
        self.dtype = self.random.choice(NUMBERS)

    def shape(self, least_rank: int = 1, most_rank: int = 4) -> list[int]:
        rank = self.random.randint(least_rank, most_rank)
        return [self.random.choice(SIZES[: 9 if rank < 4 else 6]) for _ in range(rank)]

    def broadcasting_to(self, shape: Sequence[int]) -> list[int]:
        kept = shape[self.random.randint(0, len(shape)) * self.random.randint(0, 1) :]
        return [size if self.random.random() < 0.7 else 1 for size in kept]

    def tensor(
        self,
        shape: Sequence[int] | None = None,
        within: tuple[float, float] = (-4, 4),
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A view of a larger array: permuted, offset, stepped and now and then repeated."""
        shape = self.shape() if shape is None else shape
        slices = []
        for size in shape:
            start, step = self.random.choice([(0, 1), (0, 1), (0, 1), (1, 1), (0, 2), (2, 3)])
            count = 1 if self.random.random() < 0.05 else size
            slices.append([start, start + count * step, step])
        order = self.random.sample(range(len(shape)), len(shape))
        sizes = [slices[order.index(dim)][1] + self.random.randint(0, 1) for dim in sorted(order)]
        values = torch.empty(sizes).uniform_(*within, generator=self.generator)
        dtype = dtype or self.dtype
        stored = (values if dtype.is_floating_point else values.floor()).to(dtype)
        view = self.store(stored, order=order, slices=slices, shape=list(shape)).permute(order)
        return view[tuple(slice(*part) for part in slices)].expand(shape)

    def indices(self, shape: Sequence[int], limit: int) -> Tensor:
        return self.tensor(shape, (0, limit - 0.001), torch.int64)

    def mask(self, shape: Sequence[int]) -> Tensor:
        return self.tensor(shape, (0, 2), torch.bool)

    def given(self, values: Tensor) -> Tensor:
        """Values that the case made itself, as they are."""
        order = list(range(values.dim()))
        return self.store(values.detach().clone(), order=order, slices=[], shape=list(values.shape))

    def layer(self, layer: M) -> M:
        """Draws the parameters of `layer`, which become inputs."""
        self.set([name for name, _ in layer.named_parameters()])
        layer.to(torch.float64 if self.exact else self.dtype)
        for parameter in layer.parameters():
            values = torch.empty(parameter.shape).uniform_(-0.5, 0.5, generator=self.generator)
            parameter.data.copy_(self.given(values.to(self.dtype)))
            self.leaves[-1] = parameter
        return layer

    def store(self, stored: Tensor, **view: object) -> Tensor:
        self.inputs.append((stored, view))
        if not stored.is_floating_point():
            return stored
        self.leaves.append((stored.double() if self.exact else stored.clone()).requires_grad_())
        return self.leaves[-1]
