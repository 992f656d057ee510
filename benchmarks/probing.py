"""Probing 13 layers for part of speech, beside each peer with scikit-learn."""

from bisect import bisect_left
from functools import partial, reduce
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import layerscope as ls
from layerscope.data.labelled.reading import Reading
from layerscope.probes.linear.fitting.basis import Basis
from layerscope.probes.linear.fitting.logistic import LogisticFitter

from .harness import DATA, GPT2, Cost, check_agreement, report, timed
from .recording import readers

_C = 0.01
_SAMPLED_LAYERS = (0, 4, 8, 12)  # of the 13; scikit-learn's time is scaled from these
_SEARCHED = (0.003, 0.01, 0.03)  # the fewest values that our search tries


def _hidden_states(read, data) -> tuple[np.ndarray, list[int]]:
    """Each word's last token, from batches sorted by length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.pad_token = tokenizer.eos_token
    passages = sorted(data.passages, key=lambda passage: len(passage.text))
    states, rows = [], []
    for start in range(0, len(passages), 32):
        batch = passages[start : start + 32]
        texts = [tokenizer.bos_token + passage.text for passage in batch]
        encoded = tokenizer(texts, padding=True, return_offsets_mapping=True)
        picks = []
        for row, (passage, offsets) in enumerate(zip(batch, encoded.offset_mapping, strict=True)):
            starts = [first - len(tokenizer.bos_token) for first, last in offsets if last]
            picks += [(row, bisect_left(starts, each.spans[0][1]) - 1) for each in passage.labels]
            rows += [
                (each.name, passage.is_test, passage.text[slice(*each.spans[0])])
                for each in passage.labels
            ]
        hidden = {}
        read(torch.tensor(encoded.input_ids), hidden.__setitem__)
        states.append(torch.stack([each[*zip(*picks, strict=True)] for each in hidden.values()]))
    return torch.cat(states, dim=1).numpy(), rows


def _theirs(features: np.ndarray, labels: np.ndarray, c: float = _C):
    scaler = StandardScaler().fit(features)
    return scaler, LogisticRegression(alpha=1 / c, max_iter=2000).fit(
        scaler.transform(features), labels
    )


def _search_and_control(features: np.ndarray, labels: np.ndarray, control: np.ndarray) -> None:
    """With warm starts, as ours has."""
    standard, n_fit = StandardScaler().fit_transform(features), len(labels) * 4 // 5
    fitter = LogisticRegression(max_iter=2000, warm_start=True, tol=1e-3)
    for c in _SEARCHED:
        fitter.set_params(alpha=1 / c).fit(standard[:n_fit], labels[:n_fit]).predict_proba(
            standard[n_fit:]
        )
    LogisticRegression(alpha=1 / _C, max_iter=2000).fit(standard, control)


def _ours(features: torch.Tensor, labels: torch.Tensor):
    basis = Basis(features)
    return basis.on_raw(LogisticFitter(basis, labels, int(labels.max()) + 1).fit(_C))


def _objective(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    loss = torch.nn.functional.cross_entropy(
        torch.as_tensor(logits).double(), torch.tensor(labels), reduction="sum"
    )
    return _C * float(loss) + float((weights**2).sum()) / 2


def probes() -> None:
    name, test = ("ud-english", None) if DATA else ("pos", "pos")
    with TemporaryDirectory() as workspace:
        whole, _ = timed(
            lambda: ls.probe(ls.load(GPT2, device="cpu"), name, test=test, workspace=workspace)
        )
    recordings, states = {}, None
    for peer, read in readers("residual").items():
        recordings[peer], (found, rows) = timed(
            lambda read=read: _hidden_states(read, Reading().labelled(name, test))
        )
        if states is not None:
            check_agreement(peer, found[:, ::100], states[:, ::100])
        states = found
    names, is_test, words = map(np.array, zip(*rows, strict=True))
    labels, types = (np.unique(each, return_inverse=True)[1] for each in (names, words))
    control = np.random.default_rng(0).choice(labels, types.max() + 1)[types][~is_test]
    known, truth, seconds = labels[~is_test], labels[is_test], []
    for layer in _SAMPLED_LAYERS:
        train, scored = states[layer][~is_test], states[layer][is_test]
        ours, probe = timed(partial(_ours, torch.from_numpy(train), torch.from_numpy(known)))
        theirs, (scaler, fitted) = timed(partial(_theirs, train, known))
        seconds.append(
            (ours, theirs, timed(partial(_search_and_control, train, known, control))[0])
        )
        accuracy = (probe(torch.from_numpy(scored)).argmax(dim=1).numpy() == truth).mean()
        check_agreement(
            "scikit-learn", fitted.score(scaler.transform(scored), truth), accuracy, 0.003
        )
        lowest = _objective(fitted.decision_function(scaler.transform(train)), known, fitted.coef_)
        reached = _objective(
            probe(torch.from_numpy(train)), known, probe.weight.numpy() * scaler.scale_
        )
        print(f"Layer {layer - 1}: our objective is {reached / lowest:.6f} of scikit-learn's.")
    factor = len(states) / len(_SAMPLED_LAYERS)
    ours, plain, extra = (
        reduce(Cost.then, each).times(factor) for each in zip(*seconds, strict=True)
    )
    report(f"Fitting 13 layers of {name} at one penalty", ours, "scikit-learn (4 sampled)", plain)
    job = "`probe`, with its penalty search and control task"
    for peer, recording in recordings.items():
        report(job, whole, f"{peer} and scikit-learn, with both", recording.then(plain).then(extra))
        report(job, whole, f"{peer} and scikit-learn, with neither", recording.then(plain))
