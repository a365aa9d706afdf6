"""Puts the gates that a preset names into its run's folder, by training or copying each."""

import contextlib
import dataclasses
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvsift.cli import gate
from kvsift.cli import options as shared
from kvsift.cli.terminal import say
from kvsift.errors import KvsiftError, require_count
from kvsift.evaluate.presets import GATE_CORPUS, PAPER_GATE
from kvsift.gate.recipe import SHORTEST_SEQUENCE, Recipe
from kvsift.io.disk import require_folder, write_atomically

if TYPE_CHECKING:
    from kvsift.engine.checkpoint import Checkpoint
    from kvsift.evaluate.settings import Setting


@dataclass(frozen=True, kw_only=True)
class PresetGates:
    options: dict[str, dict[str, Any]]
    """The options of `gate train` for each gate, by its name."""
    default_tokens: int
    tokens: int | None
    """The value of `--gate-tokens`."""

    def __post_init__(self) -> None:
        if self.tokens is not None:
            require_count("--gate-tokens", self.tokens, SHORTEST_SEQUENCE)
            if not self.options:
                raise KvsiftError("--gate-tokens is for a --preset that trains a gate.")

    def provide(
        self,
        settings: "Iterable[Setting]",
        folder: Path,
        checkpoint: "Checkpoint",
        loading: shared.Loading,
        cluster: shared.Cluster,
        data: Path | None,
    ) -> None:
        """Makes sure that `folder` holds each of these gates that a setting uses."""
        from kvsift.evaluate.repeaters import gate_names

        corpus: dict[str, Any] = GATE_CORPUS
        if data and (data / "corpus").is_dir():
            corpus = {"sources": [str(data / "corpus")]}
        used = {name for setting in settings for name in gate_names(setting)}
        for name in (name for name in self.options if name in used):
            if (path := folder / f"{name}.safetensors").exists():
                self._require_same_tokens(path)
            elif shipped := self._shipped_gate(checkpoint):
                say(f"Using the shipped gate {shipped.name}. To train one, give --gate-tokens.")
                require_folder(folder)
                write_atomically(path, shipped.read_bytes())
            else:
                tokens, options = self.tokens or self.default_tokens, self.options[name] | corpus
                say(f"Training the gate {name!r}, on about {tokens:,} tokens")
                if "depth" in options:
                    layer = round(options.pop("depth") * len(checkpoint.layer_types))
                    options["layer"] = str(max(1, layer))
                with contextlib.redirect_stdout(sys.stderr):
                    gate.train(
                        model=checkpoint.name,
                        output=path,
                        tokens=tokens,
                        work=folder / "work",
                        loading=dataclasses.replace(loading, thinking=None, template_args=None),
                        cluster=cluster,
                        **options,
                    )
        if used & self.options.keys():
            shutil.rmtree(folder / "work", ignore_errors=True)

    def _shipped_gate(self, checkpoint: "Checkpoint") -> Path | None:
        """Returns None for a preset that compares gates, since those must be trained alike."""
        from kvsift.gate.file import candidates

        if self.options != PAPER_GATE or self.tokens is not None:
            return None
        shipped = candidates(checkpoint.identity, None).shipped
        return Path(shipped[0].source) if shipped else None

    def _require_same_tokens(self, path: Path) -> None:
        from kvsift.gate.file import candidates, load

        if self.tokens is None:
            return
        stored = load(path)
        shipped = [gate.checksum for gate in candidates(stored.model, None).shipped]
        # A gate that does not record its limit was trained when presets had only the default.
        tokens = stored.description.get("training", {}).get("tokens", Recipe.tokens)
        if stored.checksum in shipped or tokens != self.tokens:
            raise KvsiftError(
                f"{path} was not trained with --gate-tokens {self.tokens}. Choose another --output."
            )
