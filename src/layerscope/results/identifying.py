"""Finding which weights a user means by a model or by its name, as a rule without torch."""

import os
from dataclasses import replace
from functools import cache

from layerscope.models.checkpoints.files import files_stamp, held_folder
from layerscope.models.origin import Identity, Origin

from .workspace import Manifest, Model, Workspace


def identify(model: object, store: Workspace) -> Identity:
    """A name stands for the files that it leads to now. If there are none, it stands for the
    weights that last made a result under it."""
    if isinstance(model, Identity):
        return model
    if isinstance(model, Model):
        return model.identity()
    if not isinstance(model, str | os.PathLike):
        from layerscope.models.checkpoints.loading import as_decoder

        return as_decoder(model).identity()
    origin = Origin.named(os.fspath(model))
    manifests = [each.manifest for each in store.results() if each.manifest.get("fingerprint")]
    folder = held_folder(origin) if origin.is_checkpoint else None
    if folder is None:
        last = next((each for each in manifests if each["model"] == origin.name), None)
        return Identity(origin, "", "") if last is None else _as_stated(Origin.of(last), last)
    origin = replace(origin, files_stamp=files_stamp(folder))

    @cache
    def hashed() -> Identity:
        from layerscope.models.checkpoints.loading import stored_identity

        return stored_identity(folder, origin)

    for manifest in manifests:
        earlier = Origin(**manifest.get("origin", {"source": ""}))
        if earlier.is_checkpoint and earlier.files_stamp == origin.files_stamp:
            return replace(
                _as_stated(origin, manifest),
                rounded_fingerprint=lambda dtype: hashed().rounded_fingerprint(dtype),
            )
    return hashed()


def _as_stated(origin: Origin, manifest: Manifest) -> Identity:
    return Identity(origin, manifest["fingerprint"], manifest.get("architecture", ""))
