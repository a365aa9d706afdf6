"""Named tasks: each example holds its answer, fits its length, and follows its seed."""

import dataclasses
import json
import re
import zipfile
from collections import Counter

import pyarrow.parquet
import pytest

from kvsift import KvsiftError
from kvsift.evaluate import metrics
from kvsift.evaluate.presets import PRESETS
from kvsift.evaluate.repeaters import gate_names
from kvsift.evaluate.settings import sweep
from kvsift.evaluate.sweep import Conditions, sweep_example
from kvsift.evaluate.tasks import catalogue, longbench, ruler
from kvsift.evaluate.tasks.haystack import english
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.text.prompts import Prompts
from kvsift.workers.local import Loaded
from support.evaluating import tasks_of, write_lines
from support.models import byte_tokenizer
from support.scripted import scripted

OPTIONS = ["red", "green", "blue", "grey"]
LABELLED = {"choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "3"}
EXAMS = {
    "arc-challenge": {"question": "Sky?"} | LABELLED,
    "arc-easy": {"question": "Sky?"} | LABELLED,
    "openbookqa": {"question_stem": "Sky?"} | LABELLED,
    "sciq": {"question": "Sky?", "correct_answer": "blue"}
    | {f"distractor{n}": wrong for n, wrong in enumerate(["red", "green", "grey"], 1)},
    "mmlu": {"question": "Sky?", "choices": OPTIONS, "answer": 2},
    "mmlu-pro": {"question": "Sky?", "options": OPTIONS, "answer_index": 2},
    "medqa": {
        "question": "Sky?",
        "options": dict(zip("ABCD", OPTIONS, strict=True)),
        "answer_idx": "C",
    },
}
LONG = {"input": "Who?", "context": "a" * 400 + "MIDDLE" + "z" * 400, "answers": ["b"]}
PROMPTS = {
    "qasper": "Read {braces}: {context}\nQ: {input}\nA:",
    "trec": "{context}\n{input}\nType:",
}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(f"Line {n} is here." for n in range(900)))
    passages = [f"Passage {n} says that the code is c{n}x." for n in range(200)]
    squad = [
        {"context": text, "question": f"Code {n}?", "answers": {"text": [f"c{n}x"] * (n % 2)}}
        for n, text in enumerate(passages)
    ]
    hotpot = [
        {"context": {"title": ["T"], "sentences": [[text]]}, "question": "?", "answer": f"c{n}x"}
        for n, text in enumerate(passages)
    ]
    write_lines(tmp_path / "qa/squad.jsonl", squad)
    write_lines(tmp_path / "qa/hotpotqa.jsonl", hotpot)
    for name in ("qasper", "trec", "hotpotqa"):
        write_lines(tmp_path / f"longbench/{name}.jsonl", [LONG | {"all_classes": ["b", "c"]}])
    (tmp_path / "longbench/prompts.json").write_text(json.dumps(PROMPTS))
    return tmp_path


def prompt_of(example, tokenizer):
    turn = example.turn(Prompts(tokenizer))
    return turn.encode(turn.text)


@pytest.mark.parametrize("name", ruler.TASKS)
def test_ruler(name, tokenizer, data):
    def examples(length, **more):
        return tasks_of(tokenizer, f"ruler/{name}(length={length})", data=data, **more).popitem()[1]

    three = examples(3000, samples=3)
    assert examples(3000, samples=2) == three[:2] != examples(3000, samples=2, seed=1)
    assert len({example.answers for example in three}) == 3
    for length, example in [*((3000, e) for e in three), (7000, *examples(7000, samples=1))]:
        assert length - 110 < len(prompt_of(example, tokenizer)) + example.max_new_tokens <= length
        assert all(a in example.context and a not in example.question for a in example.answers)
        text = example.context.rpartition("\n\n")[2]
        if name.startswith("niah"):
            pairs = re.findall(r"for (\S+) is: (\S+)\.", example.context)
            queried = re.findall(r"[\w-]+-[\w-]+", example.question)
            assert sorted(v for k, v in pairs if k in queried) == sorted(example.answers)
            assert (len(pairs) > 1) == ("multi" in name)
        elif name == "vt":
            steps = re.findall(r"VAR (\w{5}) = (?:VAR )?(\w+)", example.context)
            value = re.search(r"\d+", example.question)[0]
            assert steps == list(zip(example.answers, (value, *example.answers), strict=False))
        elif name in ("cwe", "fwe"):
            counts = Counter(re.findall(r"(?<=\d\. )\w+" if name == "cwe" else r"\b\w{6}\b", text))
            least = min(counts.pop(answer) for answer in example.answers)
            assert least > max(counts.values())


