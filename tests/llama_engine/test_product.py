"""The reader and the commands, on GGUF files."""

import copy
import ctypes
import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import kvsift
from kvsift import Document, KvsiftError, Linger, Reader, Trail
from kvsift.eviction.unequal import Even
from kvsift.identity.model import Identity
from kvsift.llama_cpp.library import api
from llama_engine.tiny_files import SMALL, reference
from support.evaluating import write_questions

TEXT = " ".join(f"Boat {n * 37 % 101} left pier {n * n % 13}." for n in range(14))
NEW = {"max_new_tokens": 20}
ORIGINAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREENHOUSE = Path(__file__).parents[2] / "examples" / "greenhouse.txt"
FORMATS = Path(__file__).parents[1] / "formats"


class Late(Linger):
    """Cuts late, but without `linger`'s ranks, in which a text's equal bytes tie."""

    def score(self, layer):
        return Trail().score(layer)


LATE = Even(Late())


@pytest.fixture
def readers(files, tokenizer, monkeypatch):
    """Makes a reader of the GGUF file and one of the same model in transformers."""

    def make(name="llama", policy=None, **options):
        monkeypatch.setattr(
            reference(name).generation_config, "eos_token_id", files.load(name)[0].stop_tokens
        )
        return Reader(*files.load(name), policy, **options), Reader(
            reference(name), tokenizer, policy, **options
        )

    return make


def same(answers):
    ours, theirs = ((a.token_ids, a.read_tokens, a.kept_tokens, a.cache_bytes) for a in answers)
    assert ours == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": LATE, "budget": 48},
        {"policy": "snapkv", "budget": "20kb", "chunk": 64, "hold": True},
        {"repeat": "full"},
        {"repeat": "full", "policy": "snapkv", "budget": 0.25},
        {"repeat": "partrep(selector=surprisal)", "policy": "h2o", "budget": 64},
        {"repeat": "partrep(selector=attention)"},
        *({"repeat": name} for name in ("full-h2o", "echo")),
    ],
    ids=lambda options: re.sub(r"<.*>", "", str(options)),
)
def test_a_reader_answers_as_on_transformers(readers, options):
    same(reader.ask(TEXT, "Which pier?", **NEW) for reader in readers(**options))


@pytest.mark.parametrize("policy", [None, LATE])
def test_beams_and_batches_are_as_on_transformers(readers, policy):
    pair, options = readers(policy=policy, budget=policy and 48), {"max_new_tokens": 18}
    same(reader.ask(TEXT, "Which?", num_beams=3, **options) for reader in pair)
    batches = [r.ask_many([(TEXT, "Which?"), ("Tide.", "When?")], **options) for r in pair]
    for answers in zip(*batches, strict=True):
        same(answers)


@pytest.mark.parametrize("reuse", ["wide", "cut", "none"])
@pytest.mark.parametrize(("name", "policy"), [("llama", None), ("llama", LATE), ("lfm2", LATE)])
def test_a_chat_is_as_on_transformers(readers, name, policy, reuse):
    chats = [r.chat("Be brief.", reuse=reuse) for r in readers(name, policy, budget=policy and 48)]
    for message in TEXT, "Which pier?", "And the boat?":
        same(chat.ask(message, max_new_tokens=8) for chat in chats)


def test_a_chat_turn_of_one_token_is_still_cut(files):
    chat = Reader(*files.load("gemma3"), budget=48).chat(reuse="cut")
    for message in TEXT, "Which pier?":
        chat.ask(message, max_new_tokens=1)
        assert chat.stats().kept_tokens == (48,)


def test_repeat_auto_holds_the_prompts_own_cache(files):
    answer = Reader(*files.load("llama"), repeat="auto").ask(TEXT, "Which?", max_new_tokens=2)
    assert answer.kept_tokens <= answer.prompt_tokens < answer.read_tokens


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gemma3", {"budget": 48}),
        ("qwen3_5", {"budget": 48, "chunk": 100}),
        ("llama", {"budget": 48, "policy": "even:kvzip", "repeat": "partrep(selector=surprisal)"}),
        ("wide", {"budget": 48, "cache_bits": 4}),
    ],
    ids=str,
)
def test_a_saved_document_answers_as_it_did(files, tmp_path, name, options):
    loaded, repeat = files.load(name, "float16"), options.get("repeat")
    document = Reader(*loaded, **options).read(TEXT)
    document.save(tmp_path / "doc")
    again = Document.load(tmp_path / "doc", *loaded, repeat=repeat)
    same(d.ask("Which pier?", **NEW) for d in (document, again))
    assert again.stats().cache_bytes == document.stats().cache_bytes


@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_a_document_of_format_3_opens(files, name):
    """The stored files hold llama.cpp's sliding and recurrent state, which a new pin may change."""
    stored = Document.load(FORMATS / f"document-3-gguf-{name}.kvsift", *files.load(name))
    fresh = Reader(*files.load(name), "snapkv", budget=48).read(TEXT)
    same(document.ask("Which pier?", **NEW) for document in (stored, fresh))


