"""A server's resident memory while it answers 2,000 prompts, each of a different length.

The model is a random Llama of one narrow layer. That is enough, since what oneDNN keeps for each
shape of a product is mostly generated code, whose size hardly depends on the widths.
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import baseline
from benchmarks.clients import started
from benchmarks.plan import BUDGET, SMALL
from benchmarks.records import ROOT, Records, load, save
from benchmarks.tables import table

PROMPTS, SAMPLE_EVERY = 2000, 100
SETTLED = 200
"""Memory at the end is compared with memory after this many prompts."""
_SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
_WORDS = " the", " of", " and", " to", " in", " is", " that", " it"  # Each is one token.
# On an AMD processor with AVX-512, kvsift gives float32 prompts to oneDNN. This takes that path on
# any AMD processor. It hides the compiler, which would otherwise emit AVX-512 instructions.
_CLAIM_AVX512 = """
import os, runpy, torch
os.environ["CXX"] = "none"
torch.backends.cpu.get_cpu_capability = lambda: "AVX512"
runpy.run_module("kvsift", run_name="__main__")
"""


class Run(NamedTuple):
    dtype: str = "float32"
    activation: str = "silu"
    claims_avx512: bool = False


RUNS = {
    "float32": Run(),
    "bfloat16": Run(dtype="bfloat16"),
    "gelu": Run(activation="gelu"),
    "onednn": Run(claims_avx512=True),
}


def resident_mib(run: Run, environment: dict[str, str]) -> list[float]:
    """Returns the server's resident memory after every `SAMPLE_EVERY` prompts."""
    rng, samples = random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(SMALL, hidden_act=run.activation, **_SHAPE)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
        Path(folder, "claim_avx512.py").write_text(_CLAIM_AVX512)
        path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), folder]))
        command = "claim_avx512" if run.claims_avx512 else "kvsift", "serve", f"--model={folder}"
        # The cap is small, so that the caches that the server keeps for reuse soon fill it.
        options = "--device=cpu", f"--dtype={run.dtype}", f"--budget={BUDGET}", "--max-cache=8MiB"
        with started(folder, *command, *options, env=environment | {"PYTHONPATH": path}) as server:
            for count, length in enumerate(rng.sample(range(1, PROMPTS + 1), PROMPTS), start=1):
                server.stream("".join(rng.choices(_WORDS, k=length)), max_tokens=2)
                if count % SAMPLE_EVERY == 0:
                    resident = server.metrics()["process_resident_memory_bytes"]
                    samples.append(round(resident / 2**20, 1))
    return samples


def report(records: Records) -> str:
    rows = []
    for record in records:
        samples = record["resident_mib"]
        early, late = samples[SETTLED // SAMPLE_EVERY - 1], samples[-1]
        name = record["run"] + ", baseline" * bool(record["baseline"])
        rows.append([name, f"{early:.0f}", f"{late:.0f}", f"{late / early:.2f}"])
    return table(["Run", f"MiB after {SETTLED}", f"MiB after {PROMPTS:,}", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server_memory", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "server-memory.json")
    parser.add_argument("--report", action="store_true", help="print the table, measure nothing")
    parser.add_argument("--baseline", help="measure this git revision instead of the working tree")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    records = load(options.output)
    done = {record["run"] for record in records if record["baseline"] == options.baseline}
    for name in [] if options.report else [name for name in options.only if name not in done]:
        print(name, file=sys.stderr)
        record: dict[str, Any] = {"run": name, "baseline": options.baseline}
        record["cpu"] = torch.backends.cpu.get_cpu_capability()
        with baseline.environment_of(options.baseline) as environment:
            records.append(record | {"resident_mib": resident_mib(RUNS[name], environment)})
        save(options.output, records)
    print(report(records))


if __name__ == "__main__":
    main()
