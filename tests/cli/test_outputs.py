"""A command replaces only its own earlier output, or what the user told it to."""

import shutil
from pathlib import Path

import pytest

from kvsift.reader.saved import Saved

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def run(command, saved_model):
    Path("a.txt").write_text("The spare key is under the blue pot. " * 3)
    Path("a.md").write_text("Another text altogether.")
    return lambda *arguments: command(*arguments, "--model", saved_model, "--device=cpu")


def test_compress_replaces_the_document_of_other_files_only_when_it_is_named(run):
    saved = Path("a.kvsift")
    assert run("compress", "a.txt", "--budget=64")[0] == 0
    before = saved.read_bytes()
    for files in (["a.md"], ["a.txt", "a.md"]):
        status, _, said = run("compress", *files)
        assert (status, saved.read_bytes()) == (1, before)
        assert "a.kvsift exists, and was made from a.txt" in said
    Path("a.txt").write_text("An edited text.")
    assert run("compress", "./a.txt")[0] == 0
    assert Saved(saved).text == "An edited text."
    assert run("compress", "a.md", "-o", saved)[0] == 0
    assert Saved(saved).sources == ["a.md"]


def test_a_document_that_names_no_files_is_known_by_its_text(run):
    shutil.copy(FORMATS / "document-2.kvsift", "a.kvsift")
    assert "made from another text" in run("compress", "a.txt")[2]
    Path("a.txt").write_text(Saved(Path("a.kvsift")).text, "utf-8")
    assert run("compress", "a.txt")[0] == 0


def test_the_current_folder_is_saved_under_its_name(run, monkeypatch):
    Path("notes").mkdir()
    shutil.copy("a.txt", "notes")
    monkeypatch.chdir("notes")
    assert run("compress", ".")[0] == 0
    assert Saved(Path("../notes.kvsift")).sources == ["notes"]


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    "arguments",
    [("a.txt", "Who?", "-o", "a.md"), (".", "Who?", "-o", "a.md"), ("a.txt", "Who?")],
)
def test_explain_refuses_to_replace_another_file(run, arguments):
    Path("kept.html").write_text("<title>My page</title>Mine.")
    status, _, said = run("explain", *arguments)
    assert (status, "exists and is not a page that explain wrote" in said) == (1, True), said


def test_explain_evicts_unasked_and_replaces_its_own_page_unless_that_is_the_input(run):
    for question in ("Who?", "Where?"):
        assert run("explain", "a.txt", question, "--max-new-tokens=1")[0] == 0
    page = Path("kept.html").read_text()
    assert "Where?" in page
    assert "with auto at a budget of 512" in page
    assert "the file to explain" in run("explain", "./kept.html", "Who?")[2]
