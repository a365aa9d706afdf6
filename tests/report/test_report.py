"""Figures from known records, and the pages in a real browser."""

import csv
import io
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import Error, sync_playwright

import kvsift
from kvsift.evaluate.folder import RunFolder
from kvsift.report import tables
from kvsift.report.run_page import examples_csv, results_csv, write_report
from kvsift.report.run_plots import needle_grid, swept
from kvsift.report.summary import Summary
from support.models import using
from support.repeating import QUESTION, TEXT, templated

HOSTILE = '=1+1 </td><script>document.title="ran"</script><img src=x onerror=alert(1)> $\\bad{$'
# Each setting's bytes, and how many of a task's 200 examples it gets right.
SETTINGS = {
    "full": (1000, 160),
    "knorm@8": (100, 60),
    "knorm@16": (200, 157),
    "knorm@32": (400, 161),
    "repeat:partrep(tau=0.1)": (1100, 170),
    "repeat:partrep(tau=0.3)": (1300, 180),
}


def outcome(size, right):
    costs = dict.fromkeys(("prompt_tokens", "repeated_tokens", "prefill_flops"), 9)
    costs["kept_tokens"] = size // 10
    output = "yes" if right else HOSTILE
    return costs | {"output": output, "score": right, "kl": 0.5, "top1": 1, "cache_bytes": size}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    sizes = {"needle": 200, HOSTILE: 200}
    parts = {label: label.partition("@") for label in SETTINGS}
    folder.save_manifest(
        {
            "model": dict.fromkeys(("revision", "adapter", "quantize"))
            | {"name": HOSTILE, "dtype": "float32"},
            "conditions": {"question": "before", "num_beams": 1, "seed": 0},
            "tasks": {task: list(map(str, range(count))) for task, count in sizes.items()},
            "settings": {k: {"policy": p[0], "budget": p[2] or None} for k, p in parts.items()},
            "versions": [],
        }
    )
    for task, count in sizes.items():
        for n in range(count):
            facets = {"length": 10 + n // 100, "depth": n % 2} if task == "needle" else {}
            record = {"task": task, "example": n, "question": HOSTILE, "answers": ["yes"]}
            outcomes = {k: outcome(size, float(n < right)) for k, (size, right) in SETTINGS.items()}
            folder.save_record(task, n, record | {"facets": facets, "outcomes": outcomes})
    write_report(Summary(folder, "full", 2))
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        try:
            found = shutil.which("chromium") or shutil.which("google-chrome")
            browser = playwright.chromium.launch(executable_path=found)
        except Error:
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a page, which may fetch nothing and raise nothing."""
    page, trouble = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))

    def open_page(path):
        address = Path(path).resolve().as_uri()
        page.on("request", lambda r: r.url.startswith((address, "data:")) or trouble.append(r.url))
        page.goto(address)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 100)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.title() != "ran"
        return page

    yield open_page
    page.close()
    assert trouble == []


def test_figures_and_advice(run):
    summary = Summary(run, "knorm@8", 2)
    line = summary.overall[2]
    assert (line.examples, line.score.value) == (400, pytest.approx(0.785))
    assert (line.difference.value, line.from_full.value) == pytest.approx((0.485, -0.015))
    assert tables.findings(Summary(run, "full", 2)) == [
        "Better than none: repeat:partrep(tau=0.1), repeat:partrep(tau=0.3).",
        "Too close to tell from none: knorm@16, knorm@32.",
        "Worse than none: knorm@8.",
        "The smallest setting within 2 points of the full cache is knorm@16, with 20.0% of its "
        "bytes. Its interval allows a greater loss; knorm@32 is the smallest whose interval does "
        "not.",
    ]
    assert "bytes. Its whole interval" in tables.findings(Summary(run, "full", 5))[-1]
    assert "is knorm@32" in tables.findings(Summary(run, "full", 0))[-1]
    assert "cut before the question" in tables.conditions(summary)


def test_what_is_plotted(run):
    summary = Summary(run, "full", 2)
    values = {
        (option, name): [value for value, _ in points]
        for option, series in swept(summary).items()
        for name, points in series.items()
    }
    assert values == {
        ("budget", "knorm"): ["8", "16", "32"],
        ("tau", "repeat:partrep(tau=…)"): ["0.1", "0.3"],
    }
    grid = needle_grid(summary.records["needle"], "knorm@16")
    assert grid == ([10, 11], [0, 1], [[100, 58], [100, 56]])


def test_csv_keeps_text_as_text_and_numbers_as_numbers(run):
    results, examples = (
        list(csv.DictReader(io.StringIO((run.path / name).read_text("utf-8-sig"))))
        for name in ("results.csv", "examples.csv")
    )
    assert (results[1]["difference"], results[6]["task"]) == ("-50.0", f"'{HOSTILE}")
    assert {row["output"] for row in examples} == {"yes", f"'{HOSTILE}"}
    assert len(examples) == 400 * len(SETTINGS)


@pytest.mark.parametrize("separator", ",;\t| :")
def test_no_separator_makes_a_formula_of_an_answer(run, separator):
    summary = Summary(run, "full", 2)
    record = summary.records["needle"][0]
    answers = [f"a{mark}{opening}=1+1;" for mark in ",;\t| :\n\r" for opening in ("", '"', " ")]
    answers += ["a;+SUM(1)", "a\t-SUM(1)", "a\n@SUM(1)"]
    record["outcomes"] = {str(n): {"output": answer} for n, answer in enumerate(answers)}
    summary.records = {"needle": [record]}
    text = io.StringIO(examples_csv(summary).decode("utf-8-sig"), newline="")
    cells = [cell.strip() for row in csv.reader(text, delimiter=separator) for cell in row]
    assert [cell for cell in cells if cell.startswith(("=1", "+S", "-S", "@S"))] == []


def test_answers_cut_short_are_shown_and_support_no_advice(run):
    summary = Summary(run, "full", 5)
    for records in summary.records.values():
        for record in records:
            record["outcomes"]["knorm@16"]["cut_short"] = True
    findings = " ".join(tables.findings(summary))
    assert "full cache is knorm@32" in findings
    assert "length: 400 of 2,400" in findings
    header, rows = tables.score_tables(summary)[-1][1:]
    assert [row[header.index("Cut short")] for row in rows] == ["", "", "400", "", "", ""]
    results = csv.DictReader(results_csv(summary).decode("utf-8-sig").splitlines())
    assert list(results)[2]["cut_short"] == "200"


def test_the_runs_page(run, visit):
    page = visit(run.path / "report.html")
    assert page.locator("script").count() == 0
    row = page.locator("#scores table").first.locator("tr", has_text="knorm@8")
    assert row.locator("td").nth(3).inner_text().startswith("-50.0 (")
    assert page.locator("figcaption").all_inner_texts() == [
        *("Score against budget", "KL against budget", "Score against tau", "KL against tau"),
        *("Cache and prefill FLOPs against prompt length", "Needles found: needle"),
    ]
    changed = page.locator("#changes details", has_text="knorm@16: 6 changed")
    changed.locator("summary").click()
    assert changed.locator("td").nth(4).inner_text() == HOSTILE


@pytest.mark.parametrize("base", ["snapkv(window=4)", "global:snapkv(window=4)"])
def test_the_explanation_shades_what_is_really_kept(
    command, saved_model, model, tokenizer, visit, base
):
    text = f"{TEXT} {HOSTILE}"
    Path("text.txt").write_text(text)
    policy = f"graphkv(neighbours=4,coefficient=1):{base}"
    options = ["--policy", policy, "--budget=30", "--selector=surprisal", "-o", "page.html"]
    status, _, err = command("explain", "text.txt", QUESTION, "--model", saved_model, *options)
    assert status == 0, err
    page, ids = visit("page.html"), templated(tokenizer, f"{text}\n\n{QUESTION}")
    assert page.locator("#text").text_content() == tokenizer.decode(ids[0]).rstrip()
    assert page.locator("img").count() == 2

    def kept(name):
        with kvsift.sift(model, name, budget=30) as cache:
            model(ids, **using(cache))
        return set(cache.kept_positions(1)[0].tolist()) - {-1, ids.shape[1] - 1}

    def shaded(view, colour):
        page.select_option("#view", view)
        styles = page.locator("#text span").evaluate_all("all => all.map(s => s.style.background)")
        return {at for at, style in enumerate(styles) if style.startswith(f"rgba({colour},")}

    page.select_option("#layer", "2")
    page.select_option("#head", "1")
    assert shaded("kept", 9) == kept(policy)
    assert shaded("swapped", 9) == kept(policy) - kept(base) != set()
    assert shaded("swapped", 219) == kept(base) - kept(policy)
    picks = tokenizer.decode(ids[0, sorted(shaded("repeated", 9))])
    rewritten = kvsift.rewrite(
        model, tokenizer, f"{text}\n\n{QUESTION}", "partrep(selector=surprisal)"
    )
    assert "".join(rewritten.partition("key tokens:")[2].split()) == "".join(picks.split())


def test_a_late_cut_is_not_shown_as_graphkvs_doing(command, saved_model, visit):
    Path("text.txt").write_text(TEXT * 2)
    options = "--policy=graphkv(signal=none):auto", "--budget=48", "--selector=surprisal"
    assert command("explain", "text.txt", QUESTION, "--model", saved_model, *options)[0] == 0
    page = visit("kept.html")
    page.select_option("#view", "swapped")
    styles = page.locator("#text span").evaluate_all("all => all.map(s => s.style.background)")
    assert all(style.endswith(", 0)") for style in filter(None, styles))


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--layer=9", "no layer 9"),
        ("--head=3", "KV heads are 1 to 2"),
        ("--policy=full", "nothing to explain"),
        ("--repeat=full", "Only partrep"),
        ("--output=text.txt", "the file to explain"),
    ],
)
def test_explain_refuses_before_the_weights_load(command, saved_model, option, message):
    Path("text.txt").write_text(TEXT)
    assert message in command("explain", "text.txt", "Who?", "--model", saved_model, option)[2]


def test_the_explanation_of_a_saved_document_opens_with_both_answers(
    command, saved_model, model, tokenizer, visit
):
    Path("text.html").write_text(f"<p>{TEXT.strip()}")
    command("compress", "text.html", "--model", saved_model, "--budget=40")
    options = "--selector=surprisal", "--max-new-tokens=6"
    assert command("explain", "text.kvsift", QUESTION, *options)[0] == 0
    page = visit("kept.html")
    answers = [
        kvsift.Document.load("text.kvsift", model, tokenizer).ask(QUESTION, max_new_tokens=6),
        kvsift.Reader(model, tokenizer, "full").ask(TEXT.strip(), QUESTION, max_new_tokens=6),
    ]
    shown = page.locator("#answers p").all_text_contents()
    assert [re.sub(r"\W", "", own) for own in shown] == [
        re.sub(r"\W", "", own.text) for own in answers
    ]
    assert page.locator("#scale").inner_text() == "0%100% of heads"
    assert not page.locator("img").first.is_visible()