def test_a_saved_document_opens_with_flash_attention_switched_off(files, tmp_path):
    document = Reader(*files.load("gemma3", "float16"), budget=48).read(TEXT)
    document.save(tmp_path / "doc")
    again = Document.load(tmp_path / "doc", *files.load("gemma3", "float16", flash_attention=False))
    same(d.ask("Which pier?", max_new_tokens=4) for d in (document, again))


def test_a_saved_document_fits_only_its_own_file(files, readers, tokenizer, tmp_path):
    for reader, name in zip(readers(budget=48), ("ours", "theirs"), strict=True):
        reader.read(TEXT).save(tmp_path / name)
    for name, loaded, difference in [
        ("ours", files.load("qwen3"), "other weights or settings"),
        ("ours", files.load("llama", "float16"), "dtype float32, not float16"),
        ("ours", (reference("llama"), tokenizer), "quantisation {'gguf'"),
        ("theirs", files.load("llama"), "transformers, not llama.cpp"),
    ]:
        with pytest.raises(KvsiftError, match=difference):
            Document.load(tmp_path / name, *loaded)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"policy": "trail"}, "trail keeps more in some heads.* Use even:trail.$"),
        ("llama", {"policy": "graphkv:cake(gamma=3)"}, r"Use even:graphkv:cake\(gamma=3\).$"),
        ("llama", {"policy": "ada:snapkv"}, "Use even:ada:snapkv"),
        ("llama", {"policy": "hunch"}, "needs a gate.* Use even:recital"),
        ("llama", {"renumber": True}, "cannot renumber in llama.cpp. Use chunks"),
        ("llama", {"compile": True}, "Leave out compile"),
        ("wide", {"cache_bits": 8}, "only with flash attention"),
        ("latent", {"budget": 48}, "deepseek2 models in llama.cpp: kvsift did not find plain keys"),
        ("mamba", {"budget": 48}, "only sliding or recurrent layers. The policy full"),
        ("alibi", {"repeat": "auto"}, "depends on more than its queries and keys"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_with_the_nearest_that_can(files, name, options, message):
    with pytest.raises(KvsiftError, match=message):
        Reader(*files.load(name), **options)


def test_small_heads_cannot_be_quantised_and_sift_is_for_transformers(files):
    with pytest.raises(KvsiftError, match="multiple of 32"):
        Reader(*files.load("llama", "float16"), cache_bits=8)
    with pytest.raises(KvsiftError, match="use Reader"), kvsift.sift(files.load("llama")[0]):
        pass


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--adapter=x", "takes no adapter"),
        ("--quantize=4bit", "Leave out --quantize"),
        ("--device=cuda", "Use --gpu-layers"),
        ("--dtype=bfloat16", "float16 or float32"),
        ("--revision=main", "is a file"),
        ("--threads=0", "threads must be"),
        ("--threads=9999", "at most 512 threads"),
        ("--gpu-layers=-1", "gpu_layers must be"),
    ],
)
def test_a_flag_that_does_not_apply_is_refused(files, command, flag, message):
    status, _, error = command("ask", GREENHOUSE, "When?", "--model", files["llama"], flag)
    assert status == 1
    assert message in error


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    path, params = (
        tmp_path_factory.mktemp("q4") / "q4.gguf",
        api.llama_model_quantize_default_params(),
    )
    params.ftype, params.pure, params.allow_requantize = api.LLAMA_FTYPE_MOSTLY_Q4_0, True, True
    assert not api.llama_model_quantize(os.fsencode(SMALL), os.fsencode(path), ctypes.byref(params))
    return path


def test_a_models_gate_serves_its_quantised_files(four_bits):
    text = GREENHOUSE.read_text("utf-8")[:1200]
    original = (
        AutoModelForCausalLM.from_pretrained(ORIGINAL),
        AutoTokenizer.from_pretrained(ORIGINAL),
    )
    loaded = original, kvsift.load_gguf(SMALL), kvsift.load_gguf(four_bits)
    expected, *found = (
        set(kvsift.rewrite(*pair, text, "partrep(selector=gate)")[len(text) :].split())
        for pair in loaded
    )
    assert [len(words & expected) >= 0.6 * len(expected) for words in found] == [True, True]


def test_another_models_gate_does_not(files):
    identity = files.load("llama")[0].identity()
    identity = copy.deepcopy(identity)  # A Ray worker sends one, so it holds no C pointer.
    moved = Identity(**dataclasses.asdict(identity))
    assert moved.difference(identity) is None
    moved.embeddings[0] += 0.05
    assert moved.difference(identity) == "other weights"
    assert identity.difference(files.load("gemma3")[0].identity()) is not None


