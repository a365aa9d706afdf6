"""The experiments of the GraphKV and PartRep papers, named by their tables and figures."""

from dataclasses import dataclass, field, replace
from typing import Any

from kvsift.gate.recipe import Recipe

GATE_CORPUS = {"sources": ["HuggingFaceFW/fineweb-edu"], "subset": "sample-10BT"}
PAPER_GATE: dict[str, dict[str, Any]] = {"paper": {}}

_LLAMA_2 = "meta-llama/Llama-2-7b-chat-hf"
_LLAMA_3 = "meta-llama/Meta-Llama-3-8B-Instruct"
_MISTRAL = "mistralai/Mistral-7B-Instruct-v0.2"
_QWEN = "Qwen/Qwen2.5-3B-Instruct"
_LLAMA_3_2 = "meta-llama/Llama-3.2-3B-Instruct"
_GEMMA = "google/gemma-4-E4B-it"
_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LESS_SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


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
    samples: int | None = None
    max_new_tokens: int | None = None
    gates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The gates that it needs, with their options. `depth` is a share of the model's layers."""
    gate_tokens: int = Recipe.tokens
    small: dict[str, Any]
    """The fields that the small form changes, beyond what every small form does."""

    def small_form(self) -> "Preset":
        """Returns the same comparison on a small model, with fewer and shorter examples."""
        common: dict[str, Any] = {"models": (_SMALL,), "dtype": "auto", "time": min(self.time, 1)}
        common |= {"max_new_tokens": 32, "gate_tokens": 20_000}
        return replace(self, **common | self.small)


def _longbench(names: str, options: str = "") -> str:
    tasks = [f"longbench/{name}" for name in names.split()] or ["longbench"]
    return ",".join(task + options for task in tasks)


def _on_longbench(names: str, policy: str, **options: Any) -> Preset:
    """Returns a preset on some of LongBench's tasks, or on all if `names` is empty."""
    small = {"tasks": _longbench(names, "(length=1024)"), "budget": "128", "samples": 2}
    defaults: dict[str, Any] = {"models": (_LLAMA_3,), "budget": "512"}
    options["small"] = small | options.get("small", {})
    return Preset(**defaults | options, tasks=_longbench(names), policy=policy)


def _partrep(tasks: str, repeat: str, **options: Any) -> Preset:
    defaults: dict[str, Any] = {"models": (_QWEN,), "gates": PAPER_GATE, "dtype": "bfloat16"}
    options.setdefault("small", {"samples": 30})
    return Preset(**defaults | options, tasks=tasks, repeat=repeat)


_MAIN_POLICIES = ",".join(
    f"{base},graphkv:{base}" for base in ("knorm(skip_layers=2)", "snapkv", "pyramidkv")
)
_SIX_QA = "narrativeqa qasper multifieldqa_en hotpotqa 2wikimqa musique"
_SEVEN_EXAMS = "arc-challenge,openbookqa,mmlu,medqa,sciq,mmlu-pro,gsm8k"
_BASELINES = "full,summary,llmlingua,llmlingua-full,echo,full-h2o,partrep(gate=paper)"
_LONG_PARTREP = "partrep(gate=paper,tau=0.3,window=neighbours)"
_TAUS = (0.05, 0.1, 0.15, 0.3, 0.5, 0.7, 0.9)
_EACH_TAU = f"tau={'|'.join(map(str, _TAUS))}"

PRESETS = {
    "graphkv-table-1": _on_longbench("", _MAIN_POLICIES, models=(_LLAMA_2, _LLAMA_3, _MISTRAL)),
    "graphkv-table-2": _on_longbench(
        "", "graphkv(signal=none|decay|enhance|evict):pyramidkv", budget="128"
    ),
    "graphkv-table-3": _on_longbench("qmsum", _MAIN_POLICIES, time=3),
    "graphkv-table-5": Preset(
        models=(_LLAMA_3,),
        tasks="needle(length=8000)",
        policy="graphkv:snapkv",
        budget="128,512,2048",
        time=1,
        small={"tasks": "needle(length=1024,lengths=1)", "budget": "64,128,512"},
    ),
    "graphkv-table-6": _on_longbench(
        _SIX_QA, "pyramidkv,graphkv(sources=0.1|0.3|0.5|0.7|1.0):pyramidkv"
    ),
    "graphkv-figure-4": Preset(
        models=(_LLAMA_3,),
        tasks="needle(kind=sentence,length=8000,lengths=16,depths=11)",
        policy="snapkv,graphkv:snapkv,pyramidkv,graphkv:pyramidkv",
        budget="128",
        small={"tasks": "needle(kind=sentence,length=2048,lengths=3,depths=5)"},
    ),
    "graphkv-figure-5": _on_longbench(
        _SIX_QA,
        "pyramidkv,graphkv(neighbours=1|4|16|64):pyramidkv,graphkv(max_neighbours=2|4|8):pyramidkv",
        # A cap on the adaptive count does nothing to a short prompt.
        small={"tasks": _longbench(_SIX_QA, "(length=4096)")},
    ),
    "graphkv-figure-6": _on_longbench(
        _SIX_QA,
        ",".join(f"graphkv(rounds=0|1|2|3):{b}" for b in ("cake", "h2o", "pyramidkv", "snapkv")),
    ),
    "graphkv-figure-8": _on_longbench(
        "hotpotqa 2wikimqa musique lcc repobench-p",
        "pyramidkv,graphkv(similarity=qq|qk|kk|kv|vv):pyramidkv",
    ),
    "partrep-table-1": _partrep(
        _SEVEN_EXAMS, _BASELINES, small={"samples": 3, "max_new_tokens": 128}
    ),
    "partrep-table-2": _partrep(
        "mmlu",
        "full,llmlingua,partrep(gate=paper)",
        models=(_QWEN, _LLAMA_3_2, _GEMMA),
        small={"models": (_SMALL, _LESS_SMALL), "samples": 15},
    ),
    "partrep-table-3": _partrep(
        "ruler(length=4096|8192|16000)",
        f"full,llmlingua(tau=0.3),{_LONG_PARTREP}",
        small={
            "tasks": "ruler/niah_single_2(length=512|1024),ruler/vt(length=512|1024)",
            "samples": 2,
        },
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
        "needle(length=16000,lengths=8,depths=1)",
        "full,partrep(gate=paper)",
        small={"tasks": "needle(length=2048,lengths=4,depths=1)"},
    ),
    "partrep-figure-4": _partrep(
        "arc-challenge",
        f"partrep(selector=surprisal|low-loss|random|attention,{_EACH_TAU})",
        gates={},
        small={"samples": 10},
    ),
    "partrep-figure-5": _partrep(
        "arc-challenge",
        f"partrep(gate={'|'.join(f'depth-{n}of6' for n in range(1, 6))})",
        gates={f"depth-{n}of6": {"depth": n / 6} for n in range(1, 6)},
        time=3,
    ),
    "partrep-figure-6": _partrep(
        "arc-challenge",
        f"partrep(gate=for-tau,{_EACH_TAU})",
        gates={f"for-tau-{tau}": {"tau": tau} for tau in _TAUS},
    ),
    "partrep-figure-7": _partrep(
        "arc-challenge", "partrep(gate=paper,connector=natural|chatml|both|none|xml|technical)"
    ),
}
