"""The real lm-evaluation-harness, on local tasks."""

import json
from functools import partialmethod
from pathlib import Path

import lm_eval
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from kvsift import Reader
from kvsift.harness import HarnessModel
from kvsift.repeat.layout import turn_within
from kvsift.text.prompts import Prompts
from support.oracle import every_cut, masked_logits

ROWS = [
    {
        "text": f"Pot {n} stands by the {place}, far from the boiler and its pellets.",
        "answer": n % 3,
    }
    for n, place in enumerate(["door", "long bench", "window", "tap in the corner"])
]
ASKING = {"doc_to_text": "{{text}}\nAnswer:"}
TASKS = {
    "choose": ASKING
    | {"output_type": "multiple_choice", "doc_to_choice": ["a", "b", "the tap"]}
    | {"doc_to_target": "answer", "metric_list": [{"metric": "acc"}]},
    "write": ASKING
    | {"output_type": "generate_until", "doc_to_target": "{{answer}}"}
    | {"generation_kwargs": {"until": ["e"], "max_gen_toks": 8}}
    | {"metric_list": [{"metric": "exact_match"}]},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    | {"metric_list": [{"metric": "bits_per_byte"}]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, saved_model, tokenizer):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    data = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | data | task))
    type(tokenizer).from_pretrained(saved_model, eos_token="<|end|>").save_pretrained(
        folder / "words"
    )
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def run(folder, saved_model):
    def run(kind, own="", **options):
        found = lm_eval.simple_evaluate(
            kind,
            f"pretrained={saved_model},tokenizer={folder / 'words'},max_length=200{own}",
            tasks=list(TASKS),
            task_manager=TaskManager(include_path=str(folder), include_defaults=False),
            device="cpu",
            batch_size=2,
            bootstrap_iters=0,
            **options,
        )
        replies = {t: [s["filtered_resps"] for s in own] for t, own in found["samples"].items()}
        chances = [pair[0] for row in replies["choose"] for pair in row]
        return torch.tensor(chances + [row[0] for row in replies["roll"]]), replies["write"], found

    return run


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "num_fewshot": 2}], ids=str)
def test_full_gives_the_hf_types_scores_and_a_tiny_budget_does_not(run, options):
    hf, written, theirs = run("hf", **options)
    full, same, ours = run("kvsift", ",policy=full", **options)
    torch.testing.assert_close(full, hf, atol=1e-3, rtol=1e-5)
    assert same == written
    for task in TASKS:
        metric = TASKS[task]["metric_list"][0]["metric"] + ",none"
        assert ours["results"][task][metric] == pytest.approx(theirs["results"][task][metric], 1e-4)
    small, other, _ = run("kvsift", ",policy=snapkv(window=2),budget=4", **options)
    assert ((small - hf)[: 3 * len(ROWS)].abs() > 1e-3).all()
    assert other != written


def asking(kind, *arguments):
    return [Instance(kind, {}, arguments, 0)]


@pytest.fixture
def words(folder, tokenizer):
    return type(tokenizer).from_pretrained(folder / "words")


@pytest.mark.parametrize(
    "saved", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_with_no_budget_it_writes_as_the_hf_type_however_the_model_was_saved(model, words, saved):
    model.generation_config.update(**saved)
    prompt = " ".join(row["text"] for row in ROWS * 3)
    request = asking("generate_until", prompt, {"until": [], "max_gen_toks": 40})
    expected = HFLM(model, tokenizer=words).generate_until(request)
    assert HarnessModel(model, tokenizer=words).generate_until(request) == expected
    assert HarnessModel(model, tokenizer=words, budget=512).generate_until(request) != expected


def test_even_a_continuations_first_token_sees_only_what_was_kept(model, words):
    harness = HarnessModel(model, tokenizer=words, policy="knorm", budget=8)
    with every_cut() as cuts:
        ((score, _),) = harness.loglikelihood(asking("loglikelihood", ROWS[0]["text"], " Yes"))
    ids = torch.tensor([words.encode(ROWS[0]["text"] + " Yes")])
    chances = masked_logits(model, ids, cuts[:1])[0, -5:-1].log_softmax(dim=-1)
    assert cuts[0][0] == ids.shape[1] - 5
    assert score == pytest.approx(chances[range(4), ids[0, -4:]].sum().item(), abs=1e-3)


@pytest.mark.parametrize("repeat", ["auto", "partrep(selector=surprisal)"])
def test_a_repetition_goes_where_the_reader_puts_it(model, words, repeat):
    harness, text = HarnessModel(model, tokenizer=words, repeat=repeat), ROWS[0]["text"]
    reader, settings = Reader(model, words, repeat=repeat), {"until": [], "max_gen_toks": 8}
    chatted = harness.apply_chat_template([{"role": "user", "content": text}])
    for prompt, answer in [
        (text + "\nAnswer:", reader.complete(text, ending="\nAnswer:", max_new_tokens=8)),
        (chatted, reader.chat().ask(text, max_new_tokens=8)),
    ]:
        assert answer.repeated_tokens > 0
        assert harness.generate_until(asking("generate_until", prompt, settings)) == [answer.text]


def test_a_repeated_context_scores_as_the_text_said_twice(model, words):
    def score(context, **options):
        harness = HarnessModel(model, tokenizer=words, policy="full", **options)
        return harness.loglikelihood(asking("loglikelihood", context, " Yes"))[0][0]

    assert score("One.\nSo:", repeat="full") == pytest.approx(score("One.\n\nOne.\nSo:"), abs=1e-4)


def test_a_context_is_cut_from_the_left_until_its_repetition_fits(model, words):
    harness = HarnessModel(
        model, tokenizer=words, policy="knorm", budget=8, repeat="full", max_length=100
    )
    with every_cut() as cuts:
        harness.loglikelihood(asking("loglikelihood", ROWS[0]["text"] + "\nSo:", " Yes"))
    assert 80 < cuts[0][0] <= 100 - len(" Yes")


def test_of_a_conversation_only_the_users_last_message_is_repeated(tokenizer):
    prompts, roles = Prompts(tokenizer), ("system", "user", "assistant", "user")
    ids = prompts.conversation(
        [{"role": role, "content": f"Turn {n}"} for n, role in enumerate(roles)]
    )
    turn = turn_within(prompts, ids)
    assert (turn.text, turn.encode(turn.text)) == ("Turn 3", ids)


def test_the_command_passes_its_arguments_to_the_harness(command, folder, saved_model, monkeypatch):
    # Or it first parses the thousands of tasks that come with it.
    own_tasks_only = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", own_tasks_only)
    status, printed, said = command(
        *("lm-eval", "--model", "kvsift", "--tasks", folder / "choose.yaml", "--device", "cpu"),
        *("--model_args", f"pretrained={saved_model},tokenizer={folder / 'words'},budget=40"),
        *("--output_path", "out"),
    )
    assert (status, "|choose" in printed) == (0, True), said
    (results,) = Path("out").glob("*/results*.json")
    assert json.loads(results.read_text())["config"]["model"] == "kvsift"
