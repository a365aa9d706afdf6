"""The manual's examples run."""

import re
import shutil
from pathlib import Path

import pytest

import kvsift
from kvsift.models.attention_hook import CACHE_ARGUMENT
from support.models import tokens, using

ROOT = Path(__file__).parents[1]


def run_examples(page, **names):
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        code = re.sub(r'name = ".*"', "name = saved_model", code)
        exec(code.replace("cache=", f"{CACHE_ARGUMENT}="), names)
    return names


def test_the_library_pages_and_the_readme(long_model, monkeypatch, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names = run_examples("docs/library.md", saved_model=long_model)
    assert names["document"].stats().kept_tokens == names["handbook"].stats().kept_tokens == (256,)
    assert len(names["chat"].messages) == 5
    assert run_examples("README.md", **names)["answer"].kept_tokens == 512
    assert run_examples("docs/memory.md", **names)["answer"].kept_tokens == 256 - 28
    assert run_examples("docs/documents.md", **names)["loaded"].stats().kept_tokens == (256,)
    stored = run_examples("docs/store.md", **names)
    assert stored["first"].check.passes > 0
    assert stored["second"].recalled_tokens > 1000
    with pytest.warns(UserWarning, match="No gate"):
        names = run_examples("docs/repetition.md", **names)
    assert names["answer"].repeated_tokens > 0
    assert names["prompt"].startswith(names["text"].strip())


def test_the_scorers_and_the_selector_on_their_page(model, tokenizer):
    names = run_examples("docs/own-scorer.md")
    for policy in (names["value_norm"], kvsift.GraphKV(names["Peak"]()), names["refined"]):
        with kvsift.sift(model, policy, budget=40) as cache:
            model(tokens(50), **using(cache))
        assert cache.stats().kept_tokens == (40,)
    assert "key tokens" in kvsift.rewrite(model, tokenizer, "Where is it?", names["method"])


def test_every_exported_name_loads_and_is_documented():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    for name in kvsift.__all__:
        assert getattr(kvsift, name).__name__ == name
        assert re.search(rf"`(kvsift\.)?{name}\b", manual), name


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
