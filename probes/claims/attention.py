"""Claims about attention heads."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from random import Random
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from layerscope.data.corpus import CorpusReader
from layerscope.data.labelled.passages import SAMPLES, Span
from layerscope.data.labelled.pronouns import gap_references, matched_mentions, sample_references
from layerscope.data.labelled.reading import Reading
from layerscope.lens.batching import batches, watch
from layerscope.lens.causal.sweep.engine import Sweep
from layerscope.lens.causal.tasks.task import read_task
from layerscope.lens.inspection.head_scores import heads
from layerscope.lens.recording import run
from layerscope.lens.selecting import components_of
from layerscope.models.call import Activations
from layerscope.models.decoder import Decoder
from layerscope.models.sites import Site, find_sites
from layerscope.results.intervals import Estimate, exactly, mean_of
from layerscope.results.verdicts import NOT_APPLICABLE, NOT_SUPPORTED, SUPPORTED, Finding, judged

from .claim import Outcome, Study, bars, claim

BAR = 0.1  # of a head's attention
_MOST_TEXTS = 400
_ANIMAL = "The animal didn't cross the street because it was too {}"
_CAT = "小李昨天买了一只小猫，今天它就把家里的沙发抓"


class Look(NamedTuple):
    """From the last token of one span to the tokens of an earlier one."""

    text: str
    source: Span
    target: Span
    is_real: bool = True  # or else a control


class Best(NamedTuple):
    head: int
    gain: Estimate  # on the texts that had no say in the choice
    median: float  # of all heads' gains there


def head_name(model: Decoder, number: int) -> str:
    return components_of(model.config, ["head"], range(model.config.n_layers)).names()[number]


def _lead_in(model: Decoder) -> str:
    """With no BOS, a text's first word would be the attention sink, and never predicted."""
    return "" if model.tokenizer.prefix() else "\n"


def weights_of(model: Decoder, looks: list[Look]) -> Float[Tensor, "look head"]:
    """The first position is left out: it draws attention whatever stands there."""
    texts = list(dict.fromkeys(look.text for look in looks))
    lead = _lead_in(model)
    encoded = model.tokenizer.encode_with_spans([lead + text for text in texts])
    asked: dict[str, list[int]] = {text: [] for text in texts}
    for number, look in enumerate(looks):
        asked[look.text].append(number)
    weights = torch.zeros(
        len(looks), model.config.n_layers, model.config.n_heads, device=model.device
    )

    def tokens(row: int, span: Span) -> list[int]:
        spans = [(a - len(lead), b - len(lead)) for a, b in encoded[row].spans]
        return [at for at, (a, b) in enumerate(spans) if at and a < span[1] and b > span[0]]

    def read(site: Site, pattern: Activations) -> None:
        for at, number, source, target in places:
            weights[number, site.layer] = pattern[at, :, source, target].sum(dim=1)

    for batch in batches(model, [each.ids for each in encoded]):
        places = [
            (
                at,
                n,
                tokens(row, looks[n].source)[-1],
                batch.ids.new_tensor(tokens(row, looks[n].target)),
            )
            for at, row in enumerate(batch.rows)
            for n in asked[texts[row]]
        ]
        with batch.halved_if_short():
            watch(model, batch, find_sites(model.config, "pattern"), read)
    return weights.flatten(1).cpu()


def best_head(model: Decoder, looks: Iterable[Look], seed: int) -> Best:
    """Chosen on half of the texts, by its gain over the controls, and scored on the others."""
    looks = list(looks)
    texts = list(dict.fromkeys(look.text for look in looks))
    texts = [
        t
        for t, ids in zip(texts, model.tokenizer.encode(texts), strict=True)
        if len(ids) < model.config.context
    ]
    numbers = {
        text: n for n, text in enumerate(Random(seed).sample(texts, min(len(texts), _MOST_TEXTS)))
    }
    looks = [look for look in looks if look.text in numbers]
    weights, units = (
        weights_of(model, looks).numpy(),
        np.array([numbers[look.text] for look in looks]),
    )
    is_real, is_scored = np.array([look.is_real for look in looks]), units % 2 == 1
    choosing, scoring = (
        weights[half & is_real].mean(axis=0) - weights[half & ~is_real].mean(axis=0)
        for half in (~is_scored, is_scored)
    )
    head = int(choosing.argmax())
    real, control = (
        mean_of(weights[rows, head], units[rows])
        for rows in (is_scored & is_real, is_scored & ~is_real)
    )
    return Best(head, real.minus(control), float(np.median(scoring)))


def _coreference(study: Study) -> Best:
    references = list(gap_references() if study.is_public else sample_references())
    # A random subset keeps the distances matched only if it is drawn first.
    some = Random(study.seed).sample(references, min(len(references), _MOST_TEXTS))
    looks = (
        Look(r.text, r.pronoun, span, is_meant) for r, span, is_meant in matched_mentions(some)
    )
    return best_head(study.model, looks, study.seed)


