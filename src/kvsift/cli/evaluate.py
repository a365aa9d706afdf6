"""Defines `kvsift eval` and `kvsift report`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.preset_gates import PresetGates
from kvsift.cli.terminal import aligned, inert, progress, say, write
from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.evaluate.folder import (
    EXAMPLES,
    FOR_PRINT,
    PAGE,
    RESULTS,
    RunFolder,
    graphkv_reading,
    label_of,
)
from kvsift.evaluate.presets import PRESETS
from kvsift.io.disk import held, require_folder, write_atomically
from kvsift.io.text_files import read_text

if TYPE_CHECKING:
    from kvsift.engine.checkpoint import Checkpoint
    from kvsift.evaluate.settings import Setting
    from kvsift.evaluate.tasks.catalogue import DistinctPrompts, Tasks
    from kvsift.evaluate.tasks.user_dataset import Documents
    from kvsift.workers.local import Workers

_TASKS_HELP = (
    "Documents; a log of requests; a table of context, question and answers; or shapes, "
    "needle, ruler, ruler/NAME, "
    "longbench, longbench/NAME, arc-challenge, arc-easy, openbookqa, sciq, mmlu, mmlu-pro, medqa, "
    "gsm8k, name-index, middle-match, continuation. Options go in brackets: 'ruler(length=8192)'."
)
_POLICY_HELP = "With commas between. An option may take several values: 'snapkv(window=16|32)'."
_PRESET_HELP = f"A paper's experiment, in place of tasks and settings: {', '.join(PRESETS)}."
_SMALL_HELP = "Run the preset's small form, which takes minutes on a laptop."
_GATE_TOKENS_HELP = "Train a preset's gates on this many tokens, even where a shipped one fits."
_METRIC_HELP = "For your own data: contains, exact, f1, rouge-l or number."
_DEFAULT_OUTPUT = Path("kvsift-run")
_DEFAULT_TOLERANCE = 2.0
_WRITTEN_QUESTIONS = 100

Several = list[str] | None
Baseline = Annotated[str, Option(help="The setting that differences are from, as tables name it.")]
Tolerance = Annotated[float, Option(help="The points of score that a smaller cache may lose.")]


class Scored(NamedTuple):
    """The settings and tasks that one command ran. Its folder may hold earlier ones too."""

    settings: "list[Setting]"
    tasks: "Tasks"
    context: int | None


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A comparison of settings on one model. Its `Annotated` fields are the flags of `eval`."""

    tasks: Annotated[Several, Argument(metavar="TASK...", help=_TASKS_HELP)] = None
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")] = _DEFAULT_OUTPUT
    questions: shared.Questions = None
    policy: Annotated[Several, Option(help=_POLICY_HELP)] = None
    budget: Annotated[Several, Option(help="With commas between: 64,128,25%.")] = None
    repeat: Annotated[Several, Option(help="Likewise: 'full,partrep(tau=0.15|0.3)'.")] = None
    chunk: Annotated[Several, Option(help="Likewise: none,512.")] = None
    cache_bits: Annotated[Several, Option(help="Likewise: none,8,4.")] = None
    hold: shared.Hold = False
    renumber: shared.Renumber = False
    data: Annotated[Path | None, Option(help="Read named tasks here, not from the Hub.")] = None
    samples: Annotated[int | None, Option(help="The most examples of each task.")] = None
    seed: Annotated[int, Option(help="For drawing and generating examples.")] = 0
    question: Annotated[str, Option(help="Cut with it 'in-view', or 'before' it.")] = "in-view"
    metric: Annotated[str, Option(help=_METRIC_HELP)] = "contains"
    max_new_tokens: Annotated[int | None, Option(help="In place of each task's own.")] = None
    num_beams: shared.NumBeams = 1
    time: Annotated[int | None, Option(metavar="ROUNDS", help="Time each setting alone.")] = None
    baseline: Baseline = "full"
    tolerance: Tolerance = _DEFAULT_TOLERANCE
    chat_template: shared.ChatTemplate = None
    loading: shared.Loading
    cluster: shared.Cluster
    shorten_to_fit: bool = False
    """Whether `max_new_tokens` is lowered where a prompt leaves less room in the context."""
    distinct: "DistinctPrompts | None" = None
    adds_bases: bool = True
    """Whether a refinement's base runs too, even if `policy` does not list it."""
    gates: PresetGates | None = None

    def __post_init__(self) -> None:
        require_choice("--question", self.question, ("in-view", "before"))
        require_number("--tolerance", self.tolerance, 0, 100)
        counts = {"samples": 1, "seed": 0, "max_new_tokens": 1, "num_beams": 1, "time": 0}
        for name, minimum in counts.items():
            if (value := getattr(self, name)) is not None:
                require_count(f"--{name.replace('_', '-')}", value, minimum)
        if self.data is not None and not self.data.is_dir():
            raise KvsiftError(f"--data {self.data} is not a folder.")

    def run(self) -> None:
        from kvsift.evaluate.tasks.catalogue import PastContextError

        try:
            self.score()
        except PastContextError as error:
            raise KvsiftError(f"{error} Shorten it, or add --renumber.") from error
        report(self.output, self.baseline, self.tolerance)

    def score(self, budgets_for: Callable[[int], list[str]] | None = None) -> Scored:
        """Runs what the folder lacks. `budgets_for` picks budgets from the longest prompt."""
        if self.loading.model is None:
            raise KvsiftError("Name a model with --model.")
        from kvsift.evaluate.manifest import Manifest
        from kvsift.evaluate.runner import Runner
        from kvsift.evaluate.settings import modes, sweep, with_bases
        from kvsift.evaluate.sweep import Conditions
        from kvsift.evaluate.tasks import catalogue
        from kvsift.evaluate.tasks.source import Source
        from kvsift.workers.local import open_workers

        named = catalogue.named(self.tasks or [], self.questions)
        all_modes = modes(self.chunk or [], self.cache_bits or [], self.hold, self.renumber)
        folder = RunFolder(self.output)
        folder.require_ours()
        earlier = folder.manifest() or {"settings": {}}
        reading = graphkv_reading(earlier)

        def settings_at(budgets: list[str]) -> "list[Setting]":
            with shared.own_code_here():
                policies = with_bases(self.policy or []) if self.adds_bases else self.policy
                return sweep(policies or [], budgets, self.repeat or [], all_modes, reading)

        settings = settings_at(self.budget or [])
        labels = dict.fromkeys([*earlier["settings"], *(setting.label for setting in settings)])
        require_choice("baseline", label_of(self.baseline), labels)
        template = None if self.chat_template is None else read_text(self.chat_template)
        checkpoint = self.loading.open(any(setting.plan.evicts for setting in settings), template)
        source = Source(
            prompts=checkpoint.prompts,
            context=checkpoint.context.under(all_modes[0]).length,
            data=self.data,
            samples=self.samples,
            seed=self.seed,
        )
        conditions = Conditions(
            before_question=self.question == "before",
            beams=self.num_beams,
            gates=folder.gates.resolve(),
        )
        with contextlib.ExitStack() as stack:

            @functools.cache
            def lock_folder() -> None:
                require_folder(folder.path)
                stack.enter_context(held(folder.path, "evaluation"))

            @functools.cache
            def workers() -> "Workers":
                lock_folder()
                ray, count = self.cluster.ray, self.cluster.workers
                opened = stack.enter_context(open_workers(checkpoint, ray, count))
                say(f"Loading {checkpoint.name}. The run is kept in {folder.path}, and resumes.")
                return opened

            tasks = catalogue.load(
                named,
                source,
                self.metric,
                self.max_new_tokens,
                functools.partial(self._questions, folder, workers),
                shorten_to_fit=self.shorten_to_fit,
                distinct=self.distinct,
            )
            if budgets_for is not None:
                longest = max(source.tokens(example) for task in tasks.values() for example in task)
                settings = settings_at(budgets_for(longest))
            lock_folder()
            manifest = Manifest(folder)
            manifest.take_request(checkpoint, conditions, self.seed, tasks)
            if self.gates:
                training = self.loading, self.cluster, self.data
                self.gates.provide(settings, folder.gates, checkpoint, *training)
            _check_settings(checkpoint, settings, folder)
            runner = Runner(folder, workers(), conditions, tasks, settings)
            runner.begin(manifest)
            with progress() as show:
                runner.score(show)
            if self.time:
                say(f"Timing {len(settings)} settings, each alone")
                runner.time(self.time)
        return Scored(settings, tasks, source.context)

    def _questions(
        self, folder: RunFolder, workers: "Callable[[], Workers]", documents: "Documents"
    ) -> list[str]:
        """Returns questions about `documents`. The model writes them once, so a run can resume."""
        from kvsift.evaluate.tasks.user_dataset import questions_in
        from kvsift.evaluate.tasks.written_questions import write_questions

        path, count = folder.questions_about(documents.text), self.samples or _WRITTEN_QUESTIONS
        questions = questions_in(path) if path.exists() else []
        if len(questions) < count:
            pool = workers()
            say(f"Writing {count - len(questions)} questions about {documents.name} into {path}")
            questions = pool.call(write_questions, documents.text, questions, count, self.seed)
            if not questions:
                raise KvsiftError(
                    "The model wrote no question that the text answers. Give some with --questions."
                )
            write_atomically(path, "\n".join([*questions, ""]).encode())
        return questions


