"""Records a run's model, data and settings, and refuses to resume the run with different ones."""

import dataclasses
import platform
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from typing import Any

from kvsift.engine.checkpoint import Checkpoint
from kvsift.errors import KvsiftError
from kvsift.evaluate import metrics
from kvsift.evaluate.answers import FIDELITY_TOKENS
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import Record, RunFolder
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.source_checksum import source_checksum
from kvsift.evaluate.sweep import Conditions
from kvsift.evaluate.tasks.catalogue import Tasks
from kvsift.eviction.scorers.auto import FIRST_AUTO, Auto
from kvsift.eviction.spelling import with_auto_as
from kvsift.identity.model import Identity
from kvsift.workers.local import Description


class Manifest:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        empty: dict[str, Any] = {"model": {}, "conditions": {}, "tasks": {}, "settings": {}}
        self._content = folder.manifest() or empty | {"versions": []}
        self._upgraded_records: dict[tuple[str, int], Record] = {}

    def take_request(
        self, checkpoint: Checkpoint, conditions: Conditions, seed: int, tasks: Tasks
    ) -> None:
        """Records or checks all that can be compared before the weights load."""
        model, stored = self._content["model"], self._content["conditions"]
        identity = checkpoint.identity
        if model and (difference := Identity(**model["identity"]).difference(identity)):
            raise self._refusal(f"another model, {model['name']} ({difference})")
        model.setdefault("name", checkpoint.name)
        model.setdefault("revision", checkpoint.commit or checkpoint.revision)
        model.setdefault("adapter", checkpoint.adapter)
        self._require_same(model, {"quantize": checkpoint.quantize})
        question = "before" if conditions.before_question else "in-view"
        requested = {"question": question, "num_beams": conditions.beams, "seed": seed}
        self._require_same(stored, requested)
        arguments = checkpoint.prompts.arguments
        earlier = stored.setdefault("template_args", {} if self._content["tasks"] else arguments)
        if earlier != arguments:
            raise self._refusal(f"the template arguments {earlier}, not {arguments}")
        if self._content["tasks"] and stored.get("chat_template") != checkpoint.chat_template:
            raise self._refusal("another --chat-template")
        if checkpoint.chat_template is not None:
            stored["chat_template"] = checkpoint.chat_template
        self._take_tasks(tasks)
        self._take_records_of_format_1(tasks)

    def _take_tasks(self, tasks: Tasks) -> None:
        stored = self._content["tasks"]
        if stored and stored.keys() != tasks.keys():
            raise self._refusal(f"other data ({', '.join(stored)})")
        for task, examples in tasks.items():
            earlier, digests = stored.get(task, []), [example.digest for example in examples]
            for number, (before, now) in enumerate(zip(earlier, digests, strict=False)):
                if before != now:
                    where = examples[number].origin or f"{task}, example {number + 1}"
                    raise self._refusal(
                        f"other data: {where} differs in text, answers, metric, or the length or "
                        "stop of its answer"
                    )
            stored[task] = max(earlier, digests, key=len)

    def _take_records_of_format_1(self, tasks: Tasks) -> None:
        for task, examples in tasks.items():
            for number, example in enumerate(examples):
                record = self._folder.record(task, number)
                if record is None or record["format"] != 1:
                    continue
                where = example.origin or f"{task}, example {number + 1}"
                if any(role == "assistant" for role, _ in example.history):
                    raise self._refusal(f"an earlier release, which cut {where} turn by turn")
                if not _scores_unchanged(record, example):
                    raise self._refusal(
                        f"an earlier release, whose metric {example.metric} gave {where} a score "
                        "that today's does not"
                    )
                self._upgraded_records[task, number] = _upgraded(record, example)

    def take_model(self, description: Description) -> None:
        model = self._content["model"]
        self._require_same(model, {"dtype": description.dtype})
        if model.setdefault("weights", description.weights) != description.weights:
            name = model["name"]
            raise self._refusal(f"another model: other weights or another adapter on {name}")
        model.setdefault("identity", dataclasses.asdict(description.identity))
        packages = {name: version(name) for name in ("kvsift", "torch", "transformers")}
        versions = packages | {"python": platform.python_version(), "device": description.device}
        if versions not in self._content["versions"]:
            self._content["versions"].append(versions)

    def take_settings(self, settings: Sequence[Setting], gates: Sequence[str | None]) -> None:
        """Records or checks the settings. `gates` has the checksum of each one's gate."""
        checksum_of = cache(source_checksum)
        for setting, gate in zip(settings, gates, strict=True):
            checksums = {"gate": gate, "scorer_source": checksum_of(setting.policy)}
            if (partrep := setting.plan.method.partrep) and partrep.has_own_selector:
                checksums["selector_source"] = checksum_of(partrep.selector)
            entry = dataclasses.asdict(setting) | checksums
            if _uses_auto(setting.policy):
                self._require_the_same_auto()
                entry["auto"] = Auto.stands_for
            stored = self._content["settings"].setdefault(setting.label, entry)
            if stored["gate"] != gate:
                raise self._refusal(f"{setting.label} with another gate")
            if stored.get("scorer_source") != entry["scorer_source"]:
                how = "has since changed" if "scorer_source" in stored else "was not recorded"
                raise self._refusal(f"{setting.label} with a scorer whose code {how}")
            if stored.get("selector_source") != entry.get("selector_source"):
                raise self._refusal(f"{setting.label} with a selector whose code has since changed")

    def _require_the_same_auto(self) -> None:
        for stored in self._content["settings"].values():
            before = stored.get("auto", FIRST_AUTO)
            if _uses_auto(stored["policy"]) and before != Auto.stands_for:
                raise self._refusal(f"a release in which auto was {before}")

    def save(self) -> None:
        self._folder.save_manifest(self._content)
        for (task, number), record in self._upgraded_records.items():
            self._folder.save_record(task, number, record)

    def _require_same(self, stored: dict[str, Any], requested: dict[str, Any]) -> None:
        for name, value in requested.items():
            if stored.setdefault(name, value) != value:
                raise self._refusal(f"--{name.replace('_', '-')} {stored[name]}, not {value}")

    def _refusal(self, what: str) -> KvsiftError:
        return KvsiftError(f"{self._folder.path} holds a run of {what}. Choose another --output.")


def _uses_auto(policy: str) -> bool:
    return with_auto_as(policy, Auto.stands_for) != policy


def _scores_unchanged(record: Record, example: Example) -> bool:
    """Returns whether the metric still gives each answer in a format 1 record its stored score.

    In format 1, `contains`, `exact` and `number` ignored some signs and symbols.
    """
    return all(
        outcome["score"] == metrics.score(outcome["output"], example)
        for outcome in record["outcomes"].values()
        if "output" in outcome
    )


def _upgraded(record: Record, example: Example) -> Record:
    """Adds to a format 1 record the fields of format 2 that can be derived from it."""
    full_tokens = record["outcomes"].get("full", {}).get("new_tokens", 0)
    outcomes = dict(record["outcomes"])
    for label, outcome in outcomes.items():
        if "new_tokens" not in outcome:
            continue
        # An answer that ended on its last allowed token cannot be told from one cut short.
        at_limit = not example.choices and outcome["new_tokens"] >= example.max_new_tokens
        added = {"cut_short": at_limit, "held_bytes": outcome["cache_bytes"]}
        if "top1" in outcome and full_tokens <= FIDELITY_TOKENS:
            added["same_next_token"] = outcome["top1"]
        outcomes[label] = added | outcome
    return record | {"outcomes": outcomes}
