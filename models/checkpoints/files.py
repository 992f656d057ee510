"""Finding a checkpoint's files, in a folder, in the Hugging Face cache or on the hub."""

import hashlib
import json
import logging
import os
from pathlib import Path
from typing import Any

from layerscope.models.errors import InputError
from layerscope.models.origin import Origin

from . import hub

log = logging.getLogger(__name__)

_WEIGHTS = "model.safetensors"
_ADAPTER = "adapter_config.json"
# All that is read of a checkpoint, besides its weights.
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    f"{_WEIGHTS}.index.json",
    _ADAPTER,
]


def model_name(source: str | os.PathLike[str], revision: str | None = None) -> str:
    """The name that results are filed under."""
    origin = Origin.named(os.fspath(source))
    return f"{origin.name}@{revision}" if revision and not _is_folder(origin) else origin.name


def held_folder(origin: Origin) -> Path | None:
    """Where the source's files lie on this machine, if its weights are among them."""
    if _is_folder(origin):
        folder: Path | None = Path(origin.source)
    else:
        folder = hub.cached_folder(origin.source, origin.revision)
    return folder if folder and any(folder.glob("*.safetensors")) else None


def files_stamp(folder: Path | None) -> str:
    """Changes whenever the weights' or the settings' files do, but not when their folder moves."""
    if folder is None:
        return ""
    paths = [*sorted(folder.glob("*.safetensors")), *folder.glob("config.json")]
    statuses = [path.stat() for path in paths]
    marks = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
    return hashlib.sha256(json.dumps(marks).encode()).hexdigest()


def _is_folder(origin: Origin) -> bool:
    return Path(origin.source).is_absolute()


class CheckpointFiles:
    """Files of a hub model come from the cache without any request, once they are there."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        path = Path(source).expanduser()
        self.is_local = path.is_absolute() or bool(os.fspath(source) and path.is_dir())
        if self.is_local and revision:
            raise InputError(f"A revision applies to hub models, but {source} is a folder.")
        self.source = str(path.resolve()) if self.is_local else os.fspath(source)
        self.revision, self.name = revision, Origin(self.source, revision).name
        if self.is_local:
            self.folder = Path(self.source)
        else:
            self._find_in_hub()
        if (self.folder / _ADAPTER).exists() or any(self.folder.glob("adapter_model.*")):
            raise InputError(
                f"{self.name} holds a PEFT adapter, which layerscope does not apply. Merge it "
                "first, with `merge_and_unload().save_pretrained(NEW_FOLDER)`."
            )
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{source} is not a model folder: it has no config.json.")

    def origin(self) -> Origin:
        return Origin(self.source, self.revision, files_stamp=files_stamp(self.folder))

    def chat_template(self) -> str:
        """The source of all of the checkpoint's templates. It is empty if there are none."""
        path = self.folder / "chat_template.jinja"
        if path.exists():
            return path.read_text(encoding="utf-8", errors="replace")
        return str(self.read_json("tokenizer_config.json").get("chat_template") or "")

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
            hub.download(self.source, self.folder.name, names)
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

    def _find_in_hub(self) -> None:
        """Another library may have cached only a part of the repository."""
        cached = hub.cached_folder(self.source, self.revision)
        if cached is None:
            self.folder = hub.download(self.source, self.revision, SMALL_FILES)
            return
        self.folder = cached
        if unknown := hub.never_asked_for(cached, SMALL_FILES):
            try:
                hub.download(self.source, cached.name, SMALL_FILES)
            except InputError as error:
                if needed := self._indispensable(unknown):
                    raise InputError(f"The cache lacks {needed}. {error}") from error

    def _indispensable(self, unknown: list[str]) -> str | None:
        """Of files that the repository may have, one without which the tokens could be wrong."""
        if "tokenizer.json" in unknown and self._missing(["merges.txt"]):
            return "tokenizer.json"
        if "generation_config.json" in unknown and self.chat_template():
            return "generation_config.json"  # it names the tokens that end a turn
        return None
