"""Thinking, template arguments, system messages and stops, outside the server."""

import json

import pytest

from kvsift import Document, KvsiftError, Reader
from kvsift.text.output_stream import OutputStream
from kvsift.text.prompts import Prompts
from support.models import CHATML, byte_tokenizer, sentencepiece_tokenizer
from support.scripted import ANSWER, THOUGHT, scripted

TEXT = "High tide is at six, and low tide at noon. " * 3


@pytest.mark.parametrize(("thinking", "reasoning"), [(True, THOUGHT), (False, "")])
def test_reasoning_comes_apart_from_the_answer(thinking, reasoning):
    said, thought = [], []
    answer = Reader(*scripted(), budget=48, thinking=thinking).ask(
        TEXT, "When?", on_text=said.append, on_reasoning=thought.append
    )
    assert (
        (answer.text, answer.reasoning) == ("".join(said), "".join(thought)) == (ANSWER, reasoning)
    )


def test_channels_are_read_as_gpt_oss_writes_them():
    script = ["1", "<|channel|>analysis<|message|>", THOUGHT, "<|end|><|start|>assistant"]
    script += ["<|channel|>final<|message|>", ANSWER, "<|end|>"]
    answer = Reader(*scripted([script], "{# <|channel|> #}" + CHATML + "1")).ask(TEXT, "When?")
    assert (answer.text, answer.reasoning) == (ANSWER, THOUGHT)


@pytest.mark.parametrize(
    ("script", "reasoning"),
    [
        (["Put it between ", "<think>", " tags."], ""),
        (["Close it with ", "</think>", " too."], ""),
        ([f"<think>{THOUGHT}</think>", "<think>", " is the tag."], THOUGHT),
    ],
)
def test_a_tag_in_the_answer_is_text(script, reasoning):
    model, tokenizer = scripted([["1", *script, "<|end|>"]], "{# <think> #}" + CHATML + "1")
    answer = Reader(model, tokenizer).ask(TEXT, "When?")
    assert (answer.text, answer.reasoning) == ("".join(script[bool(reasoning) :]), reasoning)


def test_a_system_message_a_template_argument_and_a_stop(tmp_path):
    model, tokenizer = scripted()
    plain = Reader(model, tokenizer).ask(TEXT, "When?")
    reader = Reader(model, tokenizer, template_args={"greeting": "Ahoy"})
    answer = reader.ask(TEXT, "When?", system="Be brief.", stop=" si")
    added = len(tokenizer.encode("Ahoy<|start|>system\nBe brief.<|end|>\n"))
    assert (answer.text, answer.prompt_tokens) == ("At", plain.prompt_tokens + added)
    reader.read(TEXT).save(path := tmp_path / "text.kvsift")
    assert (
        Document.load(path, model, tokenizer).ask("When?").prompt_tokens == plain.prompt_tokens + 4
    )


def test_the_commands_switch_thinking_and_score_only_the_answer(command, tmp_path):
    for part in scripted():
        part.save_pretrained("model")
    (tmp_path / "text.txt").write_text(TEXT)
    status, output, aside = command("ask", "text.txt", "When?", "--model=model", "--thinking")
    assert (status, output, THOUGHT in aside) == (0, ANSWER + "\n", True)
    rows = [{"context": TEXT, "question": "When?", "answer": own} for own in ("six", "hour")]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--model=model", "--thinking", "--budget=48", "--output=run"
    assert command("eval", "mine.jsonl", *options)[0] == 0
    records = sorted((tmp_path / "run" / "records").glob("*/*.json"))
    assert sorted(json.loads(own.read_text())["outcomes"]["full"]["score"] for own in records) == [
        0,
        1,
    ]


def test_a_completion_keeps_its_first_space_under_sentencepiece():
    tokenizer = sentencepiece_tokenizer()
    prompt, whole = tokenizer.encode("The tide"), tokenizer.encode("The tide turns")
    for stops, text in [([], " turns"), ([" turns"], "")]:
        stream = OutputStream(tokenizer, stops, follows=prompt)
        for token in whole[len(prompt) :]:
            stream.put(token)
        stream.end()
        assert stream.text == text


def test_a_template_that_drops_the_text_is_refused_and_one_that_wants_parts_gets_them():
    with pytest.raises(KvsiftError, match="leaves out a user message"):
        Prompts(byte_tokenizer("{{ messages[0].role }}")).question(TEXT, "When?")
    prompts = Prompts(byte_tokenizer("{% for p in messages[0].content %}{{ p.text }}{% endfor %}"))
    assert prompts.decode(prompts.question(TEXT, "When?")) == f"{TEXT}\n\nWhen?"


@pytest.mark.parametrize("saved", [{"cache_implementation": "static"}, {"no_repeat_ngram_size": 1}])
def test_saved_settings_do_not_reach_beam_search(model, tokenizer, saved):
    def ask():
        return Reader(model, tokenizer, budget=48).ask(TEXT, "When?", num_beams=2, max_new_tokens=9)

    expected = ask()
    model.generation_config.update(**saved)
    assert ask().token_ids == expected.token_ids
