"""Telling whether weights have changed, and hashing them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

Weights = Sequence[Float[Tensor, "..."]]

_VALUES_HASHED_AT_ONCE = 2**20


class Weight(nn.Parameter):
    """A parameter whose writes are all counted. torch counts none that go through `.data`."""

    @torch.inference_mode(False)  # a tensor made in that mode has no count
    def __new__(cls, data: Float[Tensor, "..."], requires_grad: bool = True) -> "Weight":
        return super().__new__(cls, data.clone() if data.is_inference() else data, requires_grad)

    @property
    def data(self) -> Float[Tensor, "..."]:
        return self.detach()

    @data.setter
    def data(self, values: Float[Tensor, "..."]) -> None:
        if (values.data_ptr(), values.stride()) != (self.data_ptr(), self.stride()):
            torch.autograd.graph.increment_version(self)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Weight, (self.detach(), self.requires_grad)


def _count_step(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """A fused optimiser's writes are not counted either."""
    stepped = (each for group in optimiser.param_groups for each in group["params"])
    torch.autograd.graph.increment_version(
        [each for each in stepped if isinstance(each, Weight) and each.grad is not None]
    )


register_optimizer_step_post_hook(_count_step)


def write_marks(weights: Weights) -> list[object]:
    """Marks that differ after a write. They cost no reading, unless a user put in a parameter."""
    return [
        (id(weight), weight._version) if isinstance(weight, Weight) else _checksum(weight)
        for weight in weights
    ]


def weight_digest(weight: Float[Tensor, "..."], dtype: torch.dtype = torch.float32) -> bytes:
    digest = hashlib.sha256()
    for part in weight.detach().flatten().split(_VALUES_HASHED_AT_ONCE):
        digest.update(_bytes_of(part.to(dtype)))
    return digest.digest()


def joined_digests(digests: Iterable[bytes]) -> str:
    """A model's fingerprint. Stored results depend on the order of its parameters."""
    return hashlib.sha256(b"".join(digests)).hexdigest()


class WeightWatch:
    """Compares a model's weights with those that it was given.

    A checksum, ten times as quick as a fingerprint, decides. It is taken again after any write.
    """

    def __init__(self, weights: Weights, unrounded: str | None = None) -> None:
        self.look_again(weights)
        self._original, self._unrounded = self._present, unrounded
        self._fingerprints: dict[tuple[bytes, torch.dtype], str] = {}

    def look_again(self, weights: Weights) -> None:
        """This also sees writes that bypass torch, such as those to a NumPy view."""
        self._present = xxhash.xxh3_128_digest(b"".join(_in_threads(_checksum, weights)))
        self._marks = write_marks(weights)

    def is_original(self, weights: Weights) -> bool:
        if write_marks(weights) != self._marks:
            self.look_again(weights)
        return self._present == self._original

    def fingerprint(self, weights: Weights, dtype: torch.dtype = torch.float32) -> str:
        if self.is_original(weights) and self._unrounded and dtype == torch.float32:
            return self._unrounded
        key = self._present, dtype
        if key not in self._fingerprints:
            digests = _in_threads(lambda weight: weight_digest(weight, dtype), weights)
            self._fingerprints[key] = joined_digests(digests)
        return self._fingerprints[key]

    @contextmanager
    def converting(self, model: nn.Module) -> Iterator[None]:
        """Around a change of dtype. Weights that were rounded before do not come back whole, so
        a further change leaves them modified."""
        weights = list(model.parameters())
        self.look_again(weights)
        is_whole = self.is_original(weights) and not self._unrounded
        before = self.fingerprint(weights) if is_whole else None
        yield
        if is_whole:
            weights = list(model.parameters())
            after = self.fingerprint(weights)
            self._original, self._unrounded = self._present, None if after == before else before


def _checksum(weight: Float[Tensor, "..."]) -> bytes:
    return b"" if weight.is_meta else xxhash.xxh3_128_digest(_bytes_of(weight))


def _bytes_of(values: Float[Tensor, "..."]) -> memoryview:
    return values.detach().cpu().contiguous().view(torch.uint8).numpy().data


def _in_threads(function: Callable[[Tensor], bytes], weights: Weights) -> list[bytes]:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, weights))
