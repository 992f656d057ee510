"""Reading a checkpoint's tokenizer, with what the files beside tokenizer.json add to it."""

from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from layerscope.models.errors import InputError
from layerscope.models.tokenizer import END_OF_TEXT, Tokenizer

from .families import read_family
from .files import CheckpointFiles

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_TOKEN_SETTINGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(files: CheckpointFiles) -> Tokenizer | None:
    family, config = read_family(files.read_json("config.json"))
    settings = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
    try:
        backend = _backend(files, settings, is_gpt2=family.name == "GPT-2")
        if backend is None:
            return None
        _add_listed_tokens(backend, files, settings, config.vocab_size)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise InputError(f"The tokenizer of {files.name} cannot be read: {error}") from error
    reserved = backend.get_added_tokens_decoder()

    def special_ids(role: str) -> list[int]:
        """The tokenizer's own word comes first: configs often keep their family's default id."""
        spelling = _spelling(settings.get(role))
        ids = [backend.token_to_id(spelling)] if spelling else []
        for name in ("generation_config.json", "config.json"):
            stated = files.read_json(name).get(f"{role}_id")
            ids += stated if isinstance(stated, list) else [stated]
        if family.adds_bos:
            ids.append(backend.token_to_id(END_OF_TEXT))
        # A token that was added after training may have no row in the embedding.
        return list(dict.fromkeys(n for n in ids if n in reserved and n < config.vocab_size))

    bos_id = next(iter(special_ids("bos_token")), None)
    end_ids = special_ids("eos_token")
    return Tokenizer(backend, bos_id, end_ids, family.adds_bos, files.chat_template())


def _backend(
    files: CheckpointFiles, settings: dict[str, Any], is_gpt2: bool
) -> tokenizers.Tokenizer | None:
    whole, vocab, merges = (
        files.folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt")
    )
    backend: tokenizers.Tokenizer
    if whole.exists():
        backend = tokenizers.Tokenizer.from_file(str(whole))
        if settings.get("legacy") is False and "Prepend(" in repr(backend.normalizer):
            # Llama 2's file puts a space before every stretch of text, even one that has its own.
            scheme = "never" if settings.get("add_prefix_space") is False else "first"
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        return backend
    if not (is_gpt2 and vocab.exists() and merges.exists()):
        return None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    backend.decoder = decoders.ByteLevel()
    # Such a vocabulary does not say which of its tokens are special.
    stated = [files.read_json("config.json").get(f"{role}_id") for role in _ROLES]
    named = [backend.id_to_token(n) for n in stated if isinstance(n, int) and n >= 0]
    marks = [each for each in named if each and each[0] + each[-1] in ("<>", "[]")]
    _mark_special(backend, [END_OF_TEXT, *marks])
    return backend


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, files: CheckpointFiles, settings: dict[str, Any], vocab_size: int
) -> None:
    """A fine-tune often lists its new tokens in these files alone."""
    listed = {n: {"content": text} for text, n in files.read_json("added_tokens.json").items()}
    listed |= {int(n): token for n, token in settings.get("added_tokens_decoder", {}).items()}
    reserved = {token.content for token in backend.get_added_tokens_decoder().values()}
    for number, token in sorted(listed.items()):
        if token["content"] in reserved or number >= vocab_size:
            continue
        is_taken = number < backend.get_vocab_size()  # `transformers` then gives it the next id
        # New tokens are numbered in turn, so a gap before this one needs filling.
        backend.add_tokens([f"<id {n}>" for n in range(backend.get_vocab_size(), number)])
        options = {name: token[name] for name in _TOKEN_SETTINGS if name in token}
        backend.add_tokens([AddedToken(token["content"], **options)])
        if (found := backend.token_to_id(token["content"])) != number and not is_taken:
            raise ValueError(f"{token['content']!r} is listed as {number}, but is {found}.")
    others = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
    others = others.values() if isinstance(others, dict) else others
    for spelling in map(_spelling, others):  # `transformers` numbers new ones in turn
        if (
            spelling
            and backend.token_to_id(spelling) is None
            and backend.get_vocab_size() < vocab_size
        ):
            backend.add_special_tokens([spelling])
    _mark_special(backend, [*map(_spelling, [*map(settings.get, _ROLES), *others])])


def _mark_special(backend: tokenizers.Tokenizer, spellings: list[str]) -> None:
    """Keep these from being split. One that the vocabulary lacks is not invented."""
    reserved = backend.get_added_tokens_decoder()
    ids = {spelling: backend.token_to_id(spelling) for spelling in spellings if spelling}
    backend.add_special_tokens([s for s, n in ids.items() if n is not None and n not in reserved])


def _spelling(token: Any) -> str:
    return str((token.get("content") if isinstance(token, dict) else token) or "")
