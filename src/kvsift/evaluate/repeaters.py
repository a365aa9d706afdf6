"""Each setting's repeater."""

import dataclasses
from pathlib import Path

from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.evaluate.settings import Setting
from kvsift.models.loading import Checkpoint
from kvsift.models.running import input_device
from kvsift.models.support import Context
from kvsift.repeat.layout import Layout, Planner
from kvsift.repeat.methods import Method, PartRep
from kvsift.repeat.repeater import Repeater, Rewritten
from kvsift.repeat.rewrite import rewritten
from kvsift.repeat.selectors import Scores, Selector
from kvsift.workers.local import Loaded


class Borrowed(Repeater):
    """Another model reads the text and picks from it."""

    def __init__(self, own: Loaded, picker: Repeater) -> None:
        self.planner = Planner(picker.planner.method, own.prompts, Context.of(own.model.config))
        self.model, self.selector, self.picker = own.model, None, picker

    def rewrite(
        self, layout: Layout, prefill_start: PrefillStart, earlier: Scores | None = None
    ) -> Rewritten:
        result = rewritten(self.picker, layout.turn.text, raw=False)
        return dataclasses.replace(result, prompt=Prompt(layout.turn.encode(result.parts)))


def method_of(setting: Setting, gates: Path | None) -> Method:
    """A gate may be named by its file in the run's own folder of gates."""
    method = setting.plan.method
    if gates and isinstance(method, PartRep) and (gates / f"{method.gate}.safetensors").is_file():
        return dataclasses.replace(method, gate=gates / f"{method.gate}.safetensors")
    return method


def repeater_of(loaded: Loaded, setting: Setting, gates: Path | None) -> Repeater:
    """Settings that repeat alike share one."""
    key = "repeater", setting.plan.method, setting.picker, setting.mode
    return loaded.once(key, lambda: _repeater(loaded, setting, gates))


def _repeater(loaded: Loaded, setting: Setting, gates: Path | None) -> Repeater:
    method, name = method_of(setting, gates), setting.picker
    if name is None or not isinstance(method, PartRep):
        return Repeater(method, loaded.model, loaded.prompts, setting.mode)
    device = str(input_device(loaded.model))
    picker = loaded.once(
        ("picker", name), lambda: Loaded.of(Checkpoint.open(name, device=device, evicts=False))
    )
    return Borrowed(loaded, Repeater(method, picker.model, picker.prompts))


def selector_of(repeater: Repeater) -> Selector | None:
    return (repeater.picker if isinstance(repeater, Borrowed) else repeater).selector
