"""The store is a cache: whatever happens to it costs a prefill, and never an answer."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch

from kvsift import KvsiftError, Reader
from kvsift.store import folder, scratch, space
from kvsift.store.segments import LayerShape, SegmentLayout
from kvsift.store.store import Store
from kvsift.store.uncut import UncutKV
from support.models import tiny
from support.storing import NEW, TEXT, entries

SEGMENT_BYTES = 256 * 384 + 64
ONE = {"max_new_tokens": 1}
BOTH_KINDS = pytest.mark.parametrize("lasts", [True, False], ids=["folder", "private"])
FORMAT_1 = Path(__file__).parents[1] / "formats" / "store-1"


@pytest.fixture
def reader_of(model, tokenizer, tmp_path):
    def make(model=model, **options):
        return Reader(model, tokenizer, "trail", budget=48, **{"store": tmp_path} | options)

    return make


@pytest.fixture
def fresh(reader_of):
    return reader_of(store=None).ask(TEXT, "Who?", **NEW).token_ids


def flip_a_bit(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    path.write_bytes(content)


DAMAGE = {
    "a bit of the last value": lambda path, _: flip_a_bit(path, -1),
    "a bit of the first key": lambda path, _: flip_a_bit(path, 67),
    "another format": lambda path, _: flip_a_bit(path, 8),
    "cut short": lambda path, _: os.truncate(path, SEGMENT_BYTES // 2),
    "empty": lambda path, _: os.truncate(path, 0),
    "zeros": lambda path, _: path.write_bytes(bytes(SEGMENT_BYTES)),
    "missing": lambda path, _: path.unlink(),
    "another segment's bytes": lambda path, other: shutil.copy(other, path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_segment_is_prefilled_and_stored_again(reader_of, fresh, tmp_path, damage):
    reader = reader_of()
    reader.ask(TEXT, "Why?", **ONE)
    second, first = sorted(entries(tmp_path), key=lambda path: path.stat().st_mtime_ns)
    DAMAGE[damage](second, first)
    answers = [reader.ask(TEXT, "Who?", **NEW) for _ in range(2)]
    assert [(a.recalled_tokens, a.token_ids) for a in answers] == [(256, fresh), (512, fresh)]


def test_a_damaged_recurrent_state_is_not_used(reader_of, tmp_path):
    reader = reader_of(tiny("lfm2"))
    expected = reader.ask(TEXT, "Who?", **NEW).token_ids
    flip_a_bit(min(entries(tmp_path), key=lambda path: path.stat().st_size), -2)
    answers = [reader.ask(TEXT, "Who?", **NEW) for _ in range(2)]
    assert [(a.recalled_tokens, a.token_ids) for a in answers] == [(0, expected), (512, expected)]


@BOTH_KINDS
@pytest.mark.parametrize("writes", [0, 3, 6])  # The prompt takes six, and then its two headers.
@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_disk_that_fills_fails_no_answer(
    reader_of, tokenizer, tmp_path, monkeypatch, capsys, lasts, writes, family
):
    model, draft = tiny(family), folder._DraftFile if lasts else scratch._Part
    write, left = draft.write, [0]

    def filling(self, offset, content):
        left[0] -= 1
        if left[0] < 0:
            write(self, offset, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, offset, content)

    monkeypatch.setattr(draft, "write", filling)
    cut, full = (Reader(model, tokenizer, *policy, budget=48) for policy in (["trail"], ["full"]))
    for check, expected in (None, cut), ("exact", full):
        left[0], reader = writes, reader_of(model, store=tmp_path / str(check) if lasts else True)
        for _ in range(2):
            answer = reader.ask(TEXT, "Who?", check=check, **NEW)
            assert answer.token_ids == expected.ask(TEXT, "Who?", **NEW).token_ids
    assert not list(tmp_path.rglob("*.draft"))
    if left[0] < 0:
        assert capsys.readouterr().err.count("Cannot write to the store: No space left") == 2


def test_a_private_store_with_no_folder_to_write_in_fails_nothing(
    reader_of, fresh, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setattr("kvsift.store.store.cache_folder", lambda: tmp_path / "file" / "kvsift")
    assert reader_of(store=True).ask(TEXT, "Who?", check="report", **NEW).token_ids == fresh


def test_a_store_that_is_cleared_or_removed_in_mid_answer_fails_nothing(
    reader_of, model, tokenizer, tmp_path
):
    full, reader = (
        Reader(model, tokenizer).ask(TEXT, "Who?", **NEW),
        reader_of(store=tmp_path / "s"),
    )
    remove = lambda *_: shutil.rmtree(tmp_path / "s", ignore_errors=True)  # noqa: E731
    for layer in model.model.layers[1:]:
        with layer.register_forward_pre_hook(remove):
            assert reader.ask(TEXT, "Who?", check="exact", **NEW).token_ids == full.token_ids
    assert [reader.ask(TEXT, "Who?", **ONE).recalled_tokens for _ in range(2)] == [0, 512]


def test_an_interrupted_prefill_leaves_nothing(reader_of, model, fresh, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    reader = reader_of()
    with (
        model.model.layers[2].register_forward_pre_hook(interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        reader.ask(TEXT, "Who?")
    assert reader.ask(TEXT, "Who?", **NEW).token_ids == fresh
    assert sum(path.suffix == ".kv" for path in entries(tmp_path)) == 2


KILLED = """
import os, signal, sys, torch
from kvsift.store.segments import LayerShape, SegmentLayout
from kvsift.store.store import Store
from kvsift.store.uncut import UncutKV

