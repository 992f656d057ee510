"""The Hugging Face hub and its cache. Its client is imported late, since that takes a while."""

from contextlib import suppress
from pathlib import Path

from layerscope.models.errors import InputError


def cached_folder(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repository, "config.json", revision=revision)
    except errors.HFValidationError:
        return None
    return Path(config).parent if isinstance(config, str) else None


def never_asked_for(folder: Path, names: list[str]) -> list[str]:
    """The files that a cached folder lacks, though the repository may have them."""
    return [
        name for name in names if not ((folder / name).exists() or _absence(folder, name).exists())
    ]


def download(repository: str, revision: str | None, names: list[str]) -> Path:
    """Fetch those of the files that the repository has, and give their folder."""
    from huggingface_hub import constants, model_info, snapshot_download

    try:
        # `snapshot_download` alone would hide a failure, and give whatever part the cache holds.
        listing = model_info(
            repository, revision=revision or "main", timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        held = {file.rfilename for file in listing.siblings or ()}.intersection(names)
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=names))
        if lacking := [name for name in held if not (folder / name).exists()]:
            raise ConnectionError(f"{min(lacking)} did not arrive")
    except Exception as error:  # each version of the client passes on its own transport's errors
        raise InputError(_explained(error, repository, revision)) from error
    with suppress(OSError):  # a cache that is shared may be read-only
        for name in set(names) - held:
            _absence(folder, name).parent.mkdir(parents=True, exist_ok=True)
            _absence(folder, name).touch()
    return folder


def _absence(folder: Path, name: str) -> Path:
    """The cache's own mark that a commit has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / name


def _explained(error: Exception, repository: str, revision: str | None) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # type: ignore[assignment]
    status = getattr(getattr(error, "response", None), "status_code", 0)
    if isinstance(error, errors.HFValidationError):
        return f"{repository!r} is neither a folder nor a hub model id."
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated. Accept its terms on huggingface.co, then log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision!r}."
    if status == 429:
        return f"The hub has had too many requests (429). Try {repository} again later."
    if status >= 500:
        return f"The hub is unavailable ({status}). Try {repository} again later."
    if status:
        return (
            f"Model {repository!r} was not found: it is not a folder, and the hub answered "
            f"{status}. Check the name and, for a private model, your token."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"Model {repository!r} was not found on this machine, and HF_HUB_OFFLINE is set."
    return (
        f"The download of {repository} failed ({error or type(error).__name__}). Check the "
        "connection and the disk, and try again: finished files are kept."
    )
