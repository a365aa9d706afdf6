"""Builds the repeater for a setting, and shares it among settings that repeat in the same way."""

import dataclasses
from pathlib import Path

from kvsift.engine.model import Model
from kvsift.engine.prompt import Prompt
from kvsift.evaluate.settings import Setting
from kvsift.integrations.loading import open_checkpoint
from kvsift.models.capture import Activations
from kvsift.repeat.layout import Layout, Planner
from kvsift.repeat.methods import Method, NoRepetition
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.rewrite import rewritten
from kvsift.repeat.selectors import Scores, Selector
from kvsift.workers.local import Loaded


class BorrowedRepeater(Repeater):
    """Repeats what another model's selector picks from the text."""

    def __init__(self, model: Model, picker: Repeater) -> None:
        super().__init__(NoRepetition(), model)
        self.planner, self.picker = Planner(picker.method, model.prompts, model.context), picker

    def rewrite(
        self, layout: Layout, activations: Activations | None, earlier: Scores | None = None
    ) -> Rewritten:
        result = rewritten(self.picker, layout.turn.text, raw=False)
        return dataclasses.replace(result, prompt=Prompt(layout.turn.encode(result.parts)))


def gate_names(setting: Setting) -> list[str]:
    """Returns the names that the setting's gate may have in a run's folder, the preferred first."""
    partrep = setting.plan.method.partrep
    return [f"{partrep.gate}-{partrep.tau}", str(partrep.gate)] if partrep and partrep.gate else []


def method_of(setting: Setting, gates: Path | None) -> Method:
    """Returns the setting's repetition method. A gate's name is looked up in `gates` first."""
    partrep = setting.plan.method.partrep
    for name in gate_names(setting):
        if gates and partrep and (path := gates / f"{name}.safetensors").is_file():
            return dataclasses.replace(partrep, gate=path)
    return setting.plan.method


def repeater_of(loaded: Loaded, setting: Setting, gates: Path | None) -> Repeater:
    key = "repeater", setting.plan.method, setting.picker, setting.mode
    return loaded.once(key, lambda: _repeater(loaded, setting, gates))


def _repeater(loaded: Loaded, setting: Setting, gates: Path | None) -> Repeater:
    method, name = method_of(setting, gates), setting.picker
    if name is None:
        return Repeater(method, loaded.model, setting.mode)
    device = str(loaded.model.device)
    picker = loaded.once(
        ("picker", name), lambda: Loaded(open_checkpoint(name, device=device, evicts=False).load())
    )
    return BorrowedRepeater(loaded.model, Repeater(method, picker.model))


def selector_of(repeater: Repeater) -> Selector | None:
    return (repeater.picker if isinstance(repeater, BorrowedRepeater) else repeater).selector
