"""The first token on a saved document, beside reading the document again."""

import tempfile
from pathlib import Path
from typing import Any

import kvsift
from benchmarks.in_process import QUESTION, main, prose, timed_rounds
from benchmarks.plan import BUDGET
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table


def measure(model: Any, tokenizer: Any, tokens: int = 8000, rounds: int = 3) -> Records:
    text, reader = prose(tokenizer, tokens), kvsift.Reader(model, tokenizer, budget=BUDGET)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "document.kvsift"

        def from_the_file() -> None:
            kvsift.Document.load(path, model, tokenizer).ask(QUESTION, max_new_tokens=1)

        calls = {
            "read": lambda: reader.ask(text, QUESTION, max_new_tokens=1),
            "load": from_the_file,
        }
        once = timed_rounds({"compress": lambda: reader.read(text).save(path)}, 1)
        return [
            {"way": way, "round": number, "seconds": seconds, "file_bytes": path.stat().st_size}
            for way, number, seconds in [*once, *timed_rounds(calls, rounds)]
        ]


def report(records: Records) -> str:
    def seconds(way: str) -> Series:
        return {record["round"]: record["seconds"] for record in records if record["way"] == way}

    sooner = {number: seconds("read")[number] / own for number, own in seconds("load").items()}
    mib = records[0]["file_bytes"] / 2**20
    rows = [
        [f"Compress and save, once ({mib:.1f} MiB)", spread(seconds("compress"), 1), ""],
        ["Read the text, to the first token", spread(seconds("read"), 1), ""],
        [
            "Load the file, to the first token",
            spread(seconds("load"), 2),
            spread(sooner, 0),
        ],
    ]
    return table(["", "Seconds", "Times sooner"], rows)


if __name__ == "__main__":
    main("saved", measure, report)