layout, keys = SegmentLayout([LayerShape(1, 8, 8, torch.float32)] * 4), torch.ones(1, 512, 8)
for store, layers in (Store(), 4), (Store(sys.argv[1]), 3):
    uncut = UncutKV(store, "model", layout, [1] * 512, holds_all=False)
    for layer in range(layers):
        uncut.record(layer, keys, keys, 512)
    print(uncut.stored_tokens, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_leaves_nothing_of_a_private_store_and_no_entry_half_written(tmp_path):
    own = dict.fromkeys(["XDG_CACHE_HOME", "TMPDIR"], str(tmp_path / "private"))
    (tmp_path / "private").mkdir()
    command = [sys.executable, "-c", KILLED, tmp_path]
    process = subprocess.run(command, env=os.environ | own, capture_output=True, text=True)
    assert (process.returncode, process.stdout.split()) == (-signal.SIGKILL, ["512", "0"])
    assert [path for path in (tmp_path / "private").rglob("*") if path.is_file()] == []
    assert [path.suffix for path in entries(tmp_path)] == [".draft"] * 2
    Store(tmp_path)
    assert len(entries(tmp_path)) == 2  # Their writer might still be at work.
    for path in entries(tmp_path):
        os.utime(path, (0, 0))
    Store(tmp_path)
    assert entries(tmp_path) == []


def test_writers_that_share_a_small_store_each_get_their_own_answer(reader_of, tmp_path):
    texts = [TEXT, TEXT[1:], TEXT[2:], TEXT]
    expected = [reader_of(store=None).ask(text, "Who?", **NEW).token_ids for text in texts]

    def answers(model):
        reader = reader_of(model, store_limit=3 * SEGMENT_BYTES)
        return [reader.ask(text, "Who?", **NEW).token_ids for text in texts * 2]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(answers, [tiny("llama") for _ in range(3)])) == [expected * 2] * 3


@BOTH_KINDS
def test_the_least_recently_used_go_first_and_from_their_end(reader_of, tmp_path, lasts):
    limit = 5 * (SEGMENT_BYTES + 4096)
    reader = reader_of(store=tmp_path if lasts else True, store_limit=limit)

    def recalled(start):
        tokens = reader.ask(TEXT[start:], "Who?", **ONE).recalled_tokens
        assert reader._pipeline.storing.store.used_bytes <= limit
        return tokens

    assert [recalled(start) for start in (0, 1, 0, 2, 0, 1)] == [0, 0, 512, 0, 512, 256]


@BOTH_KINDS
def test_a_prompt_over_the_limit_keeps_its_start(reader_of, model, tokenizer, tmp_path, lasts):
    reader = reader_of(store=tmp_path if lasts else True, store_limit=SEGMENT_BYTES + 4096)
    full = Reader(model, tokenizer).ask(TEXT, "Who?", **NEW).token_ids
    answers = [reader.ask(TEXT, "Who?", check="exact", **NEW) for _ in range(3)]
    assert [(a.recalled_tokens, a.token_ids) for a in answers] == [(0, full), *[(256, full)] * 2]


def test_a_private_store_does_not_overwrite_a_segment_that_is_being_read():
    store, layout = Store(limit=3 * 2**14), SegmentLayout([LayerShape(1, 4, 4, torch.float32)])

    def stored(number):
        uncut = UncutKV(store, "model", layout, [number] * 256, holds_all=False)
        uncut.record(0, *[torch.full((1, 256, 4), float(number))] * 2, 256)
        return uncut

    held = stored(1)
    assert all(stored(number).segments for number in range(2, 20))
    assert (layout.views(held.segments[0], 0)[0] == 1).all()


