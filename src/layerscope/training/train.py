"""`train`: a new decoder in a folder that every command can study."""

import hashlib
import json
import logging
import math
import time
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from layerscope.data.corpus import CorpusReader
from layerscope.lens.entry import public
from layerscope.models.checkpoints.loading import load
from layerscope.models.checkpoints.placing import pick_device
from layerscope.models.checkpoints.saving import checkpoint_writers
from layerscope.models.config import Config
from layerscope.models.decoder import INITIAL_STD, Decoder
from layerscope.models.errors import InputError, NotFinite, check_choice, check_pairing
from layerscope.models.training import Schedule, Trainer, evaluate
from layerscope.options.declaring import with_only_options
from layerscope.options.studies import TrainOptions
from layerscope.results.progress import progress
from layerscope.results.replacing import replacing, write_whole
from layerscope.results.workspace import describe, finish

from .architecture import architecture_of
from .training_data import SYNTHETIC, TrainingData, corpus_training_data

log = logging.getLogger(__name__)

MAX_PARAMETERS = 1_000_000_000
_STATE_FILE = "training.state"
_TOKENS_PER_STEP, _REPORTS, _SECONDS_BETWEEN_CHECKPOINTS = 1024, 10, 60


@public
@with_only_options(TrainOptions)
def train(options: TrainOptions) -> pd.DataFrame:
    """Train on a corpus, or on the synthetic task `facts` or `order`, and return the losses.

    `config` holds fields of `ls.Config`, over a small default. Its `vocab_size` bounds the
    tokenizer that is trained on a corpus. The same call resumes from the last checkpoint in the
    folder `to`.
    """
    check_choice("dtype for training", options.dtype, ("float32", "bfloat16"))
    config, batch_size = options.config, options.batch_size
    settings = asdict(config) if isinstance(config, Config) else dict(config or {})
    architecture, folder = architecture_of(settings), Path(options.to).expanduser()
    n_rows = 1 if batch_size is None else batch_size  # by default, the data decides below
    schedule = Schedule(options.steps, n_rows, options.learning_rate, seed=options.seed)
    if folder.exists() and not (folder / _STATE_FILE).exists() and any(folder.glob("[!.]*")):
        raise InputError(f"{folder} already holds other files. Choose a new folder with `--to`.")
    training_data, names = _read(options, architecture)
    length = training_data.train.ids.shape[1] - 1
    schedule = replace(schedule, batch_size=batch_size or max(1, _TOKENS_PER_STEP // length))
    model = new_model(architecture, training_data, options.seed).to(pick_device(options.device))
    trainer = Trainer(model, schedule, is_mixed=options.dtype == "bfloat16")
    digest = hashlib.sha256(training_data.train.ids.contiguous().numpy().data).hexdigest()
    job = json.dumps(
        {"data": digest, **asdict(model.config), **asdict(schedule), "dtype": options.dtype}
    )
    history = _run(trainer, training_data, folder, job)

    table = pd.DataFrame(history, columns=["step", "train_loss", "validation_loss", "accuracy"])
    trained = load(folder, device="cpu")
    recorded = options.recorded(config=settings, corpus=names)
    del recorded["device"], recorded["dtype"]  # the manifest has its own field for the dtype
    manifest = describe("train", trained, ", ".join(names), digest, recorded)
    if history and history[-1][2] > 2 * math.log(model.config.vocab_size):
        log.warning("The model is far worse than guessing. Train again with a lower learning rate.")
    log.info("The model is in %s. Study it with --model %s", folder, folder)
    return finish(table, manifest | {"dtype": options.dtype}, trained, options.workspace)


def _read(options: TrainOptions, config: Config) -> tuple[TrainingData, list[str]]:
    data = options.data
    name = data[0] if isinstance(data, list) and len(data) == 1 else data
    if isinstance(name, str) and name in SYNTHETIC:
        sized = {} if options.size is None else {"size": options.size}
        return SYNTHETIC[name](seed=options.seed, **sized), [name]
    check_pairing("`size`", options.size, "a synthetic task", False)
    reader = CorpusReader(data, options.documents, options.text, options.max_tokens)
    return corpus_training_data(reader, config.vocab_size, config.context), reader.names


def new_model(config: Config, training_data: TrainingData, seed: int) -> Decoder:
    config = replace(config, vocab_size=training_data.tokenizer.backend.get_vocab_size())
    if training_data.train.ids.shape[1] - 1 > config.context:
        raise InputError(f"This task needs a context of {training_data.train.ids.shape[1] - 1}.")
    with torch.device("meta"):
        size = sum(weight.numel() for weight in Decoder(config, seed=None).parameters())
    if size > MAX_PARAMETERS:
        raise InputError(f"That model has {size:,} parameters; the limit is {MAX_PARAMETERS:,}.")
    model = Decoder(config, training_data.tokenizer, seed=seed)
    for name, weight in model.state_dict().items():  # GPT-2's scale would starve a narrow model
        if weight.ndim == 2 and "_norm." not in name:
            weight.mul_(weight.shape[1] ** -0.5 / INITIAL_STD)
    return model


def _run(
    trainer: Trainer, training_data: TrainingData, folder: Path, job: str
) -> list[list[float]]:
    history, steps = _resume(trainer, folder, job), trainer.schedule.steps
    reports = {steps * n // _REPORTS for n in range(1, _REPORTS + 1)}

    def save() -> float:
        """The state comes first: it marks the folder as ours, and the rest follows from it."""
        folder.mkdir(parents=True, exist_ok=True)
        metadata = {"job": job, "history": json.dumps(history)}
        with replacing(folder / _STATE_FILE) as draft:
            safetensors.torch.save_file(trainer.state(), draft, metadata)
        if training_data.task is not None:
            write_whole(folder / "task.csv", training_data.task.to_csv(index=False).encode())
        for name, write in checkpoint_writers(trainer.model).items():
            with replacing(folder / name) as draft:
                write(draft)
        return time.monotonic()

    saved, losses = save(), []
    with progress("Training", steps - trainer.n_steps) as advance:
        while trainer.n_steps < steps:
            try:
                losses.append(trainer.step(training_data.train))
            except NotFinite as error:
                raise InputError(
                    f"Training diverged at step {trainer.n_steps}. Lower the learning rate, in a "
                    "new folder."
                ) from error
            advance(1)
            if trainer.n_steps in reports:
                scores = evaluate(trainer.model, training_data.validation)
                history.append([trainer.n_steps, sum(losses) / len(losses), *scores])
                log.info("Step %d: validation loss %.3f", trainer.n_steps, scores[0])
                losses = []
            if not losses or time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS:
                saved = save()
    return history


def _resume(trainer: Trainer, folder: Path, job: str) -> list[list[float]]:
    path = folder / _STATE_FILE
    if not path.exists():
        return []
    try:
        with safe_open(path, "pt") as file:
            metadata, is_started = file.metadata(), bool(file.get_tensor("steps"))
        if metadata["job"] != job:
            if not is_started:
                return []
            earlier = json.loads(metadata["job"])
            changed = [
                name for name, value in json.loads(job).items() if earlier.get(name) != value
            ]
            raise InputError(
                f"{folder} holds a model that was trained with other settings: "
                f"{', '.join(changed)}. Choose a new folder with `--to`."
            )
        trainer.restore(safetensors.torch.load_file(path, backend="pread"))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged, so training cannot resume: {error}") from error
    log.info("Resuming at step %d", trainer.n_steps)
    return list(json.loads(metadata["history"]))
