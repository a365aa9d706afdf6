"""Each method read from its definition, in loops over Python floats. Shares no code with kvsift.

`attention` is [query head of one group][query][key]; vectors are [token][dim].
"""

import math
import statistics


def mean_over(rows):
    return [sum(column) / len(rows) for column in zip(*rows, strict=True)]


def pool(scores, kernel, how):
    spans = [scores[max(0, j - kernel // 2) : j + kernel // 2 + 1] for j in range(len(scores))]
    return [max(span) if how == "max" else sum(span) / kernel for span in spans]


def window_columns(head, window):
    return [[row[j] for row in head[-window:]] for j in range(len(head[0]) - window)]


def snapkv(attention, window, kernel=7, how="avg"):
    votes = [[sum(column) for column in window_columns(head, window)] for head in attention]
    return mean_over([pool(head, kernel, how) for head in votes]) + [0] * window


def h2o(attention):
    return mean_over([[sum(column) for column in zip(*head, strict=True)] for head in attention])


def norm(vector):
    return math.sqrt(sum(x * x for x in vector))


def knorm(keys):
    return [1 / norm(key) for key in keys]


def variance(column):
    mean = statistics.fmean(column)
    return sum((x - mean) ** 2 for x in column) / (len(column) - 1)


def cake(attention, window, gamma=200):
    heads = [
        [statistics.fmean(c) + gamma * variance(c) for c in window_columns(head, window)]
        for head in attention
    ]
    return mean_over([pool(head, 5, "avg") for head in heads]) + [0] * window


def cake_preference(every_head, window, tau1=1, tau2=1):
    columns = [column for head in every_head for column in window_columns(head, window)]
    entropy = -sum(a * math.log(a) for column in columns for a in column if a > 0)
    return entropy ** (1 / tau1) * sum(map(variance, columns)) ** (1 / tau2)


def best(scores, among, count):
    return sorted(among, key=lambda j: (-scores[j], j))[:count]


def graphkv(scores, senders, receivers, free, k, m, combine, rounds=1, **edge_options):
    edges = []
    for i in best(scores, free, k):
        cosine = {
            j: sum(a * b for a, b in zip(senders[i], receivers[j], strict=True))
            / (norm(senders[i]) * norm(receivers[j]))
            for j in free
            if j != i
        }
        edges += [(j, min(cosine[j], 1)) for j in best(cosine, cosine, m)]
    scores = list(scores)
    for _ in range(rounds):
        before = list(scores)
        for j, e in edges:
            factor = graphkv_signal(e, **edge_options)
            scores[j] = {
                "overwrite": before[j] * factor,
                "product": scores[j] * factor,
                "sum": scores[j] + before[j] * (factor - 1),
            }[combine]
        scores = [max(0, score) for score in scores]
    return scores


def graphkv_signal(cosine, signal="decay", clip=False, coefficient=1):
    e = coefficient * (max(cosine, 0) if clip else cosine)
    return {"decay": 1 - e, "enhance": 1 + e, "evict": 0, "none": 1}[signal]


def keep(scores, budget, window=0, sinks=0):
    n = len(scores)
    free = range(sinks, n - window)
    return sorted(
        [*range(sinks), *best(scores, free, budget - window - sinks), *range(n - window, n)]
    )


def tova(every_head):
    return mean_over([head[-1] for head in every_head])


def keydiff(keys):
    anchor = mean_over([[x / norm(key) for x in key] for key in keys])
    dots = [sum(a * b for a, b in zip(key, anchor, strict=True)) for key in keys]
    return [1 - dot / (norm(key) * norm(anchor)) for dot, key in zip(dots, keys, strict=True)]


def keep_across(scores, budget, window, floor):
    """`scores` is by lane. Each keeps its window and its floor, and the rest compete."""
    sure = window + int(floor * (budget - window))
    kept = {lane: keep(own, sure, window) for lane, own in scores.items()}
    rest = [
        (-score, lane, j)
        for lane, own in scores.items()
        for j, score in enumerate(own)
        if j not in kept[lane]
    ]
    for _, lane, j in sorted(rest)[: (budget - sure) * len(scores)]:
        kept[lane].append(j)
    return {lane: sorted(own) for lane, own in kept.items()}


def trail(attention, positions, window, half_life, strength):
    peaks = [max(row[j] for head in attention for row in head[-window:]) for j in positions]
    cues = {j: peak for j, peak in zip(positions[:-window], peaks, strict=False) if j >= 4}
    sharpness = sum(sorted(cues.values())[-8:]) / 8
    faded = [
        max([cue * 0.5 ** ((j - i) / half_life) for i, cue in cues.items() if i <= j], default=0)
        for j in positions
    ]
    pairs = zip(peaks, faded, strict=True)
    return [math.sqrt(sharpness) * max(own, strength * sharpness * left) for own, left in pairs]