@pytest.mark.parametrize(
    ("free", "limit", "allowed"),
    [(36, None, 10), (996, None, 64), (36, 20, 20), (6, 20, 9), (0, 2, 2), (0, None, 1)],
)
def test_a_store_leaves_the_disk_room(tmp_path, monkeypatch, free, limit, allowed):
    """The store holds 4 GiB, and the other sizes are in GiB too."""
    disk = shutil.disk_usage(tmp_path)._replace(total=2**40, free=free * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert space.allowed_bytes(tmp_path, 4 * 2**30, limit and limit * 2**30) == allowed * 2**30


def other_weight(model):
    model.model.layers[1].self_attn.k_proj.weight[-1, -2] += 1  # No sample of weights has this one.


def other_setting(model):
    model.config.rms_norm_eps = model.model.layers[0].input_layernorm.variance_epsilon = 0.1


def adapter(model):
    config = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).eval()


@BOTH_KINDS
@pytest.mark.parametrize("change", [other_weight, other_setting, adapter, None])
def test_a_changed_model_never_matches(reader_of, model, tmp_path, lasts, change):
    reader = reader_of(store=tmp_path if lasts else True)
    reader.ask(TEXT, "Who?", **ONE)
    if change:
        change(model)
    with nullcontext() if change else torch.autocast("cpu", torch.bfloat16):
        answer, expected = (r.ask(TEXT, "Who?", **NEW) for r in (reader, reader_of(store=None)))
    assert (answer.recalled_tokens, answer.token_ids) == (0, expected.token_ids)


def test_another_process_matches_only_with_the_very_same_model(reader_of):
    reader_of().ask(TEXT, "Who?", **ONE)
    other_weight(edited := tiny("llama"))
    rope = {"rope_type": "default", "rope_theta": 500.0}
    others = [edited, tiny("llama").bfloat16(), tiny("llama", rope_parameters=rope), tiny("llama")]
    assert [reader_of(m).ask(TEXT, "Who?", **ONE).recalled_tokens for m in others] == [0, 0, 0, 512]


def test_an_adapter_at_another_scale_never_matches(reader_of, model):
    adapter(model)
    reader_of().ask(TEXT, "Who?", **ONE)
    model.model.layers[0].self_attn.k_proj.scaling["default"] *= 2
    assert reader_of().ask(TEXT, "Who?", **ONE).recalled_tokens == 0


def test_its_files_are_private_and_another_users_are_not_read(reader_of, tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    reader_of().ask(TEXT, "Who?", **ONE)
    paths = [tmp_path / "segments", *entries(tmp_path)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    assert reader_of().ask(TEXT, "Who?", **ONE).recalled_tokens == 0


def test_a_look_up_lists_no_folder(reader_of, monkeypatch):
    reader = reader_of()
    reader.ask(TEXT, "Who?", **ONE)
    monkeypatch.setattr(folder, "stored_files", None)
    assert reader.ask(TEXT, "Why?", **ONE).recalled_tokens == 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": 3}, "store must be a folder"),
        ({"store": ""}, "has no name"),
        ({"store": __file__}, "Cannot make the folder"),
        ({"store_limit": "lots"}, "store_limit takes a size"),
        ({"store_limit": -1}, "store_limit takes a size"),
    ],
)
def test_a_wrong_option_is_refused(reader_of, options, message):
    with pytest.raises(KvsiftError, match=message):
        reader_of(**options)


def test_format_1_opens_and_is_written_alike(tmp_path):
    layout = SegmentLayout([LayerShape(2, 2, 1, torch.float16)] * 2)
    keys = torch.arange(1024).view(2, 256, 2).half()

    def opened(path):
        (uncut := UncutKV(Store(path), "model", layout, list(range(256)), False)).look_up()
        return uncut

    written = opened(tmp_path / "new")
    for layer in range(2):
        written.record(layer, keys + layer, -keys[..., :1], 256)
    written.save_state(256, {"0.conv.0": torch.ones(1, 2)})
    old = opened(shutil.copytree(FORMAT_1, tmp_path / "old"))
    assert old.recall(300, has_state=True)[1]["0.conv.0"].tolist() == [[1, 1]]
    assert all(map(torch.equal, layout.views(old.segments[0], 1), (keys + 1, -keys[..., :1])))
    old_files, new_files = (
        {p.name: p.read_bytes() for p in entries(tmp_path / n)} for n in ("old", "new")
    )
    assert new_files == old_files