def _check_settings(checkpoint: "Checkpoint", settings: "list[Setting]", folder: RunFolder) -> None:
    from kvsift.cli.checks import check_method
    from kvsift.evaluate.repeaters import method_of

    for setting in settings:
        checkpoint.require(setting.plan.policy)
    for setting in {setting.repeat: setting for setting in settings}.values():
        picker = setting.picker and shared.Loading(model=setting.picker).open(evicts=False)
        check_method(picker or checkpoint, method_of(setting, folder.gates))


def evaluate(
    *,
    model: Annotated[str | None, Option(help=shared.MODEL_HELP)] = None,
    preset: Annotated[str | None, Option(metavar="NAME", help=_PRESET_HELP)] = None,
    small: Annotated[bool, Option("--small", help=_SMALL_HELP)] = False,
    gate_tokens: Annotated[int | None, Option(help=_GATE_TOKENS_HELP)] = None,
    experiment: Experiment,
) -> None:
    """Compare settings on a model and tasks. The same command resumes, or adds to, its run."""
    shared.require_eval_extra("eval")
    if preset is None:
        if small or gate_tokens is not None:
            raise KvsiftError(f"{'--small' if small else '--gate-tokens'} needs a --preset.")
        return experiment.run()
    require_choice("preset", preset, PRESETS)
    # The user's flags override the preset's, and each of a preset's models gets its own folder.
    paper, loading = PRESETS[preset].small_form() if small else PRESETS[preset], experiment.loading
    gates = PresetGates(options=paper.gates, default_tokens=paper.gate_tokens, tokens=gate_tokens)
    given = {name: getattr(experiment, name) for name in ("samples", "max_new_tokens", "time")}
    counts = {name: getattr(paper, name) if n is None else n for name, n in given.items()}
    dtype = paper.dtype if loading.dtype == "auto" else loading.dtype
    for name in [model] if model else paper.models:
        dataclasses.replace(
            experiment,
            output=experiment.output if model else experiment.output / name.rpartition("/")[2],
            tasks=experiment.tasks or [paper.tasks],
            policy=experiment.policy or [paper.policy],
            budget=experiment.budget or [paper.budget],
            repeat=experiment.repeat or [paper.repeat],
            loading=dataclasses.replace(loading, model=name, dtype=dtype),
            gates=gates,
            **counts,
        ).run()


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that kvsift eval wrote.")],
    baseline: Baseline = "full",
    tolerance: Tolerance = _DEFAULT_TOLERANCE,
) -> None:
    """Print a run's tables, and write its files again. It needs no model."""
    shared.require_eval_extra("report")
    from kvsift.report import tables
    from kvsift.report.run_page import write_report
    from kvsift.report.summary import Summary

    summary = Summary(RunFolder(run), baseline, tolerance)
    optional = tables.refinement_table(summary), tables.timing_table(summary)
    printed = [*tables.score_tables(summary), *filter(None, optional)]
    laid_out = (f"{table.title}\n{aligned([table.header, *table.rows])}" for table in printed)
    parts = [tables.conditions(summary), *laid_out, "\n".join(tables.findings(summary))]
    write(inert("\n\n".join(filter(None, parts))) + "\n")
    write_report(summary)
    say(f"Wrote {run / PAGE}, {RESULTS}, {EXAMPLES}, and tables and plots in {FOR_PRINT}")
