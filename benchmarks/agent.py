"""What an agent's loop prefills in all, and whether its answers are those of a fresh server.

The loop is scripted: after each request come a fixed call and its result, whatever the model said.
It runs once in each of the Responses and Messages APIs, with short results and with long ones.
"""

import argparse
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.clients import Server, started
from benchmarks.in_process import prose
from benchmarks.plan import BUDGET, SMALL
from benchmarks.records import ROOT, Records, load, save
from benchmarks.tables import table

CALLS, ANSWER_TOKENS = 10, 48
RESULT_TOKENS = (20, 200)
_SYSTEM_TOKENS = 2400  # With the tools, the first request then has over 3,000 tokens.
_TOPICS = ("objects", "names", "types", "errors", "classes", "modules", "loops", "strings")
_SCHEMA = {
    "type": "object",
    "properties": {
        "page": {"type": "integer", "description": "The page to read, from 1."},
        "query": {"type": "string", "description": "Words to look for on that page."},
    },
    "required": ["page"],
}
_TASK = {"role": "user", "content": "Read on in the manual, and say what each page is about."}
Json = dict[str, Any]


def bodies(system: str, results: list[str]) -> dict[str, Json]:
    """Returns, by route, the request that follows these results."""
    tools = [{"name": f"read_{t}", "description": f"Reads a page about {t}."} for t in _TOPICS]
    items: list[Json] = [_TASK]
    messages: list[Json] = [_TASK]
    for page, result in enumerate(results, start=1):
        name, call_id, arguments = tools[page % len(tools)]["name"], f"{page:09}", {"page": page}
        call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
        items.append({"type": "function_call"} | call)
        items.append({"type": "function_call_output", "call_id": call_id, "output": result})
        use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        messages.append({"role": "assistant", "content": [use]})
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        messages.append({"role": "user", "content": [answer]})
    return {
        "responses": {
            "instructions": system,
            "input": items,
            "tools": [tool | {"type": "function", "parameters": _SCHEMA} for tool in tools],
            "max_output_tokens": ANSWER_TOKENS,
        },
        "messages": {
            "system": system,
            "messages": messages,
            "tools": [tool | {"input_schema": _SCHEMA} for tool in tools],
            "max_tokens": ANSWER_TOKENS,
        },
    }


def ask(server: Server, route: str, body: Json, salt: str) -> Json:
    """Returns the answer's texts and calls, and the prompt's tokens and those prefilled."""
    reply = server.post(f"/v1/{route}", body | {"cache_salt": salt, "min_tokens": ANSWER_TOKENS})
    usage = reply["usage"]
    if route == "messages":
        prefilled, cached = usage["input_tokens"], usage["cache_read_input_tokens"]
        said = [block.get("text") or [block["name"], block["input"]] for block in reply["content"]]
    else:
        cached = usage["input_tokens_details"]["cached_tokens"]
        prefilled = usage["input_tokens"] - cached
        said = [
            item["content"][0]["text"]
            if "content" in item
            else [item["name"], json.loads(item["arguments"])]
            for item in reply["output"]
        ]
    return {"said": said, "tokens": prefilled + cached, "prefilled": prefilled}


def measure(model: str) -> Records:
    tokenizer: Any = AutoTokenizer.from_pretrained(SMALL)
    ids = tokenizer.encode(prose(tokenizer, _SYSTEM_TOKENS + CALLS * max(RESULT_TOKENS)))
    system, rest = tokenizer.decode(ids[:_SYSTEM_TOKENS]), ids[_SYSTEM_TOKENS:]

    def step(calls: int, size: int) -> dict[str, Json]:
        return bodies(system, [tokenizer.decode(rest[n * size :][:size]) for n in range(calls)])

    def server() -> AbstractContextManager[Server]:
        options = f"--model={model}", f"--budget={BUDGET}", "--dtype=float32", "--device=cpu"
        template = f"--chat-template={ROOT / 'examples' / 'tools.jinja'}"
        return started(model, "kvsift", "serve", *options, template)

    fresh = {}
    for calls in range(CALLS + 1):
        with server() as fresh_server:
            for size in RESULT_TOKENS:
                body = step(calls, size)["responses"]
                fresh[calls, size] = ask(fresh_server, "responses", body, salt=str(size))
    records = []
    with server() as warm_server:
        for size in RESULT_TOKENS:
            for route in ("responses", "messages"):
                steps = [
                    ask(warm_server, route, step(calls, size)[route], salt=f"{route} {size}")
                    for calls in range(CALLS + 1)
                ]
                record: Json = {"model": Path(model).name, "route": route, "result_tokens": size}
                record |= {name: [s[name] for s in steps] for name in ("tokens", "prefilled")}
                record["equal"] = [s["said"] == fresh[n, size]["said"] for n, s in enumerate(steps)]
                record["distinct_answers"] = len({json.dumps(s["said"]) for s in steps})
                records.append(record)
    return records


def report(records: Records) -> str:
    header = ["Model", "Route", "A result's tokens", "First request", "Last", "Prefilled", "Equal"]
    rows = [
        [
            record["model"],
            record["route"],
            str(record["result_tokens"]),
            f"{record['tokens'][0]:,}",
            f"{record['tokens'][-1]:,}",
            f"{sum(record['prefilled']) / record['tokens'][-1]:.2f}",
            f"{sum(record['equal'])} of {len(record['equal'])}",
        ]
        for record in records
    ]
    return table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench agent", description=__doc__)
    parser.add_argument("--model", default=SMALL, help="SmolLM2, or a GGUF file of it")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "agent.json")
    options = parser.parse_args()
    records = load(options.output)
    if not any(record["model"] == Path(options.model).name for record in records):
        save(options.output, records := records + measure(options.model))
    print(report(records))


if __name__ == "__main__":
    main()
