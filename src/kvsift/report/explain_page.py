"""Draws a prompt shaded by what was kept, and the GraphKV paper's plots of one head's keys."""

import base64

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from kvsift.evaluate.explanation import Explanation, Kept
from kvsift.evaluate.words import same_words
from kvsift.report.html import Plots, drawing, page

_HEATMAP_KEYS = 128  # A heatmap has this many keys, as in the paper.


def explain_page(
    explanation: Explanation, plotted_head: tuple[int, int], heading: str, question: str
) -> bytes:
    by_round = explanation.by_round
    data = {
        "kept": _bits(explanation.kept, explanation.tokens),
        "base": _bits(by_round[0], explanation.tokens) if by_round else None,
        "refined": explanation.refined and _bits(explanation.refined, explanation.tokens),
        "spans": [[piece.tokens.start, piece.tokens.stop] for piece in explanation.pieces],
        "repeated": explanation.repeated,
    }
    return page(
        "explain.html",
        "explain.js",
        heading=heading,
        question=question,
        answer=explanation.answer,
        full_answer=explanation.full_answer,
        is_the_same=same_words(explanation.answer.text, explanation.full_answer.text),
        pieces=explanation.pieces,
        data=data,
        tokens=explanation.tokens,
        plots=_key_plots(explanation, *plotted_head),
    )


def _bits(kept: Kept, tokens: int) -> list[list[str]]:
    """Returns a base64 bit mask of the kept tokens, for each layer and head."""
    # Padding has position -1, so it goes to an extra first column, which is then dropped.
    empty = (torch.zeros(len(k), 1 + tokens, dtype=torch.bool) for k in kept)
    masks = (mask.scatter_(1, k + 1, True)[:, 1:] for mask, k in zip(empty, kept, strict=True))
    return [[base64.b64encode(head).decode() for head in numpy.packbits(m, axis=1)] for m in masks]


def _key_plots(explanation: Explanation, layer: int, head: int) -> Plots:
    competing = ~explanation.protected[explanation.key_positions]
    keys, positions = explanation.keys[competing], explanation.key_positions[competing]
    if len(keys) < 3:
        return {}

    def mask_of(kept: Kept) -> Tensor:
        return torch.isin(positions, kept[layer][head])

    groups = {"all tokens": torch.ones(len(keys), dtype=torch.bool)}
    if explanation.by_round:
        groups["kept without GraphKV"] = mask_of(explanation.by_round[0])
    groups["kept"] = mask_of(explanation.kept)
    rounds = {f"{n} rounds": mask_of(kept) for n, kept in enumerate(explanation.by_round)}
    plots: Plots = {}
    where = f"layer {layer + 1}, head {head + 1}"
    _similarities(plots, where, {n: keys[mask] for n, mask in groups.items() if mask.sum() > 1})
    _components(plots, where, keys, rounds or {"kept": groups["kept"]})
    return plots


def _similarities(plots: Plots, where: str, groups: dict[str, Tensor]) -> None:
    title = f"Cosine between keys, {where}; at most {_HEATMAP_KEYS} of each, evenly spaced"
    with drawing(plots, title, 3 * len(groups) + 3.6, 3) as figure:
        *maps, histogram = figure.subplots(1, len(groups) + 1)
        for axes, (name, keys) in zip(maps, groups.items(), strict=True):
            unit = F.normalize(keys[:: -(-len(keys) // _HEATMAP_KEYS)], dim=1)
            cosines = unit @ unit.T
            pairs = cosines[torch.ones_like(cosines, dtype=torch.bool).triu(1)]
            image = axes.imshow(cosines.numpy(), vmin=-1, vmax=1, cmap="viridis")
            axes.set(title=f"{name}: mean {pairs.mean():.2f}", xticks=[], yticks=[])
            histogram.hist(
                pairs.clamp(-1, 1), 40, (-1, 1), density=True, histtype="step", label=name
            )
        figure.colorbar(image, ax=maps[-1])
        histogram.set(xlabel="cosine", ylabel="density")
        histogram.legend(frameon=False, fontsize=8)


def _components(plots: Plots, where: str, keys: Tensor, groups: dict[str, Tensor]) -> None:
    centred = keys - keys.mean(dim=0)
    x, y = (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T).T
    title = f"Kept keys on the first two principal components, {where}"
    with drawing(plots, title, 3 * len(groups), 3) as figure:
        panels = figure.subplots(1, len(groups), squeeze=False)[0]
        for axes, (name, mask) in zip(panels, groups.items(), strict=True):
            axes.scatter(x, y, s=3, color="0.8", rasterized=True)
            axes.scatter(x[mask], y[mask], s=8, color="C3", rasterized=True)
            axes.set(title=name.replace("1 rounds", "1 round"), xticks=[], yticks=[])
