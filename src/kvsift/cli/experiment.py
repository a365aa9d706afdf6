"""What `kvsift eval` does: every check that it can, then the run, then the report."""

import contextlib
import dataclasses
import functools
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvsift.cli import gate
from kvsift.cli import options as shared
from kvsift.cli.report import DEFAULT_TOLERANCE, report
from kvsift.cli.terminal import progress, say
from kvsift.errors import KvsiftError, require_choice, require_count, require_number
from kvsift.evaluate.folder import RunFolder
from kvsift.evaluate.presets import GATE_CORPUS, PRESETS
from kvsift.io.disk import held, require_folder, write_whole

if TYPE_CHECKING:
    from kvsift.evaluate.settings import Setting
    from kvsift.evaluate.tasks.catalogue import Tasks
    from kvsift.evaluate.tasks.distinct import DistinctPrompts
    from kvsift.evaluate.tasks.documents import Documents
    from kvsift.models.loading import Checkpoint
    from kvsift.workers.local import Workers

_WRITTEN_QUESTIONS = 100


class Filled(NamedTuple):
    """What a command ran. Its folder may hold more, from earlier commands."""

    settings: "list[Setting]"
    tasks: "Tasks"
    context: int | None


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """The command's options."""

    tasks: list[str]
    model: str | None
    output: Path
    policy: list[str]
    budget: list[str]
    repeat: list[str] = field(default_factory=list)
    chunk: list[str]
    cache_bits: list[str]
    hold: bool
    renumber: bool = False
    data: Path | None = None
    samples: int | None
    seed: int
    question: str
    metric: str = "contains"
    max_new_tokens: int | None
    shorten_to_fit: bool = False
    """Whether `max_new_tokens` gives way where a prompt leaves less room."""
    distinct: "DistinctPrompts | None" = None
    num_beams: int = 1
    time: int | None = None
    baseline: str = "full"
    tolerance: float = DEFAULT_TOLERANCE
    loading: dict[str, Any]
    templating: dict[str, Any]
    ray: str | None
    workers: int | None
    questions: Path | None = None
    gates: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A preset's, to be trained first."""

    def __post_init__(self) -> None:
        require_choice("--question", self.question, ("in-view", "before"))
        require_number("--tolerance", self.tolerance, 0, 100)
        counts = {"samples": 1, "seed": 0, "max_new_tokens": 1, "num_beams": 1, "time": 0}
        for name, least in counts.items():
            if (value := getattr(self, name)) is not None:
                require_count(f"--{name.replace('_', '-')}", value, least)
        if self.data is not None and not self.data.is_dir():
            raise KvsiftError(f"--data {self.data} is not a folder.")

    def run(self) -> None:
        from kvsift.evaluate.tasks.catalogue import PastContextError

        try:
            self.fill()
        except PastContextError as error:
            raise KvsiftError(f"{error} Shorten it, or add --renumber.") from error
        report(self.output, self.baseline, self.tolerance)

    def fill(self, budgets_for: Callable[[int], list[str]] | None = None) -> Filled:
        """`budgets_for` chooses the budgets, given the longest prompt's tokens."""
        if self.model is None:
            raise KvsiftError("Name a model with --model.")
        from kvsift.evaluate.manifest import Manifest
        from kvsift.evaluate.runner import Runner
        from kvsift.evaluate.settings import modes, sweep
        from kvsift.evaluate.sweep import Conditions
        from kvsift.evaluate.tasks import catalogue
        from kvsift.evaluate.tasks.source import Source
        from kvsift.models.support import Context
        from kvsift.workers.local import open_workers

        named = catalogue.named(self.tasks, self.questions)
        with shared.scorers_here():
            each_mode = modes(self.chunk, self.cache_bits, self.hold, self.renumber)
            settings = sweep(self.policy, self.budget, self.repeat, each_mode)
        folder = RunFolder(self.output)
        folder.require_ours()
        earlier = folder.manifest() or {"settings": {}}
        labels = dict.fromkeys([*earlier["settings"], *(setting.label for setting in settings)])
        require_choice("baseline", self.baseline, labels)
        evicts = any(setting.plan.evicts for setting in settings)
        checkpoint = shared.open_checkpoint(
            self.model, evicts=evicts, **self.loading, **self.templating
        )
        source = Source(
            prompts=checkpoint.prompts,
            context=Context.of(checkpoint.config).under(each_mode[0]).length,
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
            def hold() -> None:
                require_folder(folder.path)
                stack.enter_context(held(folder.path, "evaluation"))

            @functools.cache
            def workers() -> "Workers":
                hold()
                opened = stack.enter_context(open_workers(checkpoint, self.ray, self.workers))
                say(f"Loading {self.model}. The run is kept in {folder.path}, and resumes.")
                return opened

            writing = functools.partial(self._questions, folder, workers)
            tasks = catalogue.load(
                named,
                source,
                self.metric,
                self.max_new_tokens,
                writing,
                shorten_to_fit=self.shorten_to_fit,
                distinct=self.distinct,
            )
            if budgets_for is not None:
                longest = max(source.tokens(own) for each in tasks.values() for own in each)
                with shared.scorers_here():
                    settings = sweep(self.policy, budgets_for(longest), self.repeat, each_mode)
            hold()
            manifest = Manifest(folder)
            manifest.take_request(checkpoint, conditions, self.seed, tasks)
            self._train_gates(checkpoint, folder)
            _check_settings(checkpoint, settings, folder)
            runner = Runner(folder, workers(), conditions, tasks, settings)
            runner.begin(manifest)
            with progress() as show:
                runner.score(show)
            if self.time:
                say(f"Timing {len(settings)} settings, each alone")
                runner.time(self.time)
        return Filled(settings, tasks, source.context)

    def _questions(
        self, folder: RunFolder, workers: "Callable[[], Workers]", documents: "Documents"
    ) -> list[str]:
        """Written once, so that a run resumes with the same ones."""
        from kvsift.evaluate.tasks.documents import questions_in
        from kvsift.evaluate.tasks.written_questions import write_questions

        path, count = folder.questions_about(documents.text), self.samples or _WRITTEN_QUESTIONS
        known = questions_in(path) if path.exists() else []
        if len(known) < count:
            own = workers()
            say(f"Writing {count - len(known)} questions about {documents.name} into {path}")
            if not (known := own.call(write_questions, documents.text, known, count, self.seed)):
                raise KvsiftError(
                    "The model wrote no question that the text answers. Give some with --questions."
                )
            write_whole(path, "\n".join([*known, ""]).encode())
        return known

    def _train_gates(self, checkpoint: "Checkpoint", folder: RunFolder) -> None:
        lacking = {
            n: o for n, o in self.gates.items() if not (folder.gates / f"{n}.safetensors").exists()
        }
        own_corpus = self.data is not None and (self.data / "corpus").is_dir()
        corpus = (
            {"sources": [str(self.data / "corpus")]} if self.data and own_corpus else GATE_CORPUS
        )
        layers, work = checkpoint.config.get_text_config().num_hidden_layers, folder.gates / "work"
        for name, options in lacking.items():
            say(f"Training the gate {name!r}")
            options = dict(options, **corpus, **self.loading, ray=self.ray, workers=self.workers)
            if "depth" in options:
                options["layer"] = str(max(1, round(options.pop("depth") * layers)))
            target = folder.gates / f"{name}.safetensors"
            with contextlib.redirect_stdout(sys.stderr):
                gate.train(model=checkpoint.name, output=target, work=work, **options)
        if lacking:
            shutil.rmtree(work, ignore_errors=True)


def _check_settings(checkpoint: "Checkpoint", settings: "list[Setting]", folder: RunFolder) -> None:
    from kvsift.cli.checks import check_method, check_policy
    from kvsift.evaluate.repeaters import method_of

    for setting in settings:
        check_policy(checkpoint, setting.plan.policy)
    for setting in {setting.repeat: setting for setting in settings}.values():
        picker = setting.picker and shared.open_checkpoint(setting.picker, evicts=False)
        check_method(picker or checkpoint, method_of(setting, folder.gates))


def run_preset(name: str, given: Experiment) -> None:
    """Each model's run is a folder of its own. What the user gave stands before the preset's."""
    require_choice("preset", name, PRESETS)
    preset = PRESETS[name]
    dtype = preset.dtype if given.loading["dtype"] == "auto" else given.loading["dtype"]
    for model in [given.model] if given.model else preset.models:
        dataclasses.replace(
            given,
            model=model,
            output=given.output if given.model else given.output / model.rpartition("/")[2],
            tasks=given.tasks or [preset.tasks],
            policy=given.policy or [preset.policy],
            budget=given.budget or [preset.budget],
            repeat=given.repeat or [preset.repeat],
            time=preset.time if given.time is None else given.time,
            loading=given.loading | {"dtype": dtype},
            gates=preset.gates,
        ).run()
