"""Filling a run's folder with whatever it still lacks."""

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
        """Loads the model, and makes sure that it is the run's."""
        manifest.take_model(self.workers.describe())
        gates = self.workers.call(_gates_used, self.conditions, self.settings)
        manifest.take_settings(self.settings, gates)
        manifest.save()

    def score(self, progress: Progress) -> None:
        places = _in_running_order(self.tasks)
        waiting = [
            (task, number, example, lacks)
            for task, number, example in places
            if (lacks := self._lacking(task, number))
        ]
        done = len(places) - len(waiting)
        progress("Examples", done, len(places))
        jobs = ((self.conditions, example, lacks) for *_, example, lacks in waiting)
        for at, outcomes in self.workers.map(sweep_example, jobs):
            task, number, _, lacks = waiting[at]
            record = self.folder.record(task, number) or _record(
                task, number, self.tasks[task][number]
            )
            record["outcomes"] |= {setting.label: outcomes[setting.label] for setting in lacks}
            self.folder.save_record(task, number, record)
            done += 1
            progress("Examples", done, len(places))

    def time(self, rounds: int) -> None:
        """On the example of middling length."""
        places = [(task, n, e) for task, own in self.tasks.items() for n, e in enumerate(own)]
        places.sort(key=lambda place: len(place[2].context))
        task, number, example = places[len(places) // 2]
        subject = {"task": task, "example": number, "new_tokens": TIMED_TOKENS, "rounds": rounds}
        known = self.folder.timings() or {"settings": {}}
        labels = {setting.label for setting in self.settings}
        if not (subject.items() <= known.items() and labels <= known["settings"].keys()):
            job = self.conditions, example, list(self.settings), rounds
            self.folder.save_timings(subject | {"settings": self.workers.call(time_settings, *job)})

    def _lacking(self, task: str, number: int) -> list[Setting]:
        """What ran out of memory is tried again, since there may be more now."""
        outcomes = (self.folder.record(task, number) or {}).get("outcomes", {})
        settled = {label for label, own in outcomes.items() if own.get("failure") != OUT_OF_MEMORY}
        return [setting for setting in self.settings if setting.label not in settled]


def _in_running_order(tasks: Tasks) -> list[tuple[str, int, Example]]:
    """Returns each example with its task and number, in the order in which they should run.

    The tasks take turns, so that an interrupted run has some of each and its estimate is fair.
    But examples on one document run together, and are marked so that it is prefilled once.
    """
    places = [(task, *numbered) for task in tasks for numbered in enumerate(tasks[task])]
    groups: dict[object, list[tuple[str, int, Example]]] = defaultdict(list)
    for task, number, example in sorted(places, key=lambda place: place[1]):
        # A later turn goes on from an earlier turn's cut, and not from the uncut document.
        is_first_turn = all(role != "assistant" for role, _ in example.history)
        can_share = is_first_turn and example.context.strip()
        key = (example.history, example.context, example.chat) if can_share else (task, number)
        groups[key].append((task, number, example))
    return [
        (task, number, replace(example, shares_context=len(group) > 1))
        for group in groups.values()
        for task, number, example in group
    ]


def _record(task: str, number: int, example: Example) -> Record:
    # Of a long prompt, the question says which example this is. A short one is shown whole.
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


def _gates_used(
    loaded: Loaded, conditions: Conditions, settings: Sequence[Setting]
) -> list[str | None]:
    def gate_of(setting: Setting) -> str | None:
        selector = selector_of(repeater_of(loaded, setting, conditions.gates))
        sums = [selector.gate.checksum] if selector and selector.gate else []
        if (scorer := setting.plan.policy.scorer) and traits(scorer).asks_gate:
            sums.append(loaded.model.eviction_gate_checksum())
        return " ".join(sums) or None

    return [gate_of(setting) for setting in settings]
