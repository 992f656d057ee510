"""Claims about the embeddings, the residual stream and the order of computation."""

import time
from itertools import pairwise, permutations

import pandas as pd
import torch
import torch.nn.functional as F

from layerscope.data.labelled.named import sentiment_files
from layerscope.lens.recording import run, token_losses
from layerscope.models.decoder import Decoder
from layerscope.models.generation import Sampling, generate_ids
from layerscope.probes.roles.figure import depth_name, role_figure
from layerscope.results.intervals import Estimate, exactly, mean_of
from layerscope.results.verdicts import INCONCLUSIVE, NOT_SUPPORTED, SUPPORTED, Finding, judged

from .claim import Outcome, Study, bars, by_layer, claim, not_applicable

# Model-written.
_RELATED = (
    "big:large small:tiny fast:quick happy:glad angry:furious begin:start end:finish buy:purchase "
    "car:truck cat:dog doctor:nurse river:lake coffee:tea bread:butter gold:silver north:south "
    "piano:guitar winter:summer apple:orange street:road ship:boat chair:table rain:snow "
    "teacher:student knife:sword eye:ear milk:cheese lion:tiger shirt:jacket moon:sun"
)
_ANALOGIES = (
    "man:woman king:queen boy:girl father:mother brother:sister son:daughter uncle:aunt",
    "France:Paris Italy:Rome Japan:Tokyo Germany:Berlin Russia:Moscow Spain:Madrid",
    "walk:walked play:played eat:ate go:went see:saw take:took",
)


@claim(
    "Roles rise with depth: part of speech, coreference, sentiment, then what the writer means.",
    experiment="The layer at which each task emerges, with sarcasm standing "
    "for what the writer means.",
    criterion="Each task emerges later than the one before, with intervals that do not meet. One "
    "that emerges nowhere leaves its steps inconclusive.",
    control="A probe on the embeddings, over which each gain must be significant.",
)
def roles_rise(study: Study) -> Outcome:
    tasks = ["part-of-speech", "coreference", "sentiment", "sarcasm"]
    if study.is_public and not sentiment_files():
        tasks.remove("sentiment")
    table = study.roles(tasks)
    return Outcome(ordering(table, tasks), role_figure(table))


def ordering(table: pd.DataFrame, tasks: list[str]) -> list[Finding]:
    rows = table.groupby("task")[["emerges", "emerges_low", "emerges_high"]].first()
    depths = {task: Estimate(*rows.loc[task]) for task in tasks}
    findings = []
    for (earlier, a), (later, b) in pairwise(depths.items()):
        verdict = (
            SUPPORTED if b.low > a.high else NOT_SUPPORTED if b.high <= a.low else INCONCLUSIVE
        )
        said = [
            f"{n}: {depth_name(e.value) if e.value != e.value else e.text('.0f')}"
            for n, e in ((earlier, a), (later, b))
        ]
        findings.append(
            Finding(
                f"{later.capitalize()} emerges after {earlier}.",
                verdict,
                f"By layer, {'; '.join(said)}.",
            )
        )
    return findings


@claim(
    "Related words have close embeddings, and king - man + woman lands near queen.",
    experiment="Cosines of 30 related pairs, and analogies of gender, capitals and tense, among "
    "the words that are one token. The words of the question are never counted as its answer.",
    criterion="Related pairs are 0.1 closer than mismatched ones. Queen is the nearest token. Over "
    "all analogies, the arithmetic is right 10 points more often than the control.",
    control="Mismatched pairs; and the nearest token to the first word, with no arithmetic.",
)
def embeddings(study: Study) -> Outcome:
    model, vectors = study.model, F.normalize(study.model.embedding.detach().float())

    def pairs(listed: str) -> list[list[int]]:
        encoded = (
            model.tokenizer.encode([f" {w}" for w in pair.split(":")], False)
            for pair in listed.split()
        )
        return [[a[0], b[0]] for a, b in encoded if len(a) == len(b) == 1]

    related, royal = pairs(_RELATED), pairs("man:woman king:queen")
    if len(related) < 10 or len(royal) < 2:
        return not_applicable("Too few of these English words are single tokens of this model.")
    first, second = vectors[torch.tensor(related).T]
    close, mismatched = (
        (first * other).sum(dim=1).cpu().numpy() for other in (second, second.roll(7, 0))
    )

    def ranks(a: int, b: int, c: int, d: int) -> list[int]:
        """Of d, near c - a + b and near c alone."""
        scores = torch.stack([vectors[c] - vectors[a] + vectors[b], vectors[c]]) @ vectors.T
        scores[:, [a, b, c]] = -torch.inf
        return list(((scores > scores[:, d, None]).sum(dim=1) + 1).tolist())

    questions = [(*x, *y) for group in _ANALOGIES for x, y in permutations(pairs(group), 2)]
    right, answers = (
        (torch.tensor([ranks(*q) for q in questions]) == 1).numpy().T,
        [q[3] for q in questions],
    )
    with_sum, alone = ranks(*royal[0], *royal[1])
    evidence = f"Queen has rank {with_sum} there, and rank {alone} among king's own neighbours."
    findings = [
        judged(
            "Related words are close.",
            "Their cosine less that of mismatched pairs",
            mean_of(close - mismatched),
            0.1,
            ".2f",
        ),
        Finding(
            "King - man + woman is nearest to queen.",
            SUPPORTED if with_sum == 1 else NOT_SUPPORTED,
            evidence,
        ),
        judged(
            "The arithmetic does the work.",
            f"Over {len(questions)} analogies, its accuracy less the control's",
            mean_of(right[0] * 1.0 - right[1], answers),
            0.1,
            ".0%",
        ),
    ]
    shown = {"cosine, related": mean_of(close), "cosine, mismatched": mean_of(mismatched)}
    shown |= {
        "right, with arithmetic": mean_of(right[0], answers),
        "right, without": mean_of(right[1], answers),
    }
    return Outcome(findings, bars(shown, "cosine or share"))


