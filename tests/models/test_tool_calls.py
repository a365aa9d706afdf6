"""A call comes back as the model wrote it, typed by its schema, or not as a call at all."""

import json
import random
from functools import cache
from itertools import pairwise

import pytest

from kvsift.text.call_forms import Ending, ToolCall
from kvsift.text.output_stream import ChatStream
from kvsift.text.prompts import Prompts
from kvsift.text.response_parser import ResponseParser
from kvsift.text.tool_schemas import ToolSchema
from support.call_templates import CALLS, template_with, tokenizer_with, tool, written_by_template

NAMES = ["files.read", "a-b", "_", "3d.v2-x_y", "météo", "functions.x", "name"]
KEYS = ["path", "max-size", "a.b", "two words", "größe", "name", "arguments", "0"]
WORDS = [
    "a",
    " ",
    "\n",
    "\n\n",
    "\t",
    "é漢🌊",
    "\ufffd",
    '"',
    "\\",
    "{",
    "}",
    "]",
    ",",
    ":",
    "3",
    "null",
]
WORDS += ["</tool_call>", "</parameter>", "</function>", "</arg_value>", "<tool_call|>", "<|call|>"]
WORDS += ["<think>", "</think>", "<|start|>", "<|message|>", "[TOOL_CALLS]", "<tool_call> tags."]
WORDS += ["</parameter>\n</function>\n</tool_call>", "</arg_value></tool_call>", "}<tool_call|>"]
WORDS += ['<|"|>a']
# With these, a value can imitate the start of an argument, which only JSON can escape.
OPENINGS = ["<parameter=other>", "</parameter>\n<parameter=other>", '<|"|>,other:<|"|>', '<|"|>}']
OPENINGS += ["<arg_value>", "</arg_value><arg_key>other</arg_key><arg_value>"]
TEXT = {"type": "object", "properties": {"text": {"type": "string"}, "count": {"type": "integer"}}}


@cache
def prompts_of(form):
    return Prompts(tokenizer_with(template_with(CALLS[form])))


def random_value(rng, words, definitions, depth=0):
    """Returns a schema and a value that fits it."""
    text = "".join(rng.choices(words, k=rng.randrange(5)))
    kind = rng.choice(["text", "text", "plain", "choice", "ref", "list", "object"][: 7 - 2 * depth])
    if kind == "text":
        return {"type": "string"}, text
    if kind == "plain":
        return rng.choice(
            [
                ({"type": "integer"}, rng.randrange(-(10**20), 10**20)),
                ({"type": "number"}, rng.choice([-0.5, 2.0, 1e-9, 7])),
                ({"type": "boolean"}, rng.random() < 0.5),
                ({"type": ["integer", "null"]}, None),
                ({"enum": [1, 2, 3]}, 3),
                ({"enum": ["1", 2, False]}, rng.choice(["1", 2, False])),
                ({"const": True}, True),
                ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, rng.choice(["007", 7])),
            ]
        )
    if kind == "object":
        return random_object(rng, words, definitions, depth + 1)
    schema, value = random_value(rng, words, definitions, depth + 1)
    if kind == "list":
        return {"type": "array", "items": schema}, [value] * rng.randrange(3)
    if kind == "choice":
        return {rng.choice(["anyOf", "oneOf"]): [{"const": "never"}, schema]}, value
    definitions[name := f"a/{len(definitions)}"] = schema
    reference = {"$ref": "#/$defs/" + name.replace("/", "~1")}
    return rng.choice([reference, {"allOf": [reference]}]), value


def random_object(rng, words, definitions, depth):
    keys = rng.sample(KEYS, rng.randrange(4))
    members = {key: random_value(rng, words, definitions, min(depth, 2)) for key in keys}
    properties = {key: schema for key, (schema, _) in members.items()}
    return {"type": "object", "properties": properties}, {k: v for k, (_, v) in members.items()}


