"""What a run is of, and refusing to mix it with anything else."""

import dataclasses
import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from kvsift.errors import KvsiftError
from kvsift.evaluate import format_1
from kvsift.evaluate.folder import Record, RunFolder
from kvsift.evaluate.scorer_source import source_checksum
from kvsift.evaluate.settings import Setting
from kvsift.evaluate.sweep import Conditions
from kvsift.evaluate.tasks.catalogue import Tasks
from kvsift.eviction.scorers.auto import FIRST_AUTO, Auto
from kvsift.identity.model import Identity
from kvsift.models.loading import Checkpoint
from kvsift.workers.local import Description


class Manifest:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        empty: dict[str, Any] = {"model": {}, "conditions": {}, "tasks": {}, "settings": {}}
        self._content = folder.manifest() or empty | {"versions": []}
        self._completed: dict[tuple[str, int], Record] = {}

    def take_request(
        self, checkpoint: Checkpoint, conditions: Conditions, seed: int, tasks: Tasks
    ) -> None:
        """All that can be compared before the weights load."""
        model = self._content["model"]
        identity = Identity.of(checkpoint.config, checkpoint.tokenizer)
        if model and (difference := Identity(**model["identity"]).difference(identity)):
            raise self._refusal(f"another model, {model['name']} ({difference})")
        model.setdefault("name", checkpoint.name)
        model.setdefault("revision", checkpoint.commit or checkpoint.revision)
        model.setdefault("adapter", checkpoint.adapter)
        self._same(model, {"quantize": checkpoint.quantize})
        question = "before" if conditions.before_question else "in-view"
        asked = {"question": question, "num_beams": conditions.beams, "seed": seed}
        self._same(self._content["conditions"], asked)
        arguments = checkpoint.prompts.arguments
        known = self._content["conditions"].setdefault(
            "template_args", {} if self._content["tasks"] else arguments
        )
        if known != arguments:
            raise self._refusal(f"the template arguments {known}, not {arguments}")
        self._take_tasks(tasks)
        self._take_records_of_format_1(tasks)

    def _take_tasks(self, tasks: Tasks) -> None:
        known = self._content["tasks"]
        if known and known.keys() != tasks.keys():
            raise self._refusal(f"other data ({', '.join(known)})")
        for task, examples in tasks.items():
            earlier, digests = known.get(task, []), [example.digest for example in examples]
            for number, (was, now) in enumerate(zip(earlier, digests, strict=False)):
                if was != now:
                    where = examples[number].origin or f"{task}, example {number + 1}"
                    raise self._refusal(
                        f"other data: {where} differs in text, answers, metric, or the length or "
                        "stop of its answer"
                    )
            known[task] = max(earlier, digests, key=len)

    def _take_records_of_format_1(self, tasks: Tasks) -> None:
        for task, examples in tasks.items():
            for number, example in enumerate(examples):
                record = self._folder.record(task, number)
                if record is None or record["format"] != 1:
                    continue
                if not format_1.scores_stand(record, example):
                    where = example.origin or f"{task}, example {number + 1}"
                    raise self._refusal(
                        f"an earlier release, whose metric {example.metric} gave {where} a score "
                        "that today's does not"
                    )
                self._completed[task, number] = format_1.completed(record, example)

    def take_model(self, described: Description) -> None:
        model = self._content["model"]
        self._same(model, {"dtype": described.dtype})
        if model.setdefault("weights", described.weights) != described.weights:
            raise self._refusal(
                f"another model: other weights or another adapter on {model['name']}"
            )
        model.setdefault("identity", dataclasses.asdict(described.identity))
        packages = {name: version(name) for name in ("kvsift", "torch", "transformers")}
        versions = packages | {"python": platform.python_version(), "device": described.device}
        if versions not in self._content["versions"]:
            self._content["versions"].append(versions)

    def take_settings(self, settings: Sequence[Setting], gates: Sequence[str | None]) -> None:
        """`gates` has the checksum of the gate that each setting uses."""
        sources = {policy: source_checksum(policy) for policy in {s.policy for s in settings}}
        for setting, gate in zip(settings, gates, strict=True):
            checksums = {"gate": gate, "scorer_source": sources[setting.policy]}
            entry = dataclasses.asdict(setting) | checksums
            if isinstance(setting.plan.policy.scorer, Auto):
                self._require_the_same_auto()
                entry["auto"] = Auto.stands_for
            known = self._content["settings"].setdefault(setting.label, entry)
            if known["gate"] != gate:
                raise self._refusal(f"{setting.label} with another gate")
            if known.get("scorer_source") != entry["scorer_source"]:
                how = "has since changed" if "scorer_source" in known else "was not recorded"
                raise self._refusal(f"{setting.label} with a scorer whose code {how}")

    def _require_the_same_auto(self) -> None:
        for known in self._content["settings"].values():
            was = known.get("auto", FIRST_AUTO)
            if known["policy"].lower().removesuffix("()") == "auto" and was != Auto.stands_for:
                raise self._refusal(f"a release in which auto was {was}")

    def save(self) -> None:
        self._folder.save_manifest(self._content)
        for (task, number), record in self._completed.items():
            self._folder.save_record(task, number, record)

    def _same(self, known: dict[str, Any], asked: dict[str, Any]) -> None:
        for name, value in asked.items():
            if known.setdefault(name, value) != value:
                raise self._refusal(f"--{name.replace('_', '-')} {known[name]}, not {value}")

    def _refusal(self, what: str) -> KvsiftError:
        return KvsiftError(f"{self._folder.path} holds a run of {what}. Choose another --output.")