@claim(
    "A pronoun attends to its antecedent.",
    experiment="In sentences where both candidates come before the pronoun, the head that most "
    "prefers the antecedent is chosen on one half and scored on the other.",
    criterion=f"That head gives the antecedent over {BAR} more attention than the control.",
    control="The other candidate, in sentences matched for its distance from the pronoun.",
)
def pronouns(study: Study) -> Outcome:
    model, best = study.model, study.shared(_coreference)
    name = head_name(model, best.head)
    finding = judged(
        "Some head finds the antecedent.", f"{name}'s gain over the control", best.gain, BAR, ".2f"
    )
    shown, rows = {f"{name}: antecedent less control": best.gain}, []
    for ending in ("tired", "wide"):
        text = _ANIMAL.format(ending)
        spans = [
            (at := text.index(f" {word} ") + 1, at + len(word))
            for word in ("it", "animal", "street")
        ]
        rows.append(weights_of(model, [Look(text, spans[0], span) for span in spans[1:]]))
    famous = int((rows[0][0] - rows[0][1]).argmax())
    for ending, weights in zip(("tired", "wide"), rows, strict=True):
        for word, weight in zip(("animal", "street"), weights[:, famous].tolist(), strict=True):
            shown[f"{head_name(model, famous)}: it → {word}, before “too {ending}”"] = exactly(
                weight
            )
    gap = float((rows[0] - rows[1]).abs().max())
    example = Finding(
        f"At “it”, the model tells “{_ANIMAL.format('tired')}” from “too wide”.",
        SUPPORTED if gap > 0.05 else NOT_SUPPORTED,
        f"{head_name(model, famous)} gives “animal” {rows[0][0, famous]:.2f} and “street” "
        f"{rows[0][1, famous]:.2f}. Before “too wide” no head differs by more than {gap:.1g}, "
        "since a decoder has not yet seen that word.",
    )
    return Outcome([finding], bars(shown, "attention"), [example, _chinese(model)])


def _chinese(model: Decoder) -> Finding:
    """A model reads the language if it beats the frequencies of the characters alone."""
    claim = f"After 「{_CAT}」 the model expects 坏 or 破."
    if len(model.tokenizer.encode([_CAT + "坏"])[0]) >= model.config.context:
        return Finding(claim, NOT_APPLICABLE, "The sentence is longer than the model's context.")
    text = "".join(CorpusReader(SAMPLES / "corpus/chinese.txt").texts())
    clauses = sorted(re.findall(r"[\u4e00-\u9fff]{8,20}", text))[:40]
    counts = Counter(re.findall(r"[\u4e00-\u9fff]", text))
    entropy = -sum(n / counts.total() * math.log2(n / counts.total()) for n in counts.values())
    result = run(model, [_lead_in(model) + clause for clause in clauses])
    bits = float(result.loss * result.mask[:, 1:].sum()) / math.log(2) / sum(map(len, clauses))
    task = read_task(model, pd.DataFrame({"prompt": _CAT, "answer": ["坏", "破"]}))
    probability = float(Sweep(model, task.examples).base_scores().exp().sum())
    evidence = (
        f"It needs {bits:.1f} bits for a Chinese character, where their frequencies alone need "
        f"{entropy:.1f}{'' if bits < entropy else ', so it cannot read Chinese'}. It gives the two "
        f"characters a probability of {probability:.2g}, where the bar is 0.1."
    )
    verdict = (
        NOT_APPLICABLE if bits >= entropy else SUPPORTED if probability > 0.1 else NOT_SUPPORTED
    )
    return Finding(claim, verdict, evidence)


def _objects(study: Study) -> Iterator[Look]:
    """A noun and the verb or preposition that opens its phrase, and another pair as far apart."""
    random = Random(study.seed)
    for text, _, labels, *_ in (
        Reading().labelled("ud-english" if study.is_public else "pos").passages
    ):
        letters = {"VERB": "v", "ADP": "v", "DET": "d", "ADJ": "d", "NUM": "d", "NOUN": "n"}
        spans, tags = (
            [each.spans[0] for each in labels],
            "".join(letters.get(each.name, "x") for each in labels),
        )
        for found in re.finditer("vd+n+", tags):
            first, distance = found.start(), len(found[0]) - 1
            if first and (others := [n for n in range(1, len(spans) - distance) if n != first]):
                for start in (first, random.choice(others)):
                    yield Look(text, spans[start + distance], spans[start], start == first)


@claim(
    "Heads specialise: in position, syntax, coreference and induction.",
    experiment="For each job the best head is chosen on some texts and scored on others: attention "
    "to the previous token, from a noun to its verb or preposition, from a pronoun to its "
    "antecedent, and to the token after an earlier copy.",
    criterion=f"Each job's head beats the control by {BAR} more than the median head does, and no "
    "head wins two jobs.",
    control="The median head and, for syntax and coreference, other words at the same distance.",
)
def specialised_heads(study: Study) -> Outcome:
    model, length = study.model, min(40, (study.model.config.context - 1) // 2)
    draws = [heads(model, length=length, samples=1, seed=study.seed + n) for n in range(8)]
    best = {}
    for job, column in (("position", "previous"), ("induction", "induction")):
        scores = np.array([table[column] for table in draws])
        head = int(scores[::2].mean(axis=0).argmax())
        best[job] = Best(
            head, mean_of(scores[1::2, head]), float(np.median(scores[1::2].mean(axis=0)))
        )
    best |= {
        "syntax": best_head(model, _objects(study), study.seed),
        "coreference": study.shared(_coreference),
    }
    leads = {job: each.gain.minus(exactly(each.median)) for job, each in best.items()}
    names = {job: head_name(model, each.head) for job, each in best.items()}
    findings = [
        judged(f"A head specialises in {job}.", f"{names[job]}'s lead", leads[job], BAR, ".2f")
        for job in best
    ]
    verdict = SUPPORTED if len({*names.values()}) == len(names) else NOT_SUPPORTED
    findings.append(Finding("They are different heads.", verdict, ", ".join(names.values()) + "."))
    return Outcome(
        findings,
        bars({f"{job}: {names[job]}": leads[job] for job in best}, "lead over the median head"),
    )
