"""Public data sets by name: fetched on first use, checked against pinned hashes, and credited."""

import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from layerscope.models.errors import InputError
from layerscope.results.protecting import check_not_output

from .tables import read_rows

log = logging.getLogger(__name__)

DATA_SETTING = "LAYERSCOPE_DATA"
HOST = "https://raw.githubusercontent.com"


class Source(NamedTuple):
    credit: str
    folder: str  # under the folder that the setting names
    origin: str  # repository/commit/folder on GitHub
    hashes: dict[str, str]  # SHA-256, by path under the origin
    is_flat: bool = True  # in the folder, files stand without their paths


SOURCES = {
    "ud-english": Source(
        "Universal Dependencies English-EWT (Silveira et al.), CC BY-SA 4.0",
        "ud_english_ewt",
        "UniversalDependencies/UD_English-EWT/15d613d8447b3478787d4c278730a1e48a945efb",
        {
            "en_ewt-ud-dev.conllu": (
                "531a54ff90d6ab12201c5a50c3e78e6ddac4de69abc4bce5d275d3cd29efe2b6"
            ),
            "en_ewt-ud-test.conllu": (
                "e266e515a0a7547657ed3d90d9ba46487d6bd251f27ad4269d4e8a427c8555cd"
            ),
        },
    ),
    "ud-chinese": Source(
        "Universal Dependencies Chinese-GSDSimp (Qi and Yasuoka), CC BY-SA 4.0",
        "ud_chinese_gsdsimp",
        "UniversalDependencies/UD_Chinese-GSDSimp/eb3aed31ebb170897405ee5cd1db83a1a0b11864",
        {
            "zh_gsdsimp-ud-dev.conllu": (
                "342a2969df6d6d08bdc25dbc067c93c86ab3099bb054a9921ae7067cbc2c53ad"
            ),
            "zh_gsdsimp-ud-test.conllu": (
                "573f59b799b499a920d2d5bdc0e3c1dbd7bcacf86bdece4334ecbd03e21b6150"
            ),
        },
    ),
    "uner": Source(
        "Universal NER English-EWT (Mayhew et al. 2024), CC BY-SA 4.0",
        "uner_english_ewt",
        "UniversalNER/UNER_English-EWT/8ed072de2fd24022cc62458997fe96a8fe191ea4",
        {
            "en_ewt-ud-dev.iob2": (
                "0cafd881cf31d39897b6d588420fab8fbbe4423d271725c59921ac9dd49c0713"
            ),
            "en_ewt-ud-test.iob2": (
                "821ad826d5f503ac03b4edc3fbc2174f21fbb005ec25863caf2051c434616d6e"
            ),
        },
    ),
    "blimp": Source(
        "BLiMP (Warstadt et al. 2020), CC BY 4.0",
        "blimp",
        "alexwarstadt/blimp/3e56b06fcabca9b30822fc66435fca6b1aa40bb1/data",
        {
            "distractor_agreement_relational_noun.jsonl": (
                "37c1553f4c6594b162256edce0f6b40bad1898b311c8aaa69605b526b6494a34"
            ),
            "distractor_agreement_relative_clause.jsonl": (
                "854728b6db8f23f12583f7332b654835351eaedb50783e6f2a3bf6c101b8c422"
            ),
            "irregular_plural_subject_verb_agreement_1.jsonl": (
                "0066174143671bffa54232d89254d14221afab666273edfefdfb625fbb75e226"
            ),
            "regular_plural_subject_verb_agreement_1.jsonl": (
                "1a18d94062c8e792c0a200a3b00dff0e051a92bb084c05e9b5e5c73bee32a620"
            ),
        },
    ),
    "gap": Source(
        "GAP (Webster et al. 2018), Apache-2.0",
        "gap",
        "google-research-datasets/gap-coreference/83135f26025cdd705c04f77e940d0c9201116b80",
        {
            "gap-development.tsv": (
                "b9a01434fcf58d8c2f9bc762480c27e58ce466cf1ffe8b09cfecbc7a20d2d634"
            ),
            "gap-test.tsv": "1c35e36d5b14f6313ec3f6cd67b275de282595dd59e59390e00cfff9897a6819",
        },
    ),
    "clinc150": Source(
        "CLINC150 (Larson et al. 2019), CC BY 3.0",
        "clinc150",
        "clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data",
        {
            "data_full.json": "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
        },
    ),
    "isarcasm": Source(
        "iSarcasmEval (Abu Farha et al. 2022), MIT",
        "isarcasmeval",
        "iabufarha/iSarcasmEval/dfc708b53bde1bb571abfb5692f63231c2232195",
        {
            "train/train.En.csv": (
                "fde737b69caffbcf81ebe79858ad16ac21881573c308343cd5219c4f7a800ae7"
            ),
            "test/task_A_En_test.csv": (
                "0ea25619ca3358ecc8440daac1b9bba4d18455bf5b76d874d8dd6a959e72fc49"
            ),
        },
    ),
    "relations": Source(
        "Relations (Hernandez et al. 2023), MIT",
        "relations",
        "evandez/relations/1b9ec3cf2b8368e42bde7e80fcef384312a6ec07/data",
        {
            "factual/country_capital_city.json": (
                "9945d2da1fa1145c1d7e59ac61a25ebee74299c00bd53fc9308167f9e1d44fc0"
            ),
            "factual/landmark_in_country.json": (
                "58d545ec481a0d22be5f8ce1f50410093349daf002f3e7c1f8ad26c2c1fde581"
            ),
            "factual/person_plays_pro_sport.json": (
                "adfea3a51c0315818a63ec0a421fba45818f3854212f9999910c80eac934165c"
            ),
            "factual/product_by_company.json": (
                "373dac4b5322dc29ca800b8bf38bac78a0d9297e56ee877100733f68e9c3da40"
            ),
        },
        is_flat=False,
    ),
}