def test_ask_compress_and_chat(command, tmp_path, monkeypatch):
    ask = "ask", GREENHOUSE, "Where is the spare key kept?", "--json", "--max-new-tokens=16"
    status, printed, _ = command(*ask, "--model", SMALL, "--budget=256", "--chunk=768")
    assert (status, json.loads(printed)["kept_tokens"]) == (0, 256)
    assert "blue watering can" in printed
    (tmp_path / "notes.txt").write_text(
        "The boiler burns pellets. " * 9 + "The key is under the blue pot."
    )
    assert command("compress", "notes.txt", "--model", SMALL, "--budget=64", "-o", "doc")[0] == 0
    assert "blue pot" in command("ask", "doc", "Where is the key?", "--max-new-tokens=16")[1]
    (tmp_path / "typed").write_text("Where is the key?\n")
    with (tmp_path / "typed").open() as typed:
        monkeypatch.setattr("sys.stdin", typed)
        assert "blue pot" in command("chat", "doc", "--max-new-tokens=16")[1]


def test_eval_scores_as_on_transformers_and_times_llama_cpps_memory(files, command):
    write_questions()
    sweep = "--policy=even:trail,h2o,even:kvzip", "--budget=40", "--repeat=none,full"
    # llama.cpp ends an answer at more tokens than the tiny model's config names.
    shutil.copytree(files.folder / "llama", "same")
    GenerationConfig(eos_token_id=files.load("llama")[0].stop_tokens).save_pretrained("same")
    outcomes = []
    for run, model in ("a", files["llama"]), ("b", "same"):
        options = "--model", model, "--dtype=float32", "--max-new-tokens=18", "-o", run
        status, _, error = command(
            "eval", "mine.csv", *sweep, *options, *["--time=1"] * (run == "a")
        )
        assert status == 0, error
        records = sorted(Path(run).rglob("records/**/*.json"))
        outcomes.append(
            [o for path in records for o in json.loads(path.read_text())["outcomes"].values()]
        )
    assert len(outcomes[0]) >= 8
    for ours, theirs in zip(*outcomes, strict=True):
        for name in "output", "kept_tokens", "cache_bytes", "prefill_flops":
            assert ours[name] == theirs[name]
        assert ours["kl"] == pytest.approx(theirs["kl"], abs=1e-3)
    peaks = re.findall(
        r'"peak_bytes": (\d+)', "".join(p.read_text() for p in Path("a").glob("*.json"))
    )
    assert min(map(int, peaks)) > 256 * 384  # No context has fewer cells, and torch sees none.


def test_tune_explain_repeat_and_gate_training(files, command, tmp_path):
    (tmp_path / "notes.txt").write_text(TEXT)
    (tmp_path / "questions.txt").write_text("Which pier?\nWhich boat?\n")
    model = "--model", files["gemma3"]
    for arguments in [
        ("tune", "notes.txt", "--questions=questions.txt", "--max-new-tokens=3"),
        ("explain", "notes.txt", "Which?", "--policy=graphkv:snapkv", "--budget=48"),
        ("gate", "train", GREENHOUSE, "--tokens=3000"),
        ("repeat", "notes.txt", "--selector=gate"),
    ]:
        status, _, error = command(*arguments, *model)
        assert status == 0, error
    assert (tmp_path / "kept.html").stat().st_size > len(TEXT)
    assert "Using the gate" in error


def test_no_gate_is_trained_for_hunch(files, command):
    status, _, error = command(
        "gate", "train", GREENHOUSE, "--for=hunch", "--model", files["llama"]
    )
    assert (status, "Use even:recital" in error) == (1, True)


def test_plan_predicts_the_cache_that_an_answer_reports(files, command):
    _, printed, _ = command(
        "plan", "--model", files["gemma3"], "--tokens=900", "--budget=48", "--json"
    )
    plan, answer = (
        json.loads(printed),
        Reader(*files.load("gemma3", "float16"), budget=48).ask(TEXT, "?"),
    )
    asked = plan["asked"]
    assert (asked["cache"], asked["held"], asked["state"]) == (
        answer.cache_bytes,
        answer.held_bytes,
        answer.state_bytes,
    )
    assert 0.9 < plan["weights"] / files["gemma3"].stat().st_size < 1


@pytest.mark.parametrize(
    "options",
    [{}, {"budget": 48}, {"budget": 48, "chunk": 70}, {"policy": "even:kvzip", "budget": 48}],
    ids=str,
)
def test_a_prefills_progress_adds_up_to_its_total(files, options):
    model, tokenizer = files.load("gemma3")
    reader, amounts = Reader(model, tokenizer, **options), []
    tokens = len(model.prompts.question(TEXT * 2, "?")) * (1 + ("policy" in options))
    with model.counting_work(amounts.append, 1, tokens) as total:
        reader.ask(TEXT * 2, "?", max_new_tokens=1)
    assert sum(amounts) == total > max(amounts)
