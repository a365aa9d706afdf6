"""What eviction does for vLLM's pool, counted on its real scheduler with a tiny random model.

32 requests have prompts of 8 budgets and answers of one. The pool holds 4 of them uncut.
"""

import random
import tempfile
from typing import Any

from vllm import LLM, SamplingParams

import kvsift.vllm
from benchmarks.records import ROOT, Records, save
from benchmarks.tables import table
from support.in_vllm import ON_A_CPU
from support.models import byte_tokenizer, tiny

BUDGET, REQUESTS, UNCUT = 96, 32, 4
PROMPT, ANSWER = 8 * BUDGET, BUDGET


def measure(model: str, options: dict[str, Any]) -> dict[str, int]:
    sizes = {"max_num_seqs": REQUESTS, "max_num_batched_tokens": 2048}
    sizes["num_gpu_blocks_override"] = 1 + UNCUT * (PROMPT + ANSWER) // 16
    llm, draws = LLM(model, **ON_A_CPU | sizes | options), random.Random(0)
    engine, steps, most_decoding = llm.llm_engine, 0, 0
    for number in range(REQUESTS):
        prompt = {"prompt_token_ids": draws.choices(range(4, 260), k=PROMPT)}
        engine.add_request(str(number), prompt, SamplingParams(max_tokens=ANSWER, temperature=0))
    scheduler = engine.engine_core.engine_core.scheduler
    while engine.has_unfinished_requests():
        engine.step()
        steps += 1
        decoding = sum(request.num_output_tokens > 1 for request in scheduler.running)
        most_decoding = max(most_decoding, decoding)
    return {"steps": steps, "most_decoding": most_decoding}


def report(records: Records) -> str:
    rows = [[row["setting"], str(row["most_decoding"]), str(row["steps"])] for row in records]
    return table(["Setting", "Most requests decoding at once", "Engine steps"], rows)


def main() -> None:
    settings = {
        "plain vLLM": {},
        "auto": kvsift.vllm.options(budget=BUDGET),
        "auto, hold": kvsift.vllm.options(budget=BUDGET, hold=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        for part in tiny("llama", num_hidden_layers=1), byte_tokenizer():
            part.save_pretrained(folder)
        records = [{"setting": name} | measure(folder, settings[name]) for name in settings]
    save(ROOT / "build" / "vllm-pool.json", records)
    print(report(records))


if __name__ == "__main__":
    main()
