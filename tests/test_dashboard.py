"""The dashboard, started by our command and driven in headless Chromium."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import layerscope as ls
from layerscope.dashboards import markup
from tiny import TASK, TEXTS

HOSTILE = "<s> a<b <!-- <script>window.ran=1</script> $x$ ** -> :red[x]"
PARTS = [
    "<s>",
    "a<b",
    "<!--",
    "<script>window.ran=1</script>",
    "$x$",
    "**",
    "->",
    ":red[x]",
    "\n",
    " ",
]
FILE_NAME = "$x$ **:red[x]** <s>.csv"


@pytest.fixture(scope="module")
def address(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    workspace = {"workspace": folder / "layerscope-results"}
    ls.index(tiny, pd.DataFrame({"text": [*TEXTS, HOSTILE, "<s>$x$**->"]}), **workspace)
    labelled = pd.DataFrame({"text": [f"{n} cats" for n in range(40)], "label": ["a", "b"] * 20})
    labelled.to_csv(folder / FILE_NAME)
    ls.probe(tiny, folder / FILE_NAME, **workspace)
    ls.ablate(tiny, ["L0H1", "L1MLP"], TASK, together=True, **workspace)
    ls.ablate(tiny, "neurons", TASK, **workspace)
    ls.ablate(tiny, "heads", TASK, **workspace)
    # None of a user's own settings or modules may change how the server listens.
    (folder / ".streamlit").mkdir()
    (folder / ".streamlit/config.toml").write_text("[browser]\ngatherUsageStats = true\n")
    for name in ("models.py", "streamlit.py"):
        (folder / name).write_text("raise SystemExit('the wrong module')")
    environment = os.environ | {
        "STREAMLIT_SERVER_ADDRESS": "0.0.0.0",
        "STREAMLIT_SERVER_HEADLESS": "true",
    }
    arguments = [Path(sys.executable).with_name("layerscope"), "dashboard"]
    with subprocess.Popen(
        arguments, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        found = re.search(r"http://127\.0\.0\.1:(\d+)", server.stdout.readline())
        yield found[0]
        server.terminate()
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", int(found[1]))) != 0


@pytest.fixture(scope="module")
def browser():
    program = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if program is None:
        if os.environ.get("CI"):
            pytest.fail("CI must install Chromium")
        pytest.skip("needs Chromium or Chrome on the PATH")
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser, address):
    expect.set_options(timeout=30_000)
    page = browser.new_page(base_url=address, viewport={"width": 1366, "height": 900})
    foreign = []
    page.route(
        lambda url: not url.startswith(address),
        lambda route: (foreign.append(route.request.url), route.abort()),
    )
    yield page
    assert page.locator("[data-testid=stException]").count() == 0
    assert page.evaluate("window.ran") is None
    assert not foreign
    page.close()


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket table")
def test_the_server_listens_on_loopback_only(address):
    port = f":{int(address.rpartition(':')[2]):04X}"
    rows = [
        line.split()
        for table in Path("/proc/net").glob("tcp*")
        for line in table.read_text().splitlines()
    ]
    assert [row[1] for row in rows if row[1].endswith(port) and row[3] == "0A"] == [
        "0100007F" + port
    ]


def test_browsing_neurons(page, tiny):
    page.goto("/neurons?id=L1N5")
    expect(page.get_by_text("L1N5 is above zero")).to_be_visible()
    expect(page.locator(".ls-peak")).to_have_count(7)  # two texts peak on a shared prefix
    expect(page.locator(".ls-examples")).to_contain_text("<s>")
    promoted = ls.project(tiny, ls.value_vector(tiny, "L1N5"))
    expect(page.locator(f".ls-chip[title='{promoted['logit'][0]:.3g}']").first).to_be_visible()
    page.get_by_role("button", name="Next").click()
    expect(page).to_have_url(re.compile("id=L1N6"))
    page.reload()
    expect(page.get_by_text("L1N6 is above zero")).to_be_visible()


def test_bad_input_shows_a_message_with_the_text_as_typed(page):
    page.goto("/neurons")
    page.get_by_label("Neuron", exact=True).fill(":red[x] <s> $x$ **a** ->")
    page.keyboard.press("Enter")
    expect(page.locator(".ls-error")).to_contain_text(
        "':red[x] <s> $x$ **a** ->' is not a component"
    )


def test_the_probe_page_draws_accuracy_and_names_its_file_as_it_is(page):
    page.goto("/probes")
    expect(page.locator(".ls-note")).to_contain_text(f"{FILE_NAME}: best at layer")
    expect(page.locator(".vega-embed .mark-symbol path")).to_have_count(4)


@pytest.mark.parametrize(
    ("sweep", "marks", "count"), [("-3", "rect", 12), ("-2", "rect", 25), ("", "symbol", 2)]
)
def test_the_ablation_page_draws_each_kind_of_sweep(page, sweep, marks, count):
    page.goto(f"/ablation?sweep=ablate-dataframe{sweep}")
    chart = page.locator(".vega-embed").first
    expect(chart.locator(f".mark-{marks}.role-mark path")).to_have_count(count)
    expect(page.locator(".ls-note")).to_contain_text("mode zero")


def test_tokens_appear_literally_in_strips_tooltips_and_tables(page):
    values = [1.0] * len(PARTS)
    row = {
        "activation": 1.0,
        "strip_tokens": PARTS,
        "strip_activations": values,
        "strip_position": 0,
    }
    table = markup.examples_table(pd.DataFrame([row | {"next_token": HOSTILE}]), 1.0)
    page.set_content(markup.STYLE + table + markup.chips(PARTS, values))
    shown = [part.replace("\n", "\\n") for part in PARTS]
    tokens = page.locator(".ls-token").all()
    assert [token.inner_text() for token in tokens] == shown
    assert [token.get_attribute("title") for token in tokens] == [f"{part} 1" for part in shown]
    chips = [text.replace("␣", " ") for text in page.locator(".ls-chip").all_inner_texts()]
    assert chips == [HOSTILE, *shown]
