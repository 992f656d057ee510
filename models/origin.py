"""What a model is, whatever its path, dtype or device. Nothing here needs torch."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, cast

# `stored` weights are those of the source's files, and only they can be loaded again.
State = Literal["stored", "modified", "in memory"]

_NAME = re.compile(
    r"(?P<place>.*?)( \(untrained, seed (?P<seed>-?\d+)\))*( \((?P<state>modified|in memory)\))?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Origin:
    """Where a model's weights came from."""

    source: str  # a hub id, or a folder's absolute path
    revision: str | None = None
    random_seed: int | None = None  # set where only the architecture is the source's
    state: State = "stored"
    files_stamp: str = ""  # tells, with no reading, whether the source's files are still the same

    @property
    def is_checkpoint(self) -> bool:
        """Whether these are the very weights that the source's files hold."""
        return self.state == "stored" and self.random_seed is None

    @property
    def name(self) -> str:
        """What people see, and may type."""
        name = f"{self.source}@{self.revision}" if self.revision else self.source
        if self.random_seed is not None:
            name += f" (untrained, seed {self.random_seed})"
        return name if self.state == "stored" else f"{name} ({self.state})"

    @classmethod
    def named(cls, name: str) -> "Origin":
        """The inverse of `name`."""
        if name and Path(name).expanduser().is_dir():
            return cls(str(Path(name).expanduser().resolve()))
        parts = _NAME.fullmatch(name)
        assert parts is not None  # every part is optional
        source, revision = parts["place"], ""
        if not Path(source).is_absolute():
            source, _, revision = source.partition("@")
        seed = None if parts["seed"] is None else int(parts["seed"])
        return cls(source, revision or None, seed, cast(State, parts["state"] or "stored"))

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Origin":
        """A manifest need hold no more than the model's name."""
        if "origin" in manifest:
            return cls(**manifest["origin"])
        return cls.named(manifest["model"])


@dataclass(frozen=True)
class Identity:
    """An origin, with the hashes by which results, indexes, probes and notes find their model."""

    origin: Origin
    fingerprint: str  # of the weights as stored, read as float32; empty if they are not at hand
    architecture: str  # of the settings; empty if a manifest does not state it
    # The fingerprint of the weights' bytes in a 16-bit dtype, which is asked for by name.
    rounded_fingerprint: Callable[[str], str] = field(default=lambda _: "", compare=False)
    has_hooks: bool = False  # torch's own, on any of its modules

    def manifest_fields(self) -> dict[str, object]:
        return {
            "model": self.origin.name,
            "origin": asdict(self.origin),
            "fingerprint": self.fingerprint,
            "architecture": self.architecture,
            **({"hooked": True} if self.has_hooks else {}),
        }

    def made(self, manifest: Mapping[str, Any]) -> bool:
        """Whether a stored result is this model's."""
        architectures = {self.architecture, manifest.get("architecture", "")} - {""}
        if not manifest.get("fingerprint") or len(architectures) > 1:
            return False
        if manifest.get("hooked") and not self.has_hooks:
            return False
        if manifest["fingerprint"] == self.fingerprint:
            return True
        # A manifest that states no origin has the hash of the weights in the dtype that ran.
        is_rounded = "origin" not in manifest and manifest["dtype"] in ("bfloat16", "float16")
        return is_rounded and manifest["fingerprint"] == self.rounded_fingerprint(manifest["dtype"])
