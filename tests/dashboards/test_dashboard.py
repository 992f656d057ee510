"""The dashboard, started by our command and driven in headless Chromium."""

import io
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import layerscope as ls
from layerscope.dashboards import html
from layerscope.results import markup
from layerscope.results.display import visible
from tiny import TASK, TEXTS, close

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
LABELS = ["$x$ :red[x]", "<script>window.ran=1</script>"]
LABELLED = pd.DataFrame({"text": [f"{n} {HOSTILE}" for n in range(40)], "label": LABELS * 20})


@pytest.fixture(scope="module")
def address(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    workspace = {"workspace": folder / "layerscope-results"}
    ls.index(tiny, pd.DataFrame({"text": [*TEXTS, HOSTILE, "<s>$x$**->"]}), **workspace)
    LABELLED.to_csv(folder / FILE_NAME)
    ls.probe(tiny, folder / FILE_NAME, **workspace)
    ls.roles(tiny, tasks="position,intent", max_tokens=1500, **workspace)
    ls.memory(tiny, test_tokens=400, keys=2, **workspace)
    ls.claims(tiny, only="3,10", **workspace)
    ls.patch(tiny, "resid", "ioi", rows=2, by_position=True, **workspace)
    ls.ablate(tiny, ["L0H1", "L1MLP"], TASK, together=True, **workspace)
    ls.ablate(tiny, "neurons", TASK, confirm=0, **workspace)
    ls.ablate(tiny, "heads", TASK, **workspace)
    ls.ablate(tiny, "heads", "induction", rows=2, edits=ls.zero("L0H3"), **workspace)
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
    expect.set_options(timeout=int(os.environ.get("WAIT", 30_000)))
    page = browser.new_page(base_url=address, viewport={"width": 1366, "height": 900})
    page.set_default_timeout(int(os.environ.get("WAIT", 30_000)))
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
    expect(page.locator(".ls-table").first).to_contain_text("<s>")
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


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Tab")


def test_search_open_reload_type_and_keep_a_note(page, tiny):
    page.goto("/neurons")
    enter(page, "Search tokens and notes", "Cat")
    link = page.locator(".ls-matches a").first
    name = link.inner_text()
    link.click()
    expect(page).to_have_url(re.compile(f"id={name}"))
    page.reload()
    expect(page.get_by_text(f"{name} is above zero")).to_be_visible()
    expect(page.locator(".ls-peak", has_text="cat").first).to_be_visible()

    page.get_by_text("Your text").click()
    enter(page, "Text", HOSTILE)
    expect(page.locator(".ls-own")).to_have_text(
        re.compile(re.escape(HOSTILE).replace(r"\ ", "[ ␣]"))
    )
    ablated = ls.generate(tiny, HOSTILE, max_new_tokens=20, edits=ls.zero(name))["text"][0]
    expect(page.locator(".ls-text b").last).to_have_text(visible(ablated))

    enter(page, "Your note", f"Mine: {HOSTILE}")
    expect(page.get_by_text(f"The note on {name} is saved")).to_be_visible()
    page.goto("/neurons?query=mine:")
    expect(page.locator(".ls-matches").last).to_contain_text(f"{name}Mine: {HOSTILE}")


def test_filters_set_what_next_walks_through(page):
    page.goto("/neurons?layer=2&sort=maximum&firing_rate=0.5 to")
    seen = []
    for _ in range(2):
        summary = page.get_by_text(re.compile(r"^L2N\d+ is above zero"))
        expect(summary).not_to_have_text(seen[-1] if seen else "")
        seen.append(summary.inner_text())
        page.get_by_role("button", name="Next").click()
    (rate, first), (_, second) = (
        map(float, re.search(r"on (.+?)%.* to (.+?)\. ", s).groups()) for s in seen
    )
    assert rate >= 50 and first >= second


def next_token(model, prompt, *edits):
    token, probability = ls.logit_lens(model, prompt, edits=list(edits)).iloc[-1][
        ["token", "probability"]
    ]
    return f"{visible(markup.spaces_shown(token))}{probability:.1%}"


def test_two_browsers_one_of_them_ablating(page, browser, address, tiny):
    other = browser.new_page(base_url=address)
    for each in (page, other):
        each.goto("/prompt")
        enter(each, "Prompt", HOSTILE)
    enter(page, "Switch off", "L2H1 l0mlp")
    enter(other, "Prompt", TEXTS[4])
    edited = next_token(tiny, HOSTILE, ls.zero("L2H1"), ls.zero("L0MLP"))
    assert edited != next_token(tiny, HOSTILE)
    expect(page.locator(".ls-edited")).to_contain_text(edited)
    expect(page.locator(".ls-unedited")).to_contain_text(next_token(tiny, HOSTILE))
    expect(other.locator(".ls-next")).to_contain_text(next_token(tiny, TEXTS[4]))
    expect(other.locator(".ls-tokens")).to_contain_text("猫[1/3]猫[2/3]")
    expect(page.locator(".ls-tokens")).to_contain_text(HOSTILE.replace(" ", "␣"))
    other.locator(".ls-tokens a").nth(3).click()
    expect(other.locator(".ls-next")).to_contain_text(next_token(tiny, "猫"))
    other.close()


def test_the_map_leads_to_a_head(page, tiny):
    page.goto("/")
    page.locator("a[title^='L1H2']").click()
    expect(page).to_have_url(re.compile(r"heads\?id=L1H2"))
    enter(page, "Text", "The cat sat")
    weight = ls.run(tiny, "The cat sat", record="pattern")["pattern", 1][0, 2, 3, 2]
    expect(page.locator(f".ls-pattern [title='␣sat → ␣cat: {weight:.2f}']")).to_be_visible()
    enter(page, "Answer", "on")
    effect = ls.ablate(tiny, "L1H2", pd.DataFrame({"prompt": ["The cat sat"], "answer": "on"}))
    expect(page.get_by_text(f"by {effect['effect'][0]:+.3f}")).to_be_visible()


def test_an_uploaded_file_becomes_a_probe(page):
    page.goto("/probes?tab=New probe")
    content = LABELLED.to_csv(sep=";", index=False).encode()
    upload = {"name": "new " + FILE_NAME, "mimeType": "text/csv", "buffer": content}
    page.locator("input[type=file]").set_input_files(upload)
    expect(page.locator("[data-testid=stMain]")).to_contain_text("KB")
    page.get_by_role("button", name="Fit").click()
    expect(page.locator(".ls-note").first).to_contain_text(f"new {FILE_NAME}: best at layer")
    expect(page.locator(".vega-embed .mark-symbol.role-mark path")).to_have_count(16)
    page.get_by_text("Mistakes").click()
    expect(page.locator(".ls-grid thead")).to_have_text("".join(LABELS))
    page.locator(".ls-grid a").first.click()
    expect(page.locator(".ls-mistakes")).to_contain_text(HOSTILE)
    page.get_by_text("Your text").click()
    expect(page.locator(".ls-word small").first).to_have_text(
        re.compile("|".join(map(re.escape, LABELS)))
    )
    page.get_by_text("Roles", exact=True).click()
    expect(page.locator(".vega-embed")).to_contain_text("intent")


def test_a_ridge_upload_with_decimal_commas_shows_its_warnings_and_its_mistakes(page):
    page.goto("/probes?tab=New probe")
    content = "text;label\nno label;\n" + "".join(f"text {n};{n},5\n" for n in range(40))
    upload = {"name": "amounts.csv", "mimeType": "text/csv", "buffer": content.encode()}
    page.locator("input[type=file]").set_input_files(upload)
    expect(page.locator("[data-testid=stMain]")).to_contain_text(re.compile(r"\dB|KB"))
    page.get_by_role("combobox", name="Kind").click()
    page.get_by_role("option", name="ridge").click()
    page.get_by_role("button", name="Fit").click()
    expect(page.locator(".ls-error")).to_contain_text("label: 1 (first: amounts.csv, row 2)")
    page.get_by_text("Mistakes").click()
    expect(page.locator(".ls-mistakes")).to_contain_text(",5")


@pytest.mark.parametrize(
    ("sweep", "marks", "count"),
    [
        ("ablate-dataframe-3", ".ls-grid a", 12),
        ("ablate-dataframe-2", ".mark-rect.role-mark path", 20),
        ("ablate-dataframe", ".mark-symbol.role-mark path", 4),
        ("patch-ioi", ".ls-grid tbody tr", 3),
    ],
)
def test_the_ablation_page_draws_each_kind_of_sweep(page, sweep, marks, count):
    page.goto(f"/ablation?sweep={sweep}")
    expect(page.locator(marks)).to_have_count(count)
    expect(page.locator(".ls-picked")).to_be_visible()


def test_a_sweep_under_standing_edits_says_so_and_does_not_shade_the_models_map(page):
    page.goto("/ablation?sweep=ablate-induction")
    expect(page.get_by_text("induction, with L0H3 off")).to_be_visible()
    page.goto("/")
    expect(page.get_by_text("is the effect of ablating a head on")).not_to_contain_text("induction")


def test_a_typed_sweep_downloads_and_its_command_reproduces_it(page, command):
    page.goto("/ablation")
    page.get_by_text("Run a new sweep").click()
    page.get_by_text("Typed").click()
    enter(page, "A header, and then a row on each line", "prompt,answer\n=1+1 <s>,is\nThe cat,sat")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page).to_have_url(re.compile("sweep=ablate-typed-csv"))
    expect(page.get_by_text("The first row scores")).to_be_visible()
    page.locator("a[title^='L2H3']").click()
    expect(page.locator(".ls-picked")).to_contain_text("L2H3")
    expect(page.locator(".ls-tall")).to_contain_text("=1+1 <s>")
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name="JSON").click()
    again = command(*shlex.split(page.locator(".ls-command").inner_text())[1:], "--json")
    close(
        *(
            pd.read_json(each)["effect"].tolist()
            for each in (download.value.path(), io.StringIO(again.out))
        )
    )


