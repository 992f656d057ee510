"""Copying stored tensors into a decoder's parameters, one at a time, by a table of names."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from layerscope.models.decoder import Decoder
from layerscope.models.errors import InputError
from layerscope.models.watching import Weight, joined_digests, weight_digest

from .families import Family

_FLOAT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
# Masks and rotary frequencies that older versions of `transformers` saved beside the weights.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$")
UNEMBEDDING = "lm_head.weight"


class StoredWeights:
    """The tensors of one checkpoint, by their names without the family's prefix."""

    def __init__(
        self, checkpoint: str, paths: Sequence[Path], family: Family, stack: ExitStack
    ) -> None:
        self.checkpoint, self.family = checkpoint, family
        self._n_values: Counter[torch.dtype] = Counter()
        self.stored: dict[str, tuple[safe_open, str]] = {}
        for path in paths:
            try:
                # Mapped pages would count against memory beside the copies made from them.
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except SafetensorError as error:
                raise InputError(f"{path} is damaged or cut short: {error}") from error
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if _BUFFERS.search(key) or (family.unused and re.search(family.unused, key)):
                    continue
                if (kind := file.get_slice(key).get_dtype()) not in _FLOAT_TYPES:
                    raise InputError(f"{key} is stored as {kind}: quantised weights are refused.")
                self._n_values[_FLOAT_TYPES[kind]] += math.prod(file.get_slice(key).get_shape())
                name = re.sub(f"^({family.prefix})", "", key)
                self.stored[UNEMBEDDING if name == "embed_out.weight" else name] = file, key

    @property
    def main_dtype(self) -> torch.dtype:
        """Norms are often stored in a wider type than the matrices."""
        return max(self._n_values, key=self._n_values.__getitem__, default=torch.float32)

    def settle_tying(self, tied: bool) -> bool:
        """Either tied tensor may be the stored one. Two that differ are not tied after all."""
        if not tied or UNEMBEDDING not in self.stored:
            return tied
        embedding = self.family.names["embedding"]
        self.stored.setdefault(embedding, self.stored[UNEMBEDDING])
        if not torch.equal(self._read(embedding), self._read(UNEMBEDDING)):
            return False
        del self.stored[UNEMBEDDING]
        return True

    def fill(self, model: Decoder, devices: Sequence[torch.device]) -> str | None:
        """Give weights to a model that was built on the meta device. The embeddings go to the
        first of the devices, and each layer to the next.

        If its dtype rounds them, this is the last chance to hash them, and gives their fingerprint.
        """
        dtype = model.dtype
        is_rounded = dtype != torch.float32 and self._n_values.keys() != {dtype}

        def place(name: str, stored: Float[Tensor, "..."]) -> bytes:
            owner, _, attribute = name.rpartition(".")
            device = devices[1 + int(name.split(".")[1]) if name.startswith("blocks.") else 0]
            weight = Weight(stored.to(device, dtype).contiguous())
            setattr(model.get_submodule(owner), attribute, weight)
            return weight_digest(stored) if is_rounded else b""

        digests = self._read_each(model, place)
        return joined_digests(digests) if is_rounded else None

    def fingerprint(self, model: Decoder, dtype: torch.dtype = torch.float32) -> str:
        """That of the model, were it filled. No more than two weights are held at a time."""
        return joined_digests(self._read_each(model, lambda _, each: weight_digest(each, dtype)))

    def _read_each(self, model: Decoder, use: Callable[[str, Tensor], bytes]) -> list[bytes]:
        """Pass each parameter's name and stored values to `use`, and list what it gives."""
        sources = {name: list(self._sources(name)) for name, _ in model.named_parameters()}
        needed = {source for parts in sources.values() for source in parts}
        for problem, names in (
            ("lacks the weight", needed - self.stored.keys()),
            ("has a weight that its configuration does not use,", self.stored.keys() - needed),
        ):
            if names:
                more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
                raise InputError(f"{self.checkpoint} {problem} {min(names)}{more}.")

        empty = dict(model.named_parameters())

        def read(name: str) -> bytes:
            return use(name, self._assemble(name, sources[name], empty[name], model.config.n_heads))

        # Largest first: its stored copy then shares memory with the fewest other weights.
        ordered = sorted(empty, key=lambda name: -empty[name].numel())
        with ThreadPoolExecutor(2) as pool:  # one reads while the other converts
            results = dict(zip(ordered, pool.map(read, ordered), strict=True))
        return [results[name] for name in empty]

    def _sources(self, parameter: str) -> Iterator[str]:
        if not self.family.names or parameter == "untied_unembedding":
            yield UNEMBEDDING if self.family.names else parameter
            return
        module, _, kind = parameter.rpartition(".") if "." in parameter else (parameter, "", "")
        numbers = re.findall(r"\d+", module)
        for source in self.family.names[re.sub(r"\d+", "{}", module)].split():
            yield source.format(*numbers) + (f".{kind}" if kind else "")

    def _assemble(
        self, name: str, sources: list[str], empty: Float[Tensor, "*shape"], n_heads: int
    ) -> Float[Tensor, "*shape"]:
        parts = [self._read(source) for source in sources]
        if self.family.transposed and name.startswith("blocks."):
            parts = [part.t() for part in parts]
        if "_norm." in name and parts[0].numel() == empty.numel():
            parts = [parts[0].view(empty.shape)]
        found = [tuple(part.shape) for part in parts]
        rows_fit = sum(shape[0] for shape in found) == len(empty)
        if not rows_fit or any(shape[1:] != empty.shape[1:] for shape in found):
            raise InputError(
                f"{' + '.join(sources)} has the shape {' + '.join(map(str, found))}, but "
                f"config.json implies {tuple(empty.shape)}."
            )
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.family.qkv_by_head and ".qkv." in name:
            weight = weight.unflatten(0, (n_heads, 3, -1)).transpose(0, 1).flatten(0, 2)
        return weight

    def _read(self, name: str) -> Float[Tensor, "..."]:
        file, key = self.stored[name]
        tensor: Tensor = file.get_tensor(key)
        return tensor
