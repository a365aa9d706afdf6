"""LongBench's English tasks (Bai et al., 2024)."""

import io
import json
import re
import urllib.request
import zipfile
from typing import Any

from kvsift.errors import KvsiftError, first_line, require_count
from kvsift.evaluate.example import Example
from kvsift.evaluate.tasks.source import DataSet, Source, converted, text, texts
from kvsift.io import hub, rows
from kvsift.io.disk import cache_folder, require_folder, write_atomically
from kvsift.io.text_files import read_text

REPOSITORY = "THUDM/LongBench"
_COMMIT = "2e00731f8d0b"
PROMPTS_URL = (
    f"https://raw.githubusercontent.com/{REPOSITORY}/{_COMMIT}/LongBench/config/dataset2prompt.json"
)
_PROMPT_FILES = ("dataset2prompt.json", "prompts.json")
_SPARE_TOKENS = 8  # A truncated prompt's two halves are tokenised again as one text.

# Maps each task to its metric and the maximum length of its answer, in tokens.
TASKS = {
    "narrativeqa": ("f1", 128),
    "qasper": ("f1", 128),
    "multifieldqa_en": ("f1", 64),
    "hotpotqa": ("f1", 32),
    "2wikimqa": ("f1", 32),
    "musique": ("f1", 32),
    "gov_report": ("rouge-l", 512),
    "qmsum": ("rouge-l", 512),
    "multi_news": ("rouge-l", 512),
    "trec": ("classes", 64),
    "triviaqa": ("f1-first-line", 32),
    "samsum": ("rouge-l-first-line", 128),
    "passage_count": ("share-of-numbers", 32),
    "passage_retrieval_en": ("share-of-numbers", 32),
    "lcc": ("code", 64),
    "repobench-p": ("code", 64),
}
_WITHOUT_CHAT = {"trec", "triviaqa", "samsum", "lcc", "repobench-p"}


def longbench(source: Source, name: str, length: int | None = None) -> list[Example]:
    """Returns a task's examples. A prompt of over `length` tokens loses its middle.

    As in LongBench's own script, `length` is counted before the chat template is applied.
    """
    metric, longest_answer = TASKS[name]
    chat = name not in _WITHOUT_CHAT
    if length is not None:
        require_count("length", length, 64)
    elif source.context is not None:
        template = source.tokens(Example(context="", question="a", chat=chat))
        length = max(64, source.context - longest_answer - template - _SPARE_TOKENS)
    records = source.sample(_rows(source, name), name)
    opening, _, closing = _prompt(source, name).partition("{context}")

    def convert(row: Any, where: str) -> Example:
        question = closing.replace("{input}", text(row["input"]))
        prompt = _without_middle(source, opening + text(row["context"]) + question, length)
        context = prompt.removesuffix(question) if prompt.endswith(question) else opening
        context = context if prompt.startswith(context) else ""
        question = prompt[len(context) :]
        # With no template to end the turn, a repetition goes before the last line.
        last_line = None if chat else re.search(r"\n?[^\n]*\n?\Z", question)
        prefix = last_line[0] if last_line else ""
        return Example(
            context=context,
            question=question.removesuffix(prefix),
            prefix=prefix,
            chat=chat,
            answers=texts(row["answers"]),
            metric=metric,
            max_new_tokens=longest_answer,
            stops_at_newline=name == "samsum",
            classes=texts(row["all_classes"]) if metric == "classes" else (),
            origin=where,
        )

    return list(converted(records, convert))


def _without_middle(source: Source, prompt: str, length: int | None) -> str:
    ids = source.prompts.plain(prompt)
    if length is None or len(ids) <= length:
        return prompt
    return source.prompts.decode(ids[: length // 2]) + source.prompts.decode(ids[-(length // 2) :])


def _rows(source: Source, name: str) -> list[tuple[str, Any]]:
    if source.data is not None:
        return source.rows_of(DataSet((name,), ("context", "input", "answers"), REPOSITORY))
    from huggingface_hub import hf_hub_download

    with hub.failing_as(f"Cannot read {REPOSITORY} from the Hub (--data DIR reads a folder)"):
        archive = zipfile.ZipFile(hf_hub_download(REPOSITORY, "data.zip", repo_type="dataset"))
        member = archive.open(f"data/{name}.jsonl")
    with archive, io.TextIOWrapper(member, "utf-8") as lines:
        return list(rows.parsed_lines(lines, f"{REPOSITORY}, {name}"))


def _prompt(source: Source, name: str) -> str:
    """Returns the task's official prompt, fetched from GitHub since the Hub has only the data."""
    fetched = cache_folder() / f"longbench-prompts-{_COMMIT}.json"
    path = next(iter(source.files(lambda path: path.name in _PROMPT_FILES)), fetched)
    if not path.exists():
        try:
            with urllib.request.urlopen(PROMPTS_URL, timeout=20) as reply:
                prompts = json.load(reply)
        except (OSError, ValueError) as error:
            raise KvsiftError(
                f"Cannot fetch LongBench's prompts from {PROMPTS_URL} ({first_line(error)}). "
                "Put that file in the --data folder."
            ) from error
        require_folder(path.parent)
        write_atomically(path, json.dumps(prompts).encode())
    try:
        prompt = json.loads(read_text(str(path)))[name]
        prompt.index("{context}")
    except (AttributeError, KeyError, TypeError, ValueError):
        raise KvsiftError(f"{path} does not hold LongBench's prompt for {name}.") from None
    return prompt