def random_calls(rng, words):
    """Returns tools, and a call of each."""
    tools, calls = [], []
    for name in rng.sample(NAMES, rng.randint(1, 3)):
        definitions = {}
        schema, arguments = random_object(rng, words, definitions, 0)
        if rng.random() < 0.2:
            definitions["root"], schema = schema, {"$ref": "#/$defs/root"}
        tools.append(tool(name, schema | {"$defs": definitions}))
        calls.append((name, arguments))
    return tools, calls


def spelled(calls):
    """Calls are compared as JSON, since in Python 1 equals both 1.0 and True."""
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def streamed(prompts, tools, text, ending=Ending.END_OF_TURN):
    stream = ChatStream(prompts.with_arguments({"tools": tools}))
    for token in prompts.tokenizer.encode(text):
        stream.put(token)
    stream.ending = ending
    stream.end()
    return stream


def parsed_in_pieces(rng, prompts, tools, text, ending):
    schemas = {t["function"]["name"]: ToolSchema(t["function"]["parameters"]) for t in tools}
    parser = ResponseParser(prompts.response_format, schemas)
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, 30])))
    events = [e for a, b in pairwise([0, *cuts, len(text)]) for e in parser.feed(text[a:b])]
    return [event for event in events + parser.feed("", ending) if isinstance(event, ToolCall)]


@pytest.mark.parametrize("form", CALLS)
def test_random_calls_come_back_however_the_stream_is_cut(form):
    prompts, rng = prompts_of(form), random.Random(form)
    for _ in range(60):
        tools, calls = random_calls(rng, WORDS)
        text = written_by_template(prompts.tokenizer, calls)
        stream = streamed(prompts, tools, text)
        assert (stream.calls, stream.text) == (spelled(calls), ""), text
        assert parsed_in_pieces(rng, prompts, tools, text, Ending.END_OF_TURN) == spelled(calls)


@pytest.mark.parametrize("form", CALLS)
def test_a_call_cut_short_is_never_a_call(form):
    prompts, rng = prompts_of(form), random.Random(form)
    for _ in range(60):
        tools, calls = random_calls(rng, WORDS)
        texts = [written_by_template(prompts.tokenizer, [call]) for call in calls]
        for _ in range(8):
            whole = rng.randrange(len(calls))
            text = "".join(texts[:whole]) + texts[whole][: rng.randrange(len(texts[whole]))]
            found = parsed_in_pieces(rng, prompts, tools, text, Ending.CUT_SHORT)
            # Until the next call has opened, the previous one could still be inside a value.
            assert found in (spelled(calls[:whole]), spelled(calls[: max(0, whole - 1)])), text


@pytest.mark.parametrize("form", CALLS)
def test_a_value_that_imitates_an_argument_is_whole_or_no_call(form):
    prompts, rng = prompts_of(form), random.Random(form)
    for _ in range(100):
        value = "".join(rng.choices(WORDS + OPENINGS * 4, k=3))
        call = ("write", dict(rng.sample([("text", value), ("count", 1)], 2)))
        text = written_by_template(prompts.tokenizer, [call])
        stream = streamed(prompts, [tool("write", TEXT)], text)
        assert (stream.calls, stream.text) in [(spelled([call]), ""), ([], text)]
        assert stream.calls or form not in ("json", "mistral", "harmony")


