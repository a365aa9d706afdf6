"""What the tests of the store and of checking share. A byte is a token."""

from contextlib import contextmanager

TEXT = " ".join(f"Boat {n * 37 % 101} left pier {n * n % 13}." for n in range(30))  # 2 segments.
NEW = {"max_new_tokens": 24}


def entries(folder):
    return sorted((folder / "segments").iterdir())


def in_letters(model, tokenizer):
    """Makes a model write only letters, so that its answers are text which can be sent back."""
    model.lm_head.weight[tokenizer.convert_tokens_to_ids(list("abcdefgh"))] *= 30
    return model


@contextmanager
def passes(model):
    """Gives a list that grows by the length of each forward pass."""
    lengths = []
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, ids: lengths.append(ids[0].numel())):
        yield lengths


def first_difference(answer, full):
    """Returns what `report` should say: the position, the answer's token and the full cache's."""
    pairs = enumerate(zip(answer, full, strict=False))
    return next(((n, ours, its) for n, (ours, its) in pairs if ours != its), (None, None, None))
