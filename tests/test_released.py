"""A named policy keeps its tokens, and a saved file its layout, from release to release."""

import json

import pytest
import safetensors.torch
import torch

from kvsift import Document
from support import released

EXPECTED = json.loads(released.RESULTS.read_text())


@pytest.mark.parametrize("case", released.CASES)
def test_a_named_policy_keeps_its_tokens(case):
    assert released.result_of(case) == EXPECTED[case]


def test_a_document_with_every_optional_part_opens_and_is_saved_alike(model, tokenizer, tmp_path):
    document = Document.load(released.PACKED_DOCUMENT, model, tokenizer, repeat=released.REPEAT)
    assert list(document.ask("Where?", max_new_tokens=8).token_ids) == EXPECTED["packed document"]
    document.save(tmp_path / "again")
    old, new = map(safetensors.torch.load_file, (released.PACKED_DOCUMENT, tmp_path / "again"))
    torch.testing.assert_close(new, old, atol=0, rtol=0)
