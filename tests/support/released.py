"""Results that a release gave, which every later one must give too.

`python -m support.released`, run in `tests` at a release, writes them.
"""

import json
import zlib
from pathlib import Path

import kvsift
from support.models import byte_tokenizer, generate, tiny, tokens

FORMATS = Path(__file__).parent.parent / "formats"
RESULTS = FORMATS / "policies.json"
PACKED_DOCUMENT = FORMATS / "document-1-packed.kvsift"
TEXT = "The spare key is under the blue pot. Le café brûle <|end|> pellets. " * 3
REPEAT = "partrep(selector=surprisal)"

WINDOWED = ["trail", "snapkv", "pyramidkv", "h2o", "cake", "graphkv:snapkv", "ada:snapkv"]
WINDOWED += ["global(floor=0.5):h2o", "graphkv:trail"]
POLICIES = [f"{name}(window=4)" for name in WINDOWED]
POLICIES += ["tova", "keydiff", "expected-attention", "streaming", "random"]
MODES = {
    "whole": ("llama", {}),
    "chunks": ("llama", {"chunk": 50, "hold": True}),
    "windows": ("gemma3_text", {"chunk": 50}),
    "renumbered": ("llama", {"chunk": 50, "renumber": True}),
}
CASES = [f"{policy} {mode}" for policy in POLICIES for mode in ("whole", "chunks", "windows")]
CASES += [f"{policy} {mode}" for policy in ("linger", "even:linger") for mode in MODES]
CASES += ["knorm whole", *(f"{policy} reader" for policy in ("kvzip", "recital"))]


def result_of(case):
    """The answer's tokens, and a digest of the positions that each head kept."""
    policy, mode = case.split()
    policy = policy.replace("graphkv:", "graphkv(combine=product):")  # The upgrade step.
    if mode == "reader":
        reader = kvsift.Reader(tiny("llama"), byte_tokenizer(), policy, budget=80, chunk=70)
        return {"tokens": list(reader.read(TEXT).ask("Where?", max_new_tokens=20).token_ids)}
    family, options = MODES[mode]
    model = tiny(family)
    with kvsift.sift(model, policy, budget=48 if "linger" in policy else 24, **options) as cache:
        answer = generate(model, tokens(200), cache, new=20)[0][0, 200:]
    kept = [cache.kept_positions(layer).tolist() for layer in range(3)]
    return {"tokens": answer.tolist(), "kept": zlib.crc32(json.dumps(kept).encode())}


def packed_document():
    """It has every optional part of the format: 8 bits, replay scores and a selector's scores."""
    options = {"budget": 80, "cache_bits": 8, "repeat": REPEAT}
    return kvsift.Reader(tiny("llama"), byte_tokenizer(), "recital", **options).read(TEXT)


if __name__ == "__main__":
    document = packed_document()
    document.save(PACKED_DOCUMENT)
    results = {case: result_of(case) for case in CASES}
    results["packed document"] = list(document.ask("Where?", max_new_tokens=8).token_ids)
    lines = (f"{json.dumps(case)}: {json.dumps(result)}" for case, result in results.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
