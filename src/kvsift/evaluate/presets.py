"""The experiments of the GraphKV and PartRep papers, named by their tables and figures."""

from dataclasses import dataclass, field
from typing import Any

GATE_CORPUS = {"sources": ["HuggingFaceFW/fineweb-edu"], "subset": "sample-10BT"}

_LLAMA_2 = "meta-llama/Llama-2-7b-chat-hf"
_LLAMA_3 = "meta-llama/Meta-Llama-3-8B-Instruct"
_MISTRAL = "mistralai/Mistral-7B-Instruct-v0.2"
_QWEN = "Qwen/Qwen2.5-3B-Instruct"
_LLAMA_3_2 = "meta-llama/Llama-3.2-3B-Instruct"
_GEMMA = "google/gemma-4-E4B-it"


@dataclass(frozen=True, kw_only=True)
class Preset:
    """The options of one experiment. Decoding is always greedy."""

    models: tuple[str, ...]
    tasks: str
    policy: str = ""
    budget: str = ""
    repeat: str = ""
    dtype: str = "auto"
    time: int = 0
    gates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The gates to train first, with their options. `depth` is a share of the model's layers."""


def _longbench(names: str) -> str:
    return ",".join(f"longbench/{name}" for name in names.split())


def _graphkv(tasks: str, policy: str, budget: str = "512", **options: Any) -> Preset:
    defaults: dict[str, Any] = {"models": (_LLAMA_3,)}
    return Preset(**defaults | options, tasks=tasks, policy=policy, budget=budget)


def _partrep(tasks: str, repeat: str, **options: Any) -> Preset:
    defaults: dict[str, Any] = {"models": (_QWEN,), "gates": {"paper": {}}, "dtype": "bfloat16"}
    return Preset(**defaults | options, tasks=tasks, repeat=repeat)


_MAIN_POLICIES = ",".join(
    f"{base},graphkv:{base}" for base in ("knorm(skip_layers=2)", "snapkv", "pyramidkv")
)
_SIX_QA = _longbench("narrativeqa qasper multifieldqa_en hotpotqa 2wikimqa musique")
_SEVEN_EXAMS = "arc-challenge,openbookqa,mmlu,medqa,sciq,mmlu-pro,gsm8k"
_BASELINES = "full,summary,llmlingua,llmlingua-full,echo,full-h2o,partrep(gate=paper)"
_LONG_PARTREP = "partrep(gate=paper,tau=0.3,window=neighbours)"
_TAUS = "tau=0.05|0.1|0.15|0.3|0.5|0.7|0.9"

PRESETS = {
    "graphkv-table-1": _graphkv("longbench", _MAIN_POLICIES, models=(_LLAMA_2, _LLAMA_3, _MISTRAL)),
    "graphkv-table-2": _graphkv(
        "longbench", "graphkv(signal=none|decay|enhance|evict):pyramidkv", "128"
    ),
    "graphkv-table-3": _graphkv("longbench/qmsum", _MAIN_POLICIES, time=3),
    "graphkv-table-5": _graphkv("needle(length=8000)", "graphkv:snapkv", "128,512,2048", time=1),
    "graphkv-table-6": _graphkv(
        _SIX_QA, "pyramidkv,graphkv(sources=0.1|0.3|0.5|0.7|1.0):pyramidkv"
    ),
    "graphkv-figure-4": _graphkv(
        "needle(length=8000,lengths=16,depths=11)",
        "snapkv,graphkv:snapkv,pyramidkv,graphkv:pyramidkv",
        "128",
    ),
    "graphkv-figure-5": _graphkv(
        _SIX_QA,
        "pyramidkv,graphkv(neighbours=1|4|16|64):pyramidkv,graphkv(max_neighbours=2|4|8):pyramidkv",
    ),
    "graphkv-figure-6": _graphkv(
        _SIX_QA,
        ",".join(f"graphkv(rounds=0|1|2|3):{b}" for b in ("cake", "h2o", "pyramidkv", "snapkv")),
    ),
    "graphkv-figure-8": _graphkv(
        _longbench("hotpotqa 2wikimqa musique lcc repobench-p"),
        "pyramidkv,graphkv(similarity=qq|qk|kk|kv|vv):pyramidkv",
    ),
    "partrep-table-1": _partrep(_SEVEN_EXAMS, _BASELINES),
    "partrep-table-2": _partrep(
        "mmlu", "full,llmlingua,partrep(gate=paper)", models=(_QWEN, _LLAMA_3_2, _GEMMA)
    ),
    "partrep-table-3": _partrep(
        "ruler(length=4096|8192|16000)", f"full,llmlingua(tau=0.3),{_LONG_PARTREP}"
    ),
    "partrep-table-4": _partrep(
        "arc-challenge",
        "partrep(gate=linear|paper|transformer)",
        gates={"linear": {"kind": "linear"}, "paper": {}, "transformer": {"kind": "transformer"}},
    ),
    "partrep-table-5": _partrep(
        "arc-challenge", "partrep(gate=paper,window=none|word|neighbours)", models=(_LLAMA_3_2,)
    ),
    "partrep-table-7": _partrep(
        "arc-challenge",
        "partrep(gate=keys-32|paper|keys-128)",
        gates={"keys-32": {"keys": 32}, "paper": {}, "keys-128": {"keys": 128}},
    ),
    "partrep-figure-3": _partrep(
        "needle(length=16000,lengths=8,depths=1)", "full,partrep(gate=paper)"
    ),
    "partrep-figure-4": _partrep(
        "arc-challenge", f"partrep(selector=surprisal|low-loss|random|attention,{_TAUS})", gates={}
    ),
    "partrep-figure-5": _partrep(
        "arc-challenge",
        f"partrep(gate={'|'.join(f'depth-{n}of6' for n in range(1, 6))})",
        gates={f"depth-{n}of6": {"depth": n / 6} for n in range(1, 6)},
        time=3,
    ),
    "partrep-figure-6": _partrep("arc-challenge", f"partrep(gate=paper,{_TAUS})"),
    "partrep-figure-7": _partrep(
        "arc-challenge", "partrep(gate=paper,connector=natural|chatml|both|none|xml|technical)"
    ),
}
