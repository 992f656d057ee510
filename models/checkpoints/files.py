"""Finding a checkpoint's files, in a folder, in the Hugging Face cache or on the hub."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from ..config import UNTRAINED
from ..errors import InputError

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    f"{_WEIGHTS}.index.json",
]


def model_name(source: str | os.PathLike[str], revision: str | None = None) -> str:
    """The name that results are filed under."""
    folder = Path(source).expanduser()
    if os.fspath(source) and folder.is_dir():
        return str(folder.resolve())
    return f"{source}@{revision}" if revision else os.fspath(source)


def split_model_name(name: str) -> tuple[str, str | None, int | None]:
    """A result's model as its source, its revision, and the seed of its weights if random."""
    source, is_untrained, rest = name.partition(UNTRAINED)
    seed = int(rest.partition(")")[0]) if is_untrained else None
    if Path(source).is_absolute() or "@" not in source:
        return source, None, seed
    repository, _, revision = source.partition("@")
    return repository, revision, seed


def weights_stamp(folder: Path) -> list[int]:
    """Changes whenever the folder's weight files do, and takes no time to read."""
    return [path.stat().st_ctime_ns for path in sorted(folder.glob("*.safetensors"))]


class CheckpointFiles:
    """Files of a hub model come from the cache without any request, once they are there."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source, self.revision = os.fspath(source), revision
        self.name = model_name(source, revision)
        self.is_local = Path(self.name).is_absolute()
        if self.is_local and revision:
            raise InputError(f"A revision applies to hub models, but {source} is a folder.")
        self.folder = Path(self.name) if self.is_local else self._hub_folder()
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{source} is not a model folder: it has no config.json.")

    def read_json(self, name: str) -> dict[str, Any]:
        """An absent file reads as empty."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise InputError(f"{path} should hold a JSON object.")
        return content

    def has_weights(self) -> bool:
        return not self._missing(self._weight_names())

    def weights(self) -> list[Path]:
        """Fetched only now, so that a model that we cannot run is refused before its download."""
        names = self._weight_names()
        if self._missing(names) and not self.is_local:
            log.info("Downloading the weights of %s", self.name)
            self._download(names, revision=self.folder.name)
        if missing := self._missing(names):
            raise InputError(
                f"{self.name} has no {missing[0]}. Only safetensors weights are read, since "
                "loading a pickled .bin file can run code."
            )
        return [self.folder / name for name in names]

    def _weight_names(self) -> list[str]:
        name = self.read_json("config.json").get("transformers_weights") or _WEIGHTS
        if name.endswith(".safetensors") and (self.folder / name).exists():
            return [name]
        index = self.read_json(name if name.endswith(".json") else f"{name}.index.json")
        return sorted(set(index.get("weight_map", {}).values())) or [name]

    def _missing(self, names: list[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def _hub_folder(self) -> Path:
        from huggingface_hub import try_to_load_from_cache
        from huggingface_hub.errors import HFValidationError

        try:
            config = try_to_load_from_cache(self.source, "config.json", revision=self.revision)
        except HFValidationError as error:
            raise InputError(f"{self.source!r} is neither a folder nor a hub model id.") from error
        if isinstance(config, str):
            self.folder = Path(config).parent
            # Another library may have cached only a part of the repository.
            has_tokenizer = len(self._missing(["tokenizer.json", "merges.txt"])) < 2
            if has_tokenizer and self.has_weights():
                return self.folder
        return self._download(_SMALL_FILES, self.revision)

    def _download(self, names: list[str], revision: str | None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self.source, revision=revision, allow_patterns=names))
        except errors.GatedRepoError as error:
            raise InputError(
                f"{self.source} is gated. Accept its terms on huggingface.co, then log in with "
                "`hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self.source} has no revision {revision!r}.") from error
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            raise InputError(
                f"Model {self.name!r} was not found: it is not a folder, it is not in the cache, "
                "and the Hugging Face hub did not serve it. Check the name, the connection and, "
                "for a private model, your token."
            ) from error
