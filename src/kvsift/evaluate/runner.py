"""Runs the examples and timings that a run's folder does not yet hold."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import OUT_OF_MEMORY, Record, RunFolder
from kvsift.evaluate.manifest import Manifest
from kvsift.evaluate.repeaters import repeater_of, selector_of
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.sweep import Conditions, sweep_example
from kvsift.evaluate.tasks.catalogue import Tasks
from kvsift.evaluate.timing import TIMED_TOKENS, time_settings
from kvsift.eviction.scorer import traits
from kvsift.workers.local import Loaded, Progress, Workers

_SHOWN_CHARACTERS = 600


@dataclass(frozen=True)
class Runner:
    folder: RunFolder
    workers: Workers
    conditions: Conditions
    tasks: Tasks
    settings: Sequence[Setting]

    def begin(self, manifest: Manifest) -> None:
        """Loads the model, and refuses a model or gate other than the one that the run records."""
        manifest.take_model(self.workers.describe())
        gates = self.workers.call(_gate_checksums, self.conditions, self.settings)
        manifest.take_settings(self.settings, gates)
        manifest.save()

    def score(self, progress: Progress) -> None:
        examples = _in_running_order(self.tasks)
        waiting = [
            (task, number, example, missing)
            for task, number, example in examples
            if (missing := self._missing_settings(task, number))
        ]
        done = len(examples) - len(waiting)
        progress("Examples", done, len(examples))
        jobs = ((self.conditions, example, missing) for *_, example, missing in waiting)
        for index, outcomes in self.workers.map(sweep_example, jobs):
            task, number, example, missing = waiting[index]
            record = self.folder.record(task, number) or _record(task, number, example)
            record["outcomes"] |= {setting.label: outcomes[setting.label] for setting in missing}
            self.folder.save_record(task, number, record)
            done += 1
            progress("Examples", done, len(examples))

    def time(self, rounds: int) -> None:
        """Times every setting on the example of median length, unless that has been done."""
        examples = sorted(_numbered(self.tasks), key=lambda entry: len(entry[2].context))
        task, number, example = examples[len(examples) // 2]
        subject = {"task": task, "example": number, "new_tokens": TIMED_TOKENS, "rounds": rounds}
        saved = self.folder.timings() or {"settings": {}}
        labels = {setting.label for setting in self.settings}
        if not (subject.items() <= saved.items() and labels <= saved["settings"].keys()):
            job = self.conditions, example, list(self.settings), rounds
            self.folder.save_timings(subject | {"settings": self.workers.call(time_settings, *job)})

    def _missing_settings(self, task: str, number: int) -> list[Setting]:
        """Returns the settings that an example has no outcome for, or that ran out of memory."""
        outcomes = (self.folder.record(task, number) or {}).get("outcomes", {})
        done = {label for label in outcomes if outcomes[label].get("failure") != OUT_OF_MEMORY}
        return [setting for setting in self.settings if setting.label not in done]


def _numbered(tasks: Tasks) -> list[tuple[str, int, Example]]:
    return [(task, *numbered) for task in tasks for numbered in enumerate(tasks[task])]


def _in_running_order(tasks: Tasks) -> list[tuple[str, int, Example]]:
    """Returns each example with its task and number, in the order in which they should run.

    The tasks take turns, so that an interrupted run has some of each and its estimate is fair.
    But examples on one document run together, and are marked so that it is prefilled once.
    """
    groups: dict[object, list[tuple[str, int, Example]]] = defaultdict(list)
    for task, number, example in sorted(_numbered(tasks), key=lambda entry: entry[1]):
        # A later turn may continue the earlier turn's cut cache, and not the uncut document.
        is_first_turn = all(message["role"] != "assistant" for message in example.messages)
        can_share = is_first_turn and example.context.strip()
        key = (example.history, example.context, example.chat) if can_share else (task, number)
        groups[key].append((task, number, example))
    return [
        (task, number, replace(example, shares_context=len(group) > 1))
        for group in groups.values()
        for task, number, example in group
    ]


def _record(task: str, number: int, example: Example) -> Record:
    # A short prompt is shown whole. For a long one, the question identifies the example.
    whole = example.context + example.question
    shown = whole if len(whole) <= _SHOWN_CHARACTERS else example.question or whole
    return {
        "task": task,
        "example": number,
        "digest": example.digest,
        "question": shown[-_SHOWN_CHARACTERS:],
        "answers": example.answers,
        "facets": example.facets,
        "outcomes": {},
    }


def _gate_checksums(
    loaded: Loaded, conditions: Conditions, settings: Sequence[Setting]
) -> list[str | None]:
    def checksum_of(setting: Setting) -> str | None:
        selector = selector_of(repeater_of(loaded, setting, conditions.gates))
        checksums = [selector.gate.checksum] if selector and selector.gate else []
        if (scorer := setting.plan.policy.scorer) and traits(scorer).asks_gate:
            checksums.append(loaded.model.eviction_gate_checksum())
        return " ".join(checksums) or None

    return [checksum_of(setting) for setting in settings]