def test_a_word_list_can_outgrow_the_dictionary(tokenizer):
    (example,) = tasks_of(tokenizer, "ruler/cwe(length=500000)", samples=1).popitem()[1]
    counts = Counter(re.findall(r"(?<=\d\. )\w+", example.context.rpartition("\n\n")[2]))
    assert len(counts) > len(english("noun")) + len(english("verb")) + len(english("adjective"))
    assert {word for word, _ in counts.most_common(10)} == set(example.answers)


def test_needles_cover_the_grid_at_their_depths(tokenizer, data):
    examples = tasks_of(tokenizer, "needle(lengths=2,depths=3)", data=data, context=4000).popitem()[
        1
    ]
    cells = sorted((e.facets["length"], e.facets["depth"]) for e in examples)
    assert cells == [(length, depth) for length in (2000, 4000) for depth in (0, 50, 100)]
    for example in examples:
        depth = example.context.index(example.answers[0]) / len(example.context)
        assert depth == pytest.approx(example.facets["depth"] / 100, abs=0.08)
        assert 0 <= example.facets["length"] - len(prompt_of(example, tokenizer)) < 50
        assert re.search(r"[.\n] ?One special", example.context)


def test_a_sentence_needle_earns_credit_for_each_of_its_words(tokenizer, data):
    (examples,) = tasks_of(tokenizer, "needle(kind=sentence)", data=data, context=4000).values()
    assert len({example.answers for example in examples}) == 20
    for example in examples:
        (answer,), words = example.answers, len(set(example.answers[0].split()))
        depth = example.context.index(f"{example.prefix} {answer}.") / len(example.context)
        assert depth == pytest.approx(example.facets["depth"] / 100, abs=0.25)
        assert metrics.score(f" {answer.upper()}, I think.", example) == 1
        assert metrics.score(answer.split()[-1] + " zebra", example) == 1 / words


def test_names(tokenizer):
    index, middle = tasks_of(tokenizer, "name-index,middle-match", samples=30).values()
    for example in index:
        names = example.context.splitlines()[1].split(", ")
        assert (len(set(names)), (names[24],)) == (50, example.answers)
    for example in middle:
        names = example.context.splitlines()[1].split(", ")
        pair = set(re.search(r"between (.*) and (.*)\?", example.question).groups())
        between = {names[n + 1] for n in range(38) if {names[n], names[n + 2]} == pair}
        assert (len(names), tuple(between)) == (40, example.answers)
        assert len(set(names)) <= 10


@pytest.mark.parametrize("name", EXAMS)
def test_multiple_choice(name, tokenizer, tmp_path):
    write_lines(tmp_path / f"{name.replace('-', '_')}.jsonl", [EXAMS[name]])
    both = f"{name},{name}(by=text,first=options)"
    (letter,), (text,) = tasks_of(tokenizer, both, data=tmp_path).values()
    assert f"{letter.answers[0]}. blue" in letter.question
    assert (letter.choices, sorted(text.choices)) == (tuple("ABCD"), sorted(OPTIONS))
    assert text.answers == ("blue",)
    assert "Sky?" in letter.context
    assert "Sky?" in text.question
    assert tokenizer.decode(prompt_of(text, tokenizer)).endswith("assistant\nAnswer:")
    untemplated = byte_tokenizer(None)
    assert untemplated.decode(prompt_of(text, untemplated)).endswith("option.\nAnswer:")


def test_a_copy_of_a_hub_repository_and_the_hub_itself(tokenizer, tmp_path, monkeypatch):
    rows = [{"question": f"{n}?", "answer": f"So 1.\n#### {n},000"} for n in range(20)]
    (tmp_path / "gsm8k/main").mkdir(parents=True)
    for split, split_rows in {"test": rows, "train": rows[:1]}.items():
        table = pyarrow.Table.from_pylist(split_rows)
        pyarrow.parquet.write_table(table, tmp_path / f"gsm8k/main/{split}-00000-of-00001.parquet")
    local = tasks_of(tokenizer, "gsm8k", data=tmp_path, samples=5)["gsm8k"]
    assert all(e.answers == (f"{e.context.strip()[:-1]},000",) for e in local)
    assert [e.answers[0] for e in local] != [f"{n},000" for n in range(5)]
    hub = {("openai/gsm8k", "main", "test"): rows}
    monkeypatch.setattr("datasets.load_dataset", lambda *name, split, **_: hub[*name, split])
    assert [e.digest for e in tasks_of(tokenizer, "gsm8k")["gsm8k"][:5]] == [
        e.digest for e in local
    ]