@claim(
    "The residual stream refines the prediction step by step.",
    experiment="The loss on the true next token when each layer's output is read with the logit "
    "lens.",
    criterion="The loss falls by over 1 nat from the first layer to the last, and falls "
    "significantly in over 75% of the steps between.",
    control="The same architecture with random weights.",
)
@torch.no_grad()
def refinement(study: Study) -> Outcome:
    if study.model.config.n_layers < 3:
        return not_applicable("Steps take at least three layers.")
    ids = torch.tensor(study.windows(512))

    def losses(model: Decoder) -> torch.Tensor:
        """By layer and passage."""
        result = run(model, ids, record="resid_post")
        each = [
            token_losses(model, state, result.ids, result.mask) for state in result["resid_post"]
        ]
        return torch.stack(each).view(len(each), len(ids), -1).mean(dim=2).cpu()

    own, control = losses(study.model), losses(study.model.untrained(study.seed))
    falls = [mean_of(step).low > 0 for step in -own.diff(dim=0).numpy()]
    findings = [
        judged(
            "The prediction improves.",
            "The fall in loss",
            mean_of((own[0] - own[-1]).numpy()),
            1.0,
            ".2f",
        ),
        judged(
            "It does so step by step.",
            "The share of steps with a significant fall",
            exactly(sum(falls) / len(falls)),
            0.75,
            ".0%",
        ),
    ]
    return Outcome(findings, by_layer(own, control, "loss", ".1f"))


@claim(
    "Later tokens never affect earlier ones, and the key-value cache changes speed but not "
    "results.",
    experiment="The second half of each passage is replaced. Then text is generated with the "
    "cache, and every step is computed again without it.",
    criterion="The first half's logits move by no more than rounding, and so does each generated "
    "token's lead.",
    control="Replacing the first half must move the second half's logits.",
)
@torch.no_grad()
def causality(study: Study) -> Outcome:
    model, ids = study.model, torch.tensor(study.windows(128))
    if model.dtype != torch.float32:
        return not_applicable("In half precision, rounding would hide a small leak. Use float32.")
    half, logits, rounding = ids.shape[1] // 2, model(ids), 1e-3
    later, earlier = (
        torch.cat([a[:, :half], b[:, half:]], dim=1) for a, b in permutations([ids, ids.roll(1, 0)])
    )
    backwards = float((model(later) - logits)[:, :half].abs().max())
    forwards = float((model(earlier) - logits)[:, half:].abs().max())

    started, text, behind = time.perf_counter(), ids[0, :half].tolist(), 0.0
    generated = [step[0] for step in generate_ids(model, [text], half, Sampling())]
    cached = time.perf_counter()
    for token in generated:
        again = model.unembed(
            run(model, torch.tensor(text), record=[("resid_post", -1)])["resid_post", -1][0, -1]
        )
        behind, text = max(behind, float(again.max() - again[token])), [*text, token]
    ratio = (time.perf_counter() - cached) / (cached - started)

    def finding(claim: str, holds: bool, evidence: str) -> Finding:
        return Finding(
            claim,
            SUPPORTED if holds else NOT_SUPPORTED,
            f"{evidence} Rounding allows {rounding:.1g}.",
        )

    findings = [
        finding(
            "Later tokens leave earlier ones alone.",
            backwards <= rounding,
            f"Earlier logits move by {backwards:.1g}; in the control, later ones move by "
            f"{forwards:.2g}.",
        ),
        finding(
            "The cache changes no result.",
            behind <= rounding,
            f"Without it, {half} steps take {ratio:.1f} times as long, and a generated token "
            f"trails the best by at most {behind:.1g}.",
        ),
    ]
    if forwards <= rounding:
        findings.append(Finding("The control works.", INCONCLUSIVE, "No token affects another."))
    moves = {
        "earlier logits, later tokens changed": exactly(backwards),
        "later logits, earlier tokens changed": exactly(forwards),
    }
    return Outcome(findings, bars(moves, "largest change", ".1f"))
