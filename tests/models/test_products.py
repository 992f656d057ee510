"""Each route to a matrix product, forced on whatever processor runs the tests."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import layerscope as ls
from layerscope.models import layers, products
from tiny import close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
IDS = torch.arange(1, 11)[None]


@pytest.fixture(params=["AVX512", "AVX2", "DEFAULT"], autouse=True)
def route(request, monkeypatch):
    monkeypatch.setattr(products, "_INSTRUCTIONS", request.param)
    with torch.no_grad():
        yield request.param


@pytest.mark.parametrize("activation", products.ACTIVATIONS)
@pytest.mark.parametrize(
    ("n_rows", "n_out", "with_avx2"),
    [(3, 40, "oneDNN"), (10, 256, "swapped"), (400, 40, "MKL"), (400, 8, "oneDNN")],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_product_equals_float64(
    route, monkeypatch, activation, n_rows, n_out, with_avx2, has_bias
):
    inputs, weight = torch.randn(1, n_rows, 24), torch.randn(n_out, 24)
    bias = torch.randn(n_out) if has_bias else None
    taken, onednn = ["MKL"], products._onednn

    def watched(first, *others):
        taken[0] = "swapped" if first is weight else "oneDNN"
        return onednn(first, *others)

    monkeypatch.setattr(products, "_onednn", watched)
    exact = inputs.double() @ weight.double().T + (bias if has_bias else 0)
    function = products.ACTIVATIONS[activation][0]
    close(products.linear(inputs, weight, bias, activation), function(exact), 2e-5)
    assert taken == [{"AVX512": "oneDNN", "AVX2": with_avx2, "DEFAULT": "MKL"}[route]]


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_nan_stays_nan(activation):
    inputs = torch.randn(3, 8).index_fill(0, torch.tensor(1), torch.nan)
    outputs = products.linear(inputs, torch.randn(5, 8), None, activation)
    assert outputs.isnan().all(dim=1).tolist() == [False, True, False]


def test_forward_derivatives_equal_finite_differences(tiny_folder):
    model, exact = ls.load(tiny_folder, device="cpu"), ls.load(tiny_folder, device="cpu").double()
    direction = torch.randn(32)

    def logits(model, step):
        # A watched pattern keeps attention off the fused route, which has no forward derivative.
        def hook(site, tensor):
            return tensor + step * direction if site.name == "embed" else tensor

        return model(IDS, hook)

    steps = torch.tensor([1e-5, -1e-5], dtype=torch.float64)
    expected = (logits(exact, steps[0]) - logits(exact, steps[1])) / 2e-5
    zero, one = torch.tensor(0.0), torch.tensor(1.0)
    assert expected.abs().max() > 1
    close(torch.func.jvp(lambda step: logits(model, step), (zero,), (one,))[1], expected, 2e-3)
    with forward_ad.dual_level():
        dual = logits(model, forward_ad.make_dual(zero, one))
        close(forward_ad.unpack_dual(dual).tangent, expected, 2e-3)


def test_vmap_and_autocast_are_honoured():
    inputs, weights = torch.randn(10, 24), torch.randn(3, 256, 24)
    mapped = torch.vmap(lambda weight: products.linear(inputs, weight))(weights)
    close(mapped, inputs @ weights.mT)
    with torch.autocast("cpu", torch.bfloat16):
        assert products.linear(inputs, weights[0]).equal(F.linear(inputs, weights[0]))


def test_weights_that_are_views_are_read_by_their_strides(tiny_folder):
    model = ls.load(tiny_folder, device="cpu")
    up = model.blocks[1].ffn.up
    up.bias.data = torch.randn(128, 3)[:, 0]
    up.weight.data = torch.randn(32, 256).T[::2] / 5
    with torch.enable_grad():
        expected = model(IDS)
    close(ls.run(model, IDS).logits, expected)


def test_narrow_weights_are_widened_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(layers, "_WEIGHTS_WIDENED_AT_ONCE", 24 * 7)
    inputs, weight, bias = torch.randn(5, 24), torch.randn(30, 24).half(), torch.randn(30).half()
    expected = F.gelu(inputs.double() @ weight.double().T + bias)
    close(layers.multiply(inputs, weight, bias, "gelu"), expected, 2e-5)
