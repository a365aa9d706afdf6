"""`kvsift eval`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.report import DEFAULT_TOLERANCE, Baseline, Tolerance, require_eval_extra
from kvsift.evaluate.presets import PRESETS

_TASKS_HELP = (
    "Documents; a log of chat requests; a table of context, question and answers; or shapes, "
    "needle, ruler, ruler/NAME, "
    "longbench, longbench/NAME, arc-challenge, arc-easy, openbookqa, sciq, mmlu, mmlu-pro, medqa, "
    "gsm8k, name-index, middle-match, continuation. Options go in brackets: 'ruler(length=8192)'."
)
_POLICY_HELP = "With commas between. An option may take several values: 'snapkv(window=16|32)'."
_PRESET_HELP = f"A paper's experiment, in place of tasks and settings: {', '.join(PRESETS)}."

Several = list[str] | None


def evaluate(
    tasks: Annotated[Several, Argument(metavar="TASK...", help=_TASKS_HELP)] = None,
    model: Annotated[str | None, Option(help="A name on the Hub, or a folder.")] = None,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")] = Path(
        "kvsift-run"
    ),
    questions: shared.Questions = None,
    policy: Annotated[Several, Option(help=_POLICY_HELP)] = None,
    budget: Annotated[Several, Option(help="With commas between: 64,128,25%.")] = None,
    repeat: Annotated[Several, Option(help="Likewise: 'full,partrep(tau=0.15|0.3)'.")] = None,
    chunk: Annotated[Several, Option(help="Likewise: none,512.")] = None,
    cache_bits: Annotated[Several, Option(help="Likewise: none,8,4.")] = None,
    hold: shared.Hold = False,
    renumber: shared.Renumber = False,
    preset: Annotated[str | None, Option(metavar="NAME", help=_PRESET_HELP)] = None,
    data: Annotated[Path | None, Option(help="Read named tasks here, not from the Hub.")] = None,
    samples: Annotated[int | None, Option(help="The most examples of each task.")] = None,
    seed: Annotated[int, Option(help="For drawing and generating examples.")] = 0,
    question: Annotated[str, Option(help="Cut with it 'in-view', or 'before' it.")] = "in-view",
    metric: Annotated[
        str, Option(help="For your own data: contains, exact, f1, rouge-l or number.")
    ] = "contains",
    max_new_tokens: Annotated[int | None, Option(help="In place of each task's own.")] = None,
    num_beams: Annotated[int, Option(help="Search with this many beams.")] = 1,
    time: Annotated[int | None, Option(metavar="ROUNDS", help="Time each setting alone.")] = None,
    baseline: Baseline = "full",
    tolerance: Tolerance = DEFAULT_TOLERANCE,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
    ray: shared.Ray = None,
    workers: shared.WorkerCount = None,
) -> None:
    """Compare settings on a model and tasks. The same command resumes, or adds to, its run."""
    require_eval_extra("eval")
    from kvsift.cli.experiment import Experiment, run_preset

    experiment = Experiment(
        tasks=tasks or [],
        questions=questions,
        model=model,
        output=output,
        policy=policy or [],
        budget=budget or [],
        repeat=repeat or [],
        chunk=chunk or [],
        cache_bits=cache_bits or [],
        hold=hold,
        renumber=renumber,
        data=data,
        samples=samples,
        seed=seed,
        question=question,
        metric=metric,
        max_new_tokens=max_new_tokens,
        num_beams=num_beams,
        time=time,
        baseline=baseline,
        tolerance=tolerance,
        loading={
            "device": device,
            "dtype": dtype,
            "revision": revision,
            "adapter": adapter,
            "quantize": quantize,
        },
        templating=shared.templating(thinking, template_args),
        ray=ray,
        workers=workers,
    )
    if preset is None:
        experiment.run()
    else:
        run_preset(preset, experiment)
