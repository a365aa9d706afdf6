"""Comparisons with a base, and the tables and plots that a paper would take."""

import csv
import re
import shutil

import pytest
from scipy import stats

from kvsift.evaluate.folder import RunFolder
from kvsift.report import tables
from kvsift.report.intervals import Estimate
from kvsift.report.print_tables import Column, PrintTable
from kvsift.report.run_page import write_report
from kvsift.report.short_names import short_settings, short_tasks
from kvsift.report.summary import Summary

EXAMPLES = 60
# Each policy's right answers of a task's examples, and what it adds to an example's KL.
POLICIES = {
    "snapkv": (30, 0.2),
    "graphkv(neighbours=8):snapkv": (50, 0.1),
    "knorm": (10, 0.5),
    "mine:spread:knorm": (10, 0.6),
    "graphkv(neighbours=8):h2o": (20, 0.3),
}


def kl_of(example, added):
    return example + added * (1 + example % 3)


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    folder, tasks = RunFolder(tmp_path_factory.mktemp("run")), ("needle", "longbench/my_task")
    settings = {f"{policy}@128": {"policy": policy, "budget": "128"} for policy in POLICIES}
    folder.save_manifest(
        {
            "model": dict.fromkeys(("revision", "adapter", "quantize", "dtype")) | {"name": "M"},
            "conditions": {"question": "in-view", "num_beams": 1, "seed": 0},
            "tasks": {task: list(map(str, range(EXAMPLES))) for task in tasks},
            "settings": {"full": {"policy": "full", "budget": None}} | settings,
            "versions": [],
        }
    )
    costs = dict.fromkeys(("prompt_tokens", "repeated_tokens", "cache_bytes"), 9)
    shared = costs | {"output": "", "top1": 1, "kept_tokens": 128, "prefill_flops": 2e9}
    for task in tasks:
        for n in range(EXAMPLES):
            outcomes = {"full": shared | {"score": 1, "kl": 0, "kept_tokens": 900}} | {
                f"{policy}@128": shared | {"score": float(n < right), "kl": kl_of(n, added)}
                for policy, (right, added) in POLICIES.items()
            }
            facets = {"length": 10 + n % 2, "depth": n % 3} if task == "needle" else {}
            record = {"task": task, "example": n, "question": "", "answers": [], "facets": facets}
            folder.save_record(task, n, record | {"outcomes": outcomes})
    write_report(summary := Summary(folder, "full", 2))
    return summary


def printed(summary, name):
    return (summary.path / "for-print" / name).read_text("utf-8-sig").splitlines()


def test_each_refinement_is_compared_with_its_own_base(summary):
    assert [row[:2] for row in tables.refinement_table(summary).rows] == [
        ["graphkv(neighbours=8):snapkv@128", "snapkv@128"],
        ["mine:spread:knorm@128", "knorm@128"],
    ]
    assert [finding for finding in tables.findings(summary) if "its base" in finding] == [
        "Better than its base: graphkv(neighbours=8):snapkv@128.",
        "Too close to tell from its base: mine:spread:knorm@128.",
        "By KL, further from the full cache than its base: mine:spread:knorm@128.",
        "By KL, nearer to the full cache than its base: graphkv(neighbours=8):snapkv@128.",
    ]
    assert "Each refinement against" in (summary.path / "report.html").read_text()


