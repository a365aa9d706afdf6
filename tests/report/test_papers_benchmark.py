"""The manual's tables, and GraphKV's default, follow from the recorded experiments."""

from pathlib import Path

import pytest

from benchmarks.papers import report
from benchmarks.papers.experiments import CHOSEN, EXPERIMENTS, READINGS, graphkv
from benchmarks.papers.figures import RESULTS, Figures, gather
from kvsift.eviction.names import parse_policy
from support.evaluating import records


def test_the_manual_shows_every_experiment_at_its_full_size():
    recorded = {name: Figures(RESULTS / f"{name}.csv") for name in EXPERIMENTS}
    for name, experiment in EXPERIMENTS.items():
        assert recorded[name].examples == experiment.examples, name
    page = (Path(__file__).parents[2] / "docs" / "papers.md").read_text()
    for table in report.tables(recorded):
        assert table in page


def test_the_default_is_the_reading_that_the_rule_chooses():
    assert report.choice(Figures(RESULTS / "graphkv-choice.csv")) == CHOSEN
    assert parse_policy(f"graphkv({CHOSEN}):snapkv") == parse_policy("graphkv:snapkv")


@pytest.mark.parametrize(("overwriting", "chosen"), [(79, 1), (60, 3)])
def test_the_rule_prefers_a_reading_of_the_papers_only_in_a_tie(overwriting, chosen, tmp_path):
    readings = list(READINGS.values())
    rows = [
        f'task,{example},"{graphkv("snapkv", reading)}@128",{int(example < right)}'
        for reading, right in zip(readings, (10, overwriting, 70, 80), strict=True)
        for example in range(100)
    ]
    (tmp_path / "choice.csv").write_text("\n".join(["task,example,setting,score", *rows]))
    assert report.choice(Figures(tmp_path / "choice.csv")) == readings[chosen]


def test_a_runs_figures_are_kept_without_its_text(evaluate, monkeypatch):
    monkeypatch.setattr("kvsift.report.run_page.run_plots", lambda _: {})
    evaluate("--policy=knorm", "--budget=20")
    gather(Path("run"), path := Path("figures.csv"))
    mean = sum(record["outcomes"]["knorm@20"]["kl"] for record in records()) / 4
    assert Figures(path).gap("knorm@20", "full", "kl").value == pytest.approx(mean, abs=1e-5)
    assert "What is" not in path.read_text()
