"""Fits, erasers and intervals on plain arrays, against scikit-learn and simulation."""

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler

import layerscope as ls
from layerscope.probes.linear.fitting import closed_form
from layerscope.probes.linear.fitting.basis import Basis
from layerscope.probes.linear.fitting.logistic import LogisticFitter
from layerscope.probes.linear.scores import Bootstrap, percentiles
from layerscope.probes.roles.study import depth_summary
from tiny import close


@pytest.mark.parametrize("n_labels", [2, 5])
@pytest.mark.parametrize(("c", "width"), [(0.01, 30), (1.0, 30), (0.01, 700)])
def test_the_fit_is_scikit_learns(n_labels, c, width):
    features = (
        torch.randn(600, width) @ torch.randn(width, width) * torch.logspace(-1, 2, width) + 7
    )
    features[:, 3] = 5
    labels = (features[:, :n_labels] - 7 + torch.randn(600, n_labels)).argmax(1)
    labels[:n_labels] = torch.arange(n_labels)
    standard = StandardScaler().fit_transform(features.double())
    theirs = LogisticRegression(alpha=1 / c, tol=1e-9, max_iter=5000).fit(standard, labels)
    basis = Basis(features)
    ours = (
        basis.on_raw(LogisticFitter(basis, labels, n_labels).fit(c))(features).double().softmax(1)
    )
    close(ours, theirs.predict_proba(standard), 0.01)
    assert log_loss(labels, ours) == approx(
        log_loss(labels, theirs.predict_proba(standard)), abs=1e-3
    )


def test_ridge_and_the_difference_of_means_are_scikit_learns():
    features = torch.randn(300, 20) * torch.logspace(-1, 1, 20) + 3
    targets = features[:, 0] * 5 + features[:, 19] / 9 + torch.randn(300)
    probe, alpha = closed_form.ridge(Basis(features), targets, 240)
    standard = StandardScaler().fit_transform(features)
    close(probe(features)[:, 0], Ridge(alpha).fit(standard, targets).predict(standard), 1e-3)
    assert alpha < 300
    labels = targets.argsort().argsort() % 3
    ours = closed_form.nearest_mean(features, labels, 3)(features).argmax(1)
    assert ours.tolist() == NearestCentroid().fit(features, labels).predict(features).tolist()


def test_after_erasure_an_independent_classifier_fails():
    labels = torch.arange(3000) % 4
    features = (torch.randn(3000, 24) + 2 * torch.randn(4, 24)[labels]) @ torch.randn(24, 24) + 9
    eraser = closed_form.leace(Basis(features), closed_form.deviations(features, labels, 4))
    erased = eraser.remove(features)
    before, after = (
        LogisticRegression(max_iter=500).fit(x, labels).score(x, labels) for x in (features, erased)
    )
    assert before > 0.95 and after < 0.3 and eraser.rank == 3
    close(closed_form.deviations(erased, labels, 4), torch.zeros(4, 24), 1e-3)
    assert torch.linalg.matrix_rank(erased - features, rtol=1e-4) == 3


def test_a_task_emerges_where_it_gains_and_nowhere_if_it_does_not():
    noise = np.random.default_rng(0).normal(0, 0.02, (6, 1001))
    scores = np.array([0.5, 0.55, 0.7, 0.89, 0.92, 0.8])[:, None] + noise * (np.arange(1001) > 0)
    rising = depth_summary(scores)
    assert (rising["emerges"], rising["peak"]) == (2, 3) and rising["emerges_high"] == 3
    assert np.isnan(depth_summary(0.5 + noise[:, :1] + noise * (np.arange(1001) > 0))["emerges"])


@pytest.mark.parametrize("n_groups", [3, 6, 40])
def test_intervals_cover_the_truth_with_few_groups_too(n_groups):
    """Each group has an accuracy of its own, around 0.8. With even labels that is macro-F1 too."""
    draw, covered = np.random.default_rng(0), []
    clusters = np.arange(60 * n_groups) // 60
    truth = np.arange(len(clusters)) % 2
    bootstrap = Bootstrap(truth, clusters, 0)
    for _ in range(200):
        hits = draw.random(len(truth)) < draw.normal(0.8, 0.06, n_groups)[clusters]
        f1 = percentiles(bootstrap.macro_f1(np.where(hits, truth, 1 - truth)))
        covered.append([each.low <= 0.8 <= each.high for each in (f1, ls.mean_of(hits, clusters))])
    assert np.mean(covered, axis=0).min() > 0.88
    assert np.isnan(ls.mean_of(hits, 0 * clusters).low)
