"""What an experiment measures when no option is given, on GPT-2 and by brute force."""

from pathlib import Path
from random import Random

import pandas as pd
import pytest
import torch
from pytest import approx

import layerscope as ls
from layerscope.lens.templates import find_templates
from tiny import TEXTS, close

EIFFEL = "The Eiffel Tower is in the city of"
# Wang et al., "Interpretability in the Wild" (2022).
IOI_CIRCUIT = (
    "9.6 9.9 10.0 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9 10.7 11.10 7.3 7.9 8.6 8.10 5.5 5.8 5.9 "
    "6.9 0.1 0.10 3.0 2.2 4.11"
)


def log_probability(model, prompt, whole):
    start, ids = ls.run(model, prompt).ids.shape[1], ls.run(model, whole).ids
    scores = model(ids)[0, start - 1 : -1].log_softmax(-1)
    return float(scores.gather(1, ids[0, start:, None]).sum().detach())


def test_attribution_with_no_foil_is_about_the_answer(gpt2):
    tables = {
        answer: ls.attribute(gpt2, "heads", [{"prompt": EIFFEL, "answer": answer}])
        for answer in ("Paris", "banana", "New York", "New Zealand")
    }
    heads = tables["Paris"]["component"].str.contains("H")
    assert tables["Paris"]["effect"][heads].corr(tables["banana"]["effect"][heads]) < 0.6
    for answer in ("New York", "New Zealand"):
        run = ls.run(gpt2, f"{EIFFEL} {answer}")
        logits = run.logits[0, -3:-1]
        leads = logits.gather(1, run.ids[0, -2:, None]) - logits.mean(dim=1, keepdim=True)
        assert tables[answer]["effect"].sum() == approx(float(leads.sum()), abs=0.01)


def test_the_mean_goes_by_position_within_each_template(tiny):
    random = Random(0)
    short = [[0, 11, 12, random.randrange(50, 99), 13] for _ in range(6)]
    other = [[0, 21, random.randrange(50, 99), 22, 23] for _ in range(5)]
    long = [[0, 31, 32, 33, random.randrange(50, 99), 34, 35] for _ in range(4)]
    for members in (short, other, long):
        z = ls.run(tiny, members, record="z")["z", 1]
        expected = ls.replace("L1H2", z[:, :, 2].mean(dim=0), positions="text")
        close(
            ls.run(tiny, members[:2], edits=ls.mean("L1H2", short + other + long)).logits,
            ls.run(tiny, members[:2], edits=expected).logits,
        )


def test_free_text_has_no_templates_and_gives_one_mean(tiny):
    assert find_templates(tiny.tokenizer.encode(TEXTS)) == []
    run = ls.run(tiny, TEXTS, record="z")
    pooled = run["z", 1][:, 1:, 2][run.mask[:, 1:]].mean(dim=0)
    close(
        ls.run(tiny, TEXTS[0], edits=ls.mean("L1H2", TEXTS)).logits,
        ls.run(tiny, TEXTS[0], edits=ls.replace("L1H2", pooled, positions="text")).logits,
    )


def test_the_ioi_circuit_keeps_the_behaviour_among_means(gpt2):
    random, names = Random(0), "John Mary Tom James Dan Amy Paul Anna Mark Laura Kate Steve".split()
    template = "When {} and {} went to the shop, {} gave a drink to"
    pairs = [random.sample(names, 2) for _ in range(8)]
    prompts = [template.format(*random.sample(pair, 2), pair[1]) for pair in pairs]
    reference = [template.format(*random.sample(names, 3)) for _ in range(24)]
    kept = {"L{}H{}".format(*head.split(".")) for head in IOI_CIRCUIT.split()}
    others = sorted({f"L{layer}H{head}" for layer in range(12) for head in range(12)} - kept)
    ids = torch.tensor([gpt2.tokenizer.encode([f" {n}" for n in pair], False) for pair in pairs])

    def difference(edits):
        logits = ls.run(gpt2, prompts, edits=edits).logits[:, -1].gather(1, ids[..., 0])
        return float((logits[:, 0] - logits[:, 1]).mean())

    among_means = difference([ls.mean(head, reference) for head in others])
    assert among_means > 0.7 * difference([]) > 1.5

    Path("reference.txt").write_text("\n".join(reference))
    task = pd.DataFrame(pairs, columns=["answer", "foil"]).assign(prompt=prompts)
    edits = [ls.mean("L9H9", reference)]
    (row,) = ls.ablate(gpt2, "L9H9", task, mode="mean", reference="reference.txt").itertuples()
    assert row.baseline + row.effect == approx(difference(edits), abs=1e-3)


def test_a_head_that_only_zeros_disturb_is_set_apart(gpt2, command):
    Path("agreement.csv").write_text(
        "prompt,answer,foil\nThe keys near the cabinet,are,is\nThe author near the books,is,are\n"
        "The dogs near the farmer,were,was\nThe girl near the cars,has,have"
    )
    heads = ["L0H10", "L8H5"]
    table, means = (ls.ablate(gpt2, heads, "agreement.csv", mode=mode) for mode in ("zero", "mean"))
    close(table["mean_effect"].tolist(), means["effect"].tolist())
    assert table["effect"][0] < table["effect"][1] < 0
    assert table["confirmed"].tolist() == [False, True]
    printed = command("ablate", *heads, "--task", "agreement.csv", "--model", gpt2.name).out
    assert printed.index("L8H5") < printed.index("Not confirmed") < printed.index("L0H10")