@pytest.mark.parametrize("form", ["json", "xml", "glm", "mistral"])
def test_text_around_a_call_is_kept_and_a_call_quoted_in_a_value_is_not_made(form):
    prompts, tools = prompts_of(form), [tool("write", TEXT)]
    quoted = written_by_template(prompts.tokenizer, [("write", {"count": 1})])
    call = ("write", {"text": f"For example, {quoted} writes one."})
    text = written_by_template(prompts.tokenizer, [call])
    stream = streamed(prompts, tools, f"I use <tool_call>, so. {text} Done.")
    assert (stream.calls, stream.text) == (spelled([call]), "I use <tool_call>, so.  Done.")
    unfinished = text[: text.index("writes one")].strip()
    stream = streamed(prompts, tools, unfinished, Ending.CUT_SHORT)
    assert (stream.calls, stream.text) == ([], unfinished)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"name": "write", "arguments": {"count": "3", "text": "3"}}', {"count": 3, "text": "3"}),
        ('{"name": "write", "parameters": {"count": 3}}', {"count": 3}),
        ('{"name": "write", "arguments": "{\\"count\\": 3}"}', {"count": 3}),
        ('{"name": "write"}', {}),
        ('{"name": "write", "count": 3}', None),
        ('{"name": "erase", "arguments": {}}', None),
        ('{"name": ["write"], "arguments": {}}', None),
        ('{"name": "write", "arguments": [3]}', None),
        ('{"name": "write", "arguments": {"count": NaN}}', None),
        ('{"name": "write", "arguments": {"count": 1e999}}', None),
        ('{"name": "write", "arguments": {"count": 1, "count": 2}}', None),
        ('{"name": "write", "arguments": {"text": "\\ud800"}}', None),
        ('{"name": "write", "arguments": {}} and more', None),
    ],
)
def test_json_that_cannot_be_passed_on_whole_stays_text(body, arguments):
    text = f"<tool_call>{body}</tool_call>"
    stream = streamed(prompts_of("json"), [tool("write", TEXT)], text)
    expected = ([], text) if arguments is None else (spelled([("write", arguments)]), "")
    assert (stream.calls, stream.text) == expected


@pytest.mark.parametrize(
    ("form", "closing"),
    [("json", "</tool_call>"), ("xml", "</tool_call>"), ("harmony", "<|call|>")],
)
def test_the_end_of_the_turn_can_stand_for_the_closing_delimiter(form, closing):
    prompts, tools, calls = prompts_of(form), [tool("write", TEXT)], [("write", {"count": 1})]
    text = written_by_template(prompts.tokenizer, calls).removesuffix(closing)
    assert streamed(prompts, tools, text).calls == spelled(calls)
    assert streamed(prompts, tools, text, Ending.CUT_SHORT).calls == []


def test_a_schema_that_is_circular_or_malformed_leaves_a_value_as_text():
    properties = {"a": {"$ref": "#/properties/a"}, "b": {"$ref": 1, "anyOf": 2, "enum": None}}
    properties |= {"c": {"$ref": "other.json#/c"}, "d": True, "e": {"$ref": "#/properties/d/x"}}
    schema = ToolSchema({"properties": properties})
    assert [schema.from_text(key, "3") for key in properties] == ["3"] * 5


DECLARED = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<run (?P<name>[\w.]+)>",
            "close": "</run>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<set (?P<key>\w+)>(?P<value>.*?)</set>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
RUN = (
    "<run {{ call.name }}>{% for key, value in call.arguments.items() %}"
    "<set {{ key }}>{{ value }}</set>{% endfor %}</run>"
)


def test_a_response_template_supplies_a_form_that_kvsift_does_not_know():
    tokenizer, tools = tokenizer_with(template_with(RUN)), [tool("write", TEXT)]
    tokenizer.response_template = DECLARED
    prompts, calls = Prompts(tokenizer), [("write", {"count": 3}), ("write", {"text": "3"})]
    stream = streamed(prompts, tools, "((Hm.)) So." + written_by_template(tokenizer, calls))
    assert (stream.reasoning, stream.text, stream.calls) == ("Hm.", "So.", spelled(calls))
    for value in ("a</set>b", "a</run>b"):
        text = written_by_template(tokenizer, [("write", {"text": value})])
        assert streamed(prompts, tools, text).text == text


@pytest.mark.parametrize("form", [form for form in CALLS if form != "harmony"])
def test_a_replaced_chat_template_decides_the_forms(form):
    tokenizer, calls = tokenizer_with(template_with(RUN)), [("write", {"count": 3})]
    tokenizer.response_template = DECLARED
    tokenizer.chat_template = template_with(CALLS[form], comment="[THINK]")
    text = "[THINK]Hm.[/THINK]((So.))" + written_by_template(tokenizer, calls)
    stream = streamed(Prompts(tokenizer), [tool("write", TEXT)], text)
    assert (stream.reasoning, stream.text, stream.calls) == ("Hm.", "((So.))", spelled(calls))