def test_a_point_of_a_memory_figure_leads_to_its_neurons(page):
    page.goto("/memory")
    expect(page.locator(".vega-embed")).to_have_count(4)
    page.locator(".vega-embed").nth(1).locator(".mark-symbol.role-mark path").nth(1).click(
        force=True
    )
    page.locator(".ls-table a", has_text="L1N").first.click()
    expect(page.get_by_text(re.compile(r"^L1N\d+ is above zero"))).to_be_visible()


def test_the_claims_page_shows_each_verdict_with_its_figure(page):
    page.goto("/claims")
    page.get_by_role("link", name="Later tokens never").click()
    expect(page.locator(".ls-account")).to_contain_text("The cache changes no result")
    expect(page.locator(".vega-embed")).to_contain_text("later tokens changed")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/prompt?off=L9H9", "out of range"),
        ("/prompt?text=" + "a+" * 300, "up to 256 tokens"),
        ("/heads?id=L0N1", "not a head"),
        ("/neurons?maximum=many", "should be a number"),
    ],
    ids=range(4),
)
def test_bad_input_on_each_page_shows_a_message(page, path, message):
    page.goto(path)
    expect(page.locator(".ls-error")).to_contain_text(message)


def test_tokens_appear_literally_in_strips_tooltips_and_tables(page):
    values = [1.0] * len(PARTS)
    table = html.frame(pd.DataFrame({"token": PARTS}), ["token"])
    page.set_content(ls.shade(PARTS, values)._repr_html_() + table)
    shown = [part.replace("\n", "\\n") for part in PARTS]
    tokens = page.locator(".ls-token").all()
    assert [token.get_attribute("title") for token in tokens] == [f"{part} 1" for part in shown]
    for kind in (".ls-token", ".ls-chip"):
        assert page.locator(kind).all_inner_texts() == [*shown[:-1], "␣"]