@pytest.mark.parametrize(
    ("prompt", "answer", "gap"),
    [
        ("import os\nfull = os.path.", "join", ""),
        ("for i in range(", "len", ""),
        ("x = 1\nwhile x < 10:\n    x", "+=", " "),
        ("他出生于", "1990年", ""),
        ("import numpy as np\nimport tensor", "flow", ""),
        ("from collections import default", "dict", ""),
        ("It was absolutely un", "believable", ""),
        ("The platform is called", ".NET", " "),
        ("The crowd gave her a", "round", " "),
        ("It is a well-", "known", ""),
        ("The war ended in 19", "45", ""),
        ("It was late.", "The", " "),
        ("The war ended in", "1945", " "),
        (EIFFEL, "Paris", " "),
    ],
)
def test_an_answer_is_spaced_as_it_is_written_in_such_text(gpt2, prompt, answer, gap):
    table = ls.ablate(gpt2, "L11MLP", prompt=prompt, answer=answer, confirm=0)
    spelled = ls.ablate(gpt2, "L11MLP", prompt=prompt, answer=gap + answer, exact_answers=True)
    assert table["baseline"][0] == spelled["baseline"][0]
    if answer in ("join", "Paris"):
        expected = log_probability(gpt2, prompt, prompt + gap + answer)
        assert table["baseline"][0] == approx(expected, abs=1e-3)


def test_a_listed_answer_and_a_column_of_ids_are_the_answer(gpt2):
    expected = approx(log_probability(gpt2, EIFFEL, f"{EIFFEL} Paris"), abs=1e-3)
    pd.DataFrame([{"prompt": EIFFEL, "answer": ["Paris"]}]).to_csv("listed.csv")
    for task in ([{"prompt": EIFFEL, "answer": ["Paris"]}], "listed.csv"):
        assert ls.ablate(gpt2, "L11MLP", task)["baseline"][0] == expected
    ((paris,),) = gpt2.tokenizer.encode([" Paris"], bos=False)
    rows = [{"prompt": EIFFEL, "correct_idx": paris, "answer": paris}]
    assert ls.ablate(gpt2, "L11MLP", rows, answer="correct_idx")["baseline"][0] == expected
    with pytest.raises(ls.InputError, match="'answer' seems to hold token ids"):
        ls.ablate(gpt2, "L11MLP", rows)
    with pytest.raises(ls.InputError, match="'answer' holds a list of 2 texts"):
        ls.ablate(gpt2, "L11MLP", [{"prompt": EIFFEL, "answer": ["Paris", "France"]}])


def test_whole_numbers_lose_the_point_that_pandas_gave_them(gpt2):
    def baseline(prompt, answer, column="answer"):
        pd.DataFrame([{"prompt": prompt, column: answer}]).to_csv("task.csv")
        return ls.ablate(gpt2, "L11MLP", "task.csv", answer=column, confirm=0)["baseline"][0]

    assert baseline(EIFFEL, 6342.0, "correct_idx") == baseline(EIFFEL, "Paris")
    assert baseline("World War II ended in", 1945.0) == baseline("World War II ended in", 1945)
    web = "Blogs and wikis are part of what is called Web"
    assert baseline(web, 2.0) == approx(log_probability(gpt2, web, f"{web} 2.0"), abs=1e-3)


def test_the_mean_removes_an_answer_that_a_whole_template_shares(gpt2):
    """By position, the mean of such rows is nearly each row's own activation."""
    facts = {EIFFEL: "Paris", "Big Ben stands tall in": "London"}
    task = [
        {"prompt": f"{start}, {fact}", "answer": answer, "foil": foil}
        for fact, answer in facts.items()
        for start, foil in (("Well", "Rome"), ("So", "Berlin"), ("Yes", "Madrid"))
    ]
    assert ls.ablate(gpt2, "L9H8", task)["confirmed"][0]
    assert ls.ablate(gpt2, "L9H8", task, mode="mean")["effect"][0] < -0.1


def test_a_reference_for_the_mean_may_be_a_file(tiny):
    Path("reference.txt").write_text("\n\n".join(TEXTS[:3]))
    expected = ls.run(tiny, TEXTS[0], edits=ls.mean("L1H2", TEXTS[:3])).logits
    for reference in ("reference.txt", Path("reference.txt")):
        close(ls.run(tiny, TEXTS[0], edits=ls.mean("L1H2", reference)).logits, expected)


def test_an_exact_answer_is_never_taken_for_a_list(tiny):
    for prompt, answer in (("x =", " ['a']"), ('{"a": {"b": 1}', "}"), ("x =", " [1, 2]")):
        table = ls.ablate(tiny, "L0H0", prompt=prompt, answer=answer, exact_answers=True)
        expected = log_probability(tiny, prompt, prompt + answer)
        assert table["baseline"][0] == approx(expected, abs=1e-3)


def test_a_column_of_ids_that_the_prompt_asks_for_holds_digits(gpt2):
    prompt = "Ann has ID 417. Bob has ID 532. Ann has ID"
    table = ls.ablate(gpt2, "L11MLP", [{"prompt": prompt, "user_id": 417}], answer="user_id")
    assert table["baseline"][0] == approx(log_probability(gpt2, prompt, f"{prompt} 417"), abs=1e-3)
