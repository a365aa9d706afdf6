"""The experiments, on the largest models that two cores can take. Their sizes are fixed here."""

from typing import NamedTuple

BUDGET = 128
READINGS = {
    "Eq. 5's product": "combine=product",
    "Algorithm 2's overwriting": "combine=overwrite",
    "A coefficient of 0.3": "combine=product,coefficient=0.3",
    "A coefficient of 0.1": "combine=product,coefficient=0.1",
}
CHOSEN = READINGS["A coefficient of 0.1"]
"""What `report.choice` picks from `graphkv-choice`. The other experiments then test it."""
KNORM = "knorm(skip_layers=2)"
NEIGHBOURS = ("adaptive", "8")

_SIX_QA = ("narrativeqa", "qasper", "multifieldqa_en", "hotpotqa", "2wikimqa", "musique")
_SIX_EXAMS = ("arc-challenge", "openbookqa", "mmlu", "medqa", "sciq", "mmlu-pro")
_REPETITIONS = ("full", "partrep(selector=gate)", "partrep(selector=random)", "auto")


class Experiment(NamedTuple):
    model: str
    tasks: list[str]
    options: list[str]
    """The other arguments of `kvsift eval`."""
    examples: int


def graphkv(base: str, reading: str, signal: str = "decay", neighbours: str = "8") -> str:
    return f"graphkv({reading},signal={signal},neighbours={neighbours}):{base}"


def _policies(*policies: str) -> list[str]:
    return [f"--budget={BUDGET}", *(f"--policy={policy}" for policy in dict.fromkeys(policies))]


def _confirming(*bases: str) -> list[str]:
    """Returns the chosen reading over each base and over `auto`, and each reading over SnapKV."""
    chosen = [graphkv(base, CHOSEN, neighbours=count) for base in bases for count in NEIGHBOURS]
    others = [graphkv("snapkv", reading) for reading in READINGS.values()]
    return [*bases, *chosen, *others, "auto", graphkv("auto", CHOSEN)]


def _exams(first: str) -> Experiment:
    options = ["--no-thinking", "--samples=34", *(f"--repeat={name}" for name in _REPETITIONS)]
    return Experiment("SmolLM3-3B", [f"{name}(first={first})" for name in _SIX_EXAMS], options, 204)


EXPERIMENTS = {
    "graphkv-choice": Experiment(
        "SmolLM2-360M-Instruct",
        [
            "ruler/qa_1(length=2048)",
            "ruler/qa_2(length=2048)",
            "needle(kind=sentence,length=2048,lengths=1,depths=10)",
        ],
        [
            "--samples=40",
            "--seed=1",
            *_policies(
                "snapkv",
                *(graphkv("snapkv", r, s) for r in READINGS.values() for s in ("decay", "enhance")),
                graphkv("snapkv", "combine=product", "evict"),
            ),
        ],
        120,
    ),
    "graphkv-longbench": Experiment(
        "SmolLM2-1.7B-Instruct",
        [f"longbench/{name}(length=2000)" for name in _SIX_QA],
        _policies(
            *_confirming(KNORM, "snapkv", "pyramidkv"),
            *(graphkv("snapkv", CHOSEN, s, n) for s in ("enhance", "evict") for n in NEIGHBOURS),
        ),
        75,
    ),
    "graphkv-needles": Experiment(
        "SmolLM2-1.7B-Instruct",
        ["needle(kind=sentence,length=4000,lengths=4,depths=10)"],
        _policies(*_confirming("snapkv", "pyramidkv")),
        40,
    ),
    "partrep-question-first": _exams("question"),
    "partrep-options-first": _exams("options"),
}