def test_longbench_prompts_and_truncation(tokenizer, data):
    names = "longbench/qasper,longbench/trec,longbench/qasper(length=100)"
    (whole,), (trec,), (cut,) = tasks_of(tokenizer, names, data=data).values()
    prompt = f"Read {{braces}}: {LONG['context']}\nQ: Who?\nA:"
    assert (whole.context + whole.question, whole.max_new_tokens) == (prompt, 128)
    assert (cut.context + cut.question, cut.question) == (
        prompt[:50] + prompt[-50:],
        whole.question,
    )
    assert tokenizer.decode(prompt_of(trec, tokenizer)) == f"{LONG['context']}\nWho?\nType:"
    assert (trec.prefix, trec.classes) == ("\nType:", ("b", "c"))
    (fitted,) = tasks_of(tokenizer, "longbench/qasper", data=data, context=500).popitem()[1]
    assert 350 < len(prompt_of(fitted, tokenizer)) <= 500 - 128


@pytest.mark.parametrize("first", ["Hello.", "Ċ", "<|end|>"])
def test_samsum_stops_at_a_newline_but_not_at_once(data, first):
    write_lines(data / "longbench/samsum.jsonl", [LONG])
    (data / "longbench/prompts.json").write_text(json.dumps({"samsum": "{context}{input}\n1"}))
    model, tokenizer = scripted([["1", "Hello."], ["Hello.", "Ċ", "More."]])  # Ċ is a newline.
    cue, likeliest = tokenizer.convert_tokens_to_ids(["1", first])
    model.lm_head.weight[likeliest] += 20 * model.get_input_embeddings().weight[cue]
    (example,) = tasks_of(tokenizer, "longbench/samsum", data=data)["longbench/samsum"]
    found = sweep_example(
        Loaded(TransformersModel(model, Prompts(tokenizer))), Conditions(), example, []
    )["full"]
    assert (found["output"], found["new_tokens"], found["cut_short"]) == ("Hello.", 2, False)
    # The digest differs, so a stored run without this stop cannot be resumed.
    assert example.digest != dataclasses.replace(example, stops_at_newline=False).digest


def test_longbench_from_the_hub(tokenizer, data, monkeypatch):
    with zipfile.ZipFile(data / "data.zip", "w") as archive:
        archive.write(data / "longbench/qasper.jsonl", "data/qasper.jsonl")
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file, **__: data / file)
    monkeypatch.setattr(longbench, "PROMPTS_URL", (data / "missing").as_uri())
    with pytest.raises(KvsiftError, match="Put that file in the --data folder"):
        tasks_of(tokenizer, "longbench/qasper")
    (local,) = tasks_of(tokenizer, "longbench/qasper", data=data)["longbench/qasper"]
    for address in ("longbench/prompts.json", "fetched only once"):
        monkeypatch.setattr(longbench, "PROMPTS_URL", (data / address).as_uri())
        assert tasks_of(tokenizer, "longbench/qasper")["longbench/qasper"][0].digest == local.digest


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("neddle", "Did you mean 'needle'"),
        ("qasper", "Did you mean 'longbench/qasper'"),
        ("ruler/vtt", "Did you mean 'ruler/vt'"),
        ("needle(lenght=5)", "Did you mean 'length'"),
        ("needle(length=9000)", "past the model's context"),
        ("ruler/vt(length=100)", "needs a length of at least"),
        ("ruler/qa_1(length=8000)", "too few passages"),
        ("mmlu(by=number)", "Choose from: letter, text"),
        ("sciq", "holds no sciq.jsonl"),
        ("mmlu", r"mmlu.jsonl, line 2 is malformed: its answer, 4, is not"),
        ("medqa", r"medqa.jsonl, line 2 has no 'options'"),
        ("longbench/hotpotqa", "does not hold LongBench's prompt for hotpotqa"),
        ("name-index(names=5)", "at least 25"),
        ("mine.csv", "no such file"),
    ],
)
def test_a_bad_task_is_named(name, message, tokenizer, data):
    write_lines(data / "mmlu.jsonl", [EXAMS["mmlu"], EXAMS["mmlu"] | {"answer": 4}])
    write_lines(data / "medqa.jsonl", [EXAMS["medqa"], {"question": "?"}])
    write_lines(
        data / "qa/squad.jsonl", [{"context": "a", "question": "b", "answers": {"text": []}}]
    )
    with pytest.raises(KvsiftError, match=message):
        tasks_of(tokenizer, name, data=data, context=8192)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("small", [False, True])
def test_a_preset_names_real_tasks_settings_and_its_own_gates(name, small):
    preset = PRESETS[name].small_form() if small else PRESETS[name]
    settings = sweep([preset.policy], [preset.budget], [preset.repeat])
    assert len(settings) > 2
    assert set(catalogue.named([preset.tasks]).values()) == {None}
    found = [preset.gates.keys() & set(names) for s in settings if (names := gate_names(s))]
    assert all(found)
    assert set().union(*found) == set(preset.gates)