def test_a_difference_that_the_tables_show_as_zero_gets_no_verdict(summary, tmp_path):
    shutil.copytree(summary.path, tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    for record in Summary(folder, "full", 2).all_records:
        outcomes = record["outcomes"]
        outcomes["mine:spread:knorm@128"]["kl"] = outcomes["knorm@128"]["kl"] + 1e-4
        folder.save_record(record["task"], record["example"], record)
    findings = tables.findings(Summary(folder, "full", 2))
    assert "By KL, too close to tell from its base: mine:spread:knorm@128." in findings


def test_the_interval_of_a_difference_in_kl_is_paired(summary):
    refined, base = ([kl_of(n, added) for n in range(EXAMPLES)] for added in (0.1, 0.2))
    expected = (-0.2, *stats.ttest_rel(refined, base).confidence_interval())
    assert summary.tables["needle"][2].base_kl_difference == pytest.approx(expected)
    against_snapkv = Summary(RunFolder(summary.path), "snapkv@128", 2)
    assert against_snapkv.tables["needle"][2].kl_difference == pytest.approx(expected)


def test_the_three_formats_hold_the_same_table(summary):
    markdown, latex = printed(summary, "score.md"), printed(summary, "score.tex")
    assert markdown[0].startswith(r"| Setting | needle | my\_task | Mean | Against full |")
    assert markdown[4].startswith("| graphkv:snapkv | 83.3 | 83.3 | 83.3 | \u221216.7 (")
    assert "with budget 128; graphkv(neighbours=8). M" in markdown[-1]
    assert latex[8].startswith("graphkv:snapkv & 83.3 & 83.3 & 83.3 & $-$16.7 (")
    row = list(csv.DictReader(printed(summary, "score.csv")))[2]
    assert (row["Setting"], row["Prefill GFLOPs"]) == ("graphkv:snapkv", "2.0")
    low, gap, high = (float(row[f"Against its base{end}"]) for end in (", low", "", ", high"))
    assert (gap, 0 < low < gap < high) == (pytest.approx(100 / 3), True)
    assert "| \u22120.200 (" in printed(summary, "kl.md")[4]


def test_a_name_stays_text_in_each_format():
    name = "=a|b_c & 5% <i>$x^2$ \\input{f}\n[1]"
    table = PrintTable(name, [name], [Column(name, [Estimate(-1, -2, 0)], "+.0f")])
    assert table.markdown().decode().splitlines()[2] == (
        r"| =a\|b\_c \& 5% \<i\>\$x^2\$ \\input{f} \[1\] |" + " \u22121 (\u22122 to +0) |"
    )
    latex = table.latex().decode().splitlines()
    assert latex[2] == r"\begin{tabular}{lr}"
    assert latex[6] == (
        r"=a\textbar{}b\_c \& 5\% \textless{}i\textgreater{}\$x\textasciicircum{}2\$ "
        r"\textbackslash{}input\{f\} {[}1{]} & $-$1 ($-$2 to +0) \\"
    )
    header, row = csv.reader(table.csv().decode("utf-8-sig").splitlines(keepends=True))
    assert header[1] == row[0] == f"'{name}"


def test_each_plot_is_a_file_and_each_needle_map_has_its_mean(summary):
    folder = summary.path / "for-print"
    names = {"cache-and-prefill-flops-against-prompt-length", "needles-found-needle"}
    assert {p.stem for p in folder.glob("*.svg")} == {p.stem for p in folder.glob("*.pdf")} == names
    assert (folder / "needles-found-needle.pdf").read_bytes().startswith(b"%PDF")
    texts = re.findall(r"<!-- (.*?) -->", (folder / "needles-found-needle.svg").read_text())
    assert texts[texts.index("graphkv:snapkv") + 1] == "mean 83.3"


@pytest.mark.parametrize(
    ("labels", "names", "shared"),
    [
        ("full snapkv@64 h2o@64", "full snapkv h2o", ["budget 64"]),
        ("full h2o@64 h2o@25%", "full h2o@64 h2o@25%", []),
        ("none repeat:full repeat:partrep(tau=0.1)", "none full partrep(tau=0.1)", []),
        (
            "none repeat:partrep(gate=g,tau=0.1) repeat:partrep(gate=g,tau=0.3)",
            "none partrep(tau=0.1) partrep(tau=0.3)",
            ["partrep(gate=g)"],
        ),
        ("h2o(window=4)@8 h2o@8", "h2o(window=4) h2o", ["budget 8"]),
        (
            "graphkv(rounds=…):h2o@8 graphkv(rounds=…):cake@8",
            "graphkv:h2o graphkv:cake",
            ["budget 8"],
        ),
        ("none repeat:partrep@M repeat:full", "none partrep@M full", []),
    ],
)
def test_short_names_leave_out_only_what_all_share(labels, names, shared):
    short = short_settings(labels.split())
    assert (list(short.names.values()), short.shared) == (names.split(), shared)


def test_short_task_names_stay_distinct():
    tasks = ["longbench/qasper(length=9)", "ruler/vt(length=9)"]
    assert short_tasks(tasks) == (dict(zip(tasks, ["qasper", "vt"], strict=True)), ["length=9"])
    assert short_tasks(["needle(depths=2)", "sciq"]).shared == ["needle(depths=2)"]
    assert list(short_tasks(["longbench/a", "ruler/a"]).names.values()) == [
        "longbench/a",
        "ruler/a",
    ]
