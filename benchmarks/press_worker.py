"""Answers prompts with kvpress's own pipeline: a line of JSON in, a line of JSON out."""

import json
import sys
from typing import Any

import kvpress
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Each with kvpress's defaults, given its share to evict.
PRESSES = {
    "snapkv": kvpress.SnapKVPress,
    "ada-expected-attention": lambda share: kvpress.AdaKVPress(
        kvpress.ExpectedAttentionPress(share)
    ),
    "kvzip": kvpress.KVzipPress,
}


@torch.no_grad()
def answer(pipeline: Any, job: dict[str, Any]) -> dict[str, Any]:
    context, rest = job["context"], job["rest"]
    # So that either rounding gives the budget.
    press = PRESSES[job["press"]](max(0, 1 - (job["budget"] + 0.25) / len(context)))
    inputs = {"context_ids": torch.tensor([context]), "questions_ids": [torch.tensor([rest])]}
    try:
        return {"output": pipeline._forward(inputs, job["max_new_tokens"], press)[0]}  # noqa: SLF001
    except (AssertionError, ValueError) as error:
        return {"failure": str(error)}


def main(name: str, dtype: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    pipeline = kvpress.KVPressTextGenerationPipeline(model, AutoTokenizer.from_pretrained(name))
    for line in sys.stdin:
        print(json.dumps(answer(pipeline, json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