def data_folder() -> Path | None:
    return Path(folder).expanduser() if (folder := os.environ.get(DATA_SETTING)) else None


def fetch(name: str) -> list[Path]:
    """The set's files, from the folder that the setting names or else from the cache."""
    import pooch

    source, held, files = SOURCES[name], data_folder(), []
    log.info("%s: %s", name, source.credit)
    pooch.get_logger().setLevel(logging.WARNING)
    for remote, digest in source.hashes.items():
        local = Path(source.folder, Path(remote).name if source.is_flat else remote)
        if held and (held / local).exists():
            if pooch.file_hash(str(held / local)) != digest:
                raise InputError(
                    f"{held / local} differs from the pinned file of {name}. To use it anyway, "
                    "give its path instead of the name."
                )
            check_not_output(held / local)
            files.append(held / local)
            continue
        url, cached = f"{HOST}/{source.origin}/{remote}", pooch.os_cache("layerscope") / local
        if not cached.exists():
            if held:
                log.warning("%s is set, but there is no %s", DATA_SETTING, held / local)
            log.info("Downloading %s", url)
        try:
            files.append(Path(pooch.retrieve(url, digest, cached.name, cached.parent)))
        except ValueError as error:
            raise InputError(f"{url} differs from its pinned hash, so it was not kept.") from error
        except OSError as error:
            raise InputError(
                f"{url} could not be downloaded. Check the connection, or set {DATA_SETTING} to a "
                f"folder that holds {local}."
            ) from error
    return files


def _blimp() -> pd.DataFrame:
    names = {"prompt": "prefix", "answer": "word_good", "foil": "word_bad"}
    columns = [f"one_prefix_{name}" for name in names.values()]
    rows = [[*row.cells.values()] for file in fetch("blimp") for row in read_rows(file, columns)]
    return pd.DataFrame(rows, columns=list(names)).sample(frac=1, random_state=0)


def _relations() -> pd.DataFrame:
    rows = [
        (
            relation["name"],
            relation["prompt_templates"][0].format(f["subject"]),
            f["subject"],
            f["object"],
        )
        for relation in (json.loads(file.read_bytes()) for file in fetch("relations"))
        for f in relation["samples"]
    ]
    table = pd.DataFrame(rows, columns=["relation", "prompt", "subject", "answer"])
    return table.sample(frac=1, random_state=0)


# Shuffled, so that the first rows are a fair sample.
PUBLIC_TASKS = {"blimp": _blimp, "relations": _relations}
