"""The commands' `--store` and `--check`, and `kvsift store`."""

import json
from pathlib import Path

import pytest

from support.storing import TEXT, entries

SHORT = "--max-new-tokens=12"


@pytest.fixture
def run(with_model):
    Path("doc.txt").write_text(TEXT)
    return with_model


def asked(run, *arguments):
    status, out, err = run("ask", *arguments, SHORT, "--json")
    assert status == 0, err
    return list(map(json.loads, out.splitlines()))


def test_several_questions_read_the_text_once_and_leave_nothing(run):
    first, second = asked(run, "doc.txt", "Who?", "Why?", "--budget=48")
    (alone,) = asked(run, "doc.txt", "Why?", "--budget=48")
    assert [answer["recalled_tokens"] for answer in (first, second, alone)] == [0, 512, 0]
    assert (second["answer"], second["check"]) == (alone["answer"], None)
    assert not [path for path in Path().rglob("*") if path.suffix in (".kv", ".draft")]
    off = asked(run, "doc.txt", "Who?", "Why?", "--budget=48", "--store-limit=0")
    assert (off[1]["recalled_tokens"], off[1]["answer"]) == (0, alone["answer"])


def test_a_store_lasts_and_one_command_shows_and_clears_it(run, command):
    asked(run, "doc.txt", "Who?", "--store=kept")
    assert "Recalled 512 tokens" in run("ask", "doc.txt", "Why?", SHORT, "--store=kept")[2]
    Path("kept/segments/notes.txt").write_text("Not kvsift's.")
    assert command("store", "kept")[1].startswith("kept holds 2 files (192.1 KiB).")
    assert command("store", "kept", "--clear")[1] == "Removed 2 files (192.1 KiB) from kept.\n"
    assert [path.name for path in entries(Path("kept"))] == ["notes.txt"]
    assert command("store", "elsewhere") == (1, "", "error: There is no store in elsewhere.\n")


def test_a_check_is_in_the_json_and_on_standard_error(run):
    (full,), options = asked(run, "doc.txt", "Who?"), ("doc.txt", "Who?", "--budget=36")
    (report,), (exact,) = (asked(run, *options, f"--check={c}") for c in ("report", "exact"))
    assert report["answer"] != full["answer"] == exact["answer"]
    assert (report["check"]["same"], exact["check"]["same"]) == (False, True)
    said = run("ask", *options, SHORT, "--check=report")[2]
    assert f"After {report['check']['position']} tokens it writes" in said


def test_a_document_compressed_with_no_budget_is_asked_at_any(run):
    assert run("compress", "doc.txt")[0] == 0
    for budget in "--budget=48", "--budget=25%":
        (saved,), (fresh,) = (asked(run, f, "Who?", budget) for f in ("doc.kvsift", "doc.txt"))
        assert (saved["answer"], saved["kept_tokens"]) == (fresh["answer"], fresh["kept_tokens"])
        assert saved["recalled_tokens"] == 512
    assert "takes no chunk" in run("ask", "doc.kvsift", "Who?", "--chunk=100")[2]


@pytest.mark.parametrize("flags", [["--budget=48"], []], ids=str)
def test_such_a_document_is_explained_as_its_text_is_and_from_the_store(run, monkeypatch, flags):
    explained = []

    def page(explanation, head, heading, question):
        explained.append((explanation.answer, heading))
        return b""

    monkeypatch.setattr("kvsift.report.explain_page.explain_page", page)
    assert run("compress", "doc.txt")[0] == 0
    for file in "doc.kvsift", "doc.txt":
        options = SHORT, "--selector=surprisal", f"--output={file}.html", *flags
        status, _, err = run("explain", file, "Who?", *options)
        assert status == 0, err
    (saved, saved_heading), (fresh, heading) = explained
    assert (saved.recalled_tokens, saved.token_ids) == (512, fresh.token_ids)
    assert saved_heading == heading
    assert "with auto at a budget" in heading


def test_a_chat_about_a_file_cuts_it_for_each_question(run):
    options = SHORT, "--budget=48", "--hold"
    status, out, err = run(
        "chat", "doc.txt", *options, "--check=report", said="Who?\n/reset\nWhy?\n"
    )
    assert status == 0, err
    assert out == "".join(run("ask", "doc.txt", q, *options)[1] for q in ("Who?", "Why?"))
    assert err.count("192.0 KiB on disk]") == err.count("Checked:") == 2


def test_a_check_is_never_given_chunks_that_the_user_did_not_ask_for(run, monkeypatch):
    monkeypatch.setattr("kvsift.cli.checks.free_bytes", lambda _: 1_500_000)
    for flags, has_chunks in ([], True), (["--check=report"], False), (["--store=kept"], False):
        status, _, err = run("ask", "doc.txt", "Who?", SHORT, "--budget=48", *flags)
        assert (status, "in chunks" in err) == (0, has_chunks), err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", "doc.txt", "Who?", "--check=yes"], "Choose from: report, exact"),
        (["ask", "doc.txt", "Who?", "--check=exact", "--chunk=99"], "With chunk"),
        (["ask", "doc.txt", "Who?", "--check=exact", "--num-beams=2"], "Beam search"),
        (["ask", "doc.txt", "Who?", "--store=doc.txt"], "Cannot make the folder"),
        (["ask", "doc.txt", "Who?", "--store-limit=5"], "--store-limit takes a size"),
        (["chat", "--check=report", "--renumber"], "With renumber"),
        (["serve", "--check-share=5"], "--check-share must be a number"),
        (["serve", "--check-share=0.1", "--chunk=99"], "With chunk"),
    ],
)
def test_bad_options_are_refused_before_the_weights_load(run, no_weights, arguments, message):
    status, _, err = run(*arguments)
    assert (status, message in err) == (1, True), err
