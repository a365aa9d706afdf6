"""Deriving many settings from one prefill gives what each gives alone."""

import dataclasses
import gc
import weakref

import pytest
import torch

import kvsift
from benchmarks import flops
from kvsift.evaluate.explanation import explain
from kvsift.evaluate.settings import Setting, listed, modes, sweep
from kvsift.evaluate.sweep import Conditions, Sweep, sweep_example
from kvsift.evaluate.timing import peak_bytes, time_settings
from kvsift.eviction.options import Mode
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.paged.engine import PagedEngine
from kvsift.paged.prefill_pass import PartialSequence
from kvsift.probe.flops import Flops
from kvsift.reader.answering import Pipeline
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import parse_method
from kvsift.text.prompts import Prompts
from kvsift.workers.local import Loaded
from support.evaluating import EXAMPLE, assert_same_outcomes
from support.models import FAMILIES, tiny
from support.repeating import QUESTION, SAID, TEXT, random_gate, templated, tokens_through

POLICIES = (
    "snapkv(window=4|9),graphkv(similarity=qk):pyramidkv(window=6),h2o(window=3),"
    "cake(window=4),streaming,random"
)
REPEATS = "none,full,partrep(selector=gate|surprisal|attention|random),summary,echo,full-h2o,auto"
CHOICE = dataclasses.replace(
    EXAMPLE, prefix="Answer:", choices=("A", "B", "long one"), answers=("B",)
)
FEW = sweep(["snapkv(window=4),h2o(window=3)"], ["12,30"], [])


def load(model, tokenizer):
    return Loaded(TransformersModel(model, Prompts(tokenizer)))


def outcomes(model, tokenizer, settings, example=EXAMPLE, share=True, **conditions):
    return Sweep(load(model, tokenizer), Conditions(**conditions), example, settings).run(share)


def assert_sharing_changes_nothing(model, tokenizer, settings, *example, **conditions):
    together = outcomes(model, tokenizer, settings, *example, **conditions)
    alone = outcomes(model, tokenizer, settings, *example, share=False, **conditions)
    assert_same_outcomes(together, alone)
    assert len({round(outcome["kl"], 4) for outcome in together.values()}) > len(settings) / 2


@pytest.mark.parametrize("family", FAMILIES)
def test_every_policy_on_every_family(family, tokenizer):
    assert_sharing_changes_nothing(tiny(family), tokenizer, sweep([POLICIES], ["20"], []))


@pytest.mark.parametrize("example", [EXAMPLE, CHOICE], ids=["generated", "chosen"])
@pytest.mark.parametrize("before", [False, True])
def test_every_repetition(model, tokenizer, user_gate_folder, example, before):
    random_gate(user_gate_folder / "gate.safetensors", model, tokenizer)
    settings = sweep(["full,h2o(window=3)"], ["25"], [REPEATS])
    assert_sharing_changes_nothing(model, tokenizer, settings, example, before_question=before)


@pytest.mark.parametrize("before", [False, True])
def test_unequal_heads_and_the_later_scorers(model, tokenizer, before):
    policies = "ada:expected-attention,global:snapkv(window=4),kvzip,keydiff,tova"
    settings = sweep([policies], ["20"], ["none,full"])
    assert_sharing_changes_nothing(model, tokenizer, settings, before_question=before)


@pytest.fixture
def no_padded_rows(monkeypatch):
    """On some processors a prompt's products are padded, which is not the model's arithmetic."""
    monkeypatch.setattr("kvsift.models.tuning.mkl_skips_avx512", lambda: False)


@pytest.mark.usefixtures("no_padded_rows")
@pytest.mark.parametrize(
    ("policy", "chunk", "uncounted"),
    [("streaming", 20, 0.02), ("tova", 20, 0.02), ("kvzip", None, 0.35)],
)
def test_flops_follow_chunks_and_replays(model, tokenizer, policy, chunk, uncounted):
    """A replay's cue and its scores are not in the formula."""
    example = dataclasses.replace(EXAMPLE, context=TEXT * 4 + EXAMPLE.context, max_new_tokens=1)
    setting = Setting(policy, "12", mode=Mode(chunk=chunk))
    formula = outcomes(model, tokenizer, [setting], example)[setting.label]["prefill_flops"]
    reader = kvsift.Reader(model, tokenizer, policy, budget=12, chunk=chunk)
    with flops.counter() as counter:
        reader.ask(TEXT * 5, QUESTION, max_new_tokens=1)
    assert formula == pytest.approx(counter.get_total_flops(), rel=uncounted)


def test_beams(model, tokenizer):
    assert_sharing_changes_nothing(model, tokenizer, FEW, beams=3)


@pytest.mark.parametrize("before", [False, True])
def test_an_outcome_is_what_the_reader_gives(model, tokenizer, before):
    settings = sweep(["snapkv(window=4)"], ["12,0.5"], ["none,partrep(selector=surprisal)"])
    settings += sweep(["ada:snapkv(window=4)"], ["12"], [], modes(["20"], ["none,8"], True))[1:]
    results = outcomes(model, tokenizer, settings, before_question=before)
    for setting in settings:
        options = dataclasses.asdict(setting)
        del options["graphkv"]
        reader = kvsift.Reader(model, tokenizer, **options.pop("mode"), **options)
        if before:
            answer = reader.read(TEXT).ask(QUESTION, max_new_tokens=5)
        else:
            answer = reader.ask(TEXT, QUESTION, max_new_tokens=5)
        assert results[setting.label]["output"] == answer.text
        for cost in ("prompt_tokens", "repeated_tokens", "kept_tokens", "cache_bytes"):
            assert results[setting.label][cost] == getattr(answer, cost)


def test_the_prompt_is_read_once_and_decoded_as_one_batch(model, tokenizer, monkeypatch):
    rows, step = [], PagedEngine.decode
    monkeypatch.setattr(PagedEngine, "decode", lambda s, c, t: rows.append(len(c)) or step(s, c, t))
    settings = sweep([POLICIES], ["20,30"], ["none,partrep(selector=surprisal|low-loss)"])
    with tokens_through(model.model.layers[0]) as counts:
        outcomes(model, tokenizer, settings)
    shared_tokens = len(f"-user\n{SAID}")
    assert [count for count in counts if count >= shared_tokens] == [shared_tokens]
    assert rows == [len(settings)] * 4


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "mamba"])
def test_fidelity_and_choices_equal_their_formulas(family, tokenizer):
    model, settings = tiny(family), sweep([], [], ["full"])
    prompts = [templated(tokenizer, text) for text in (SAID, f"{SAID}\n\n{SAID}")]

    def along(prompt, ids):
        logits = model(torch.cat([prompt, torch.tensor([ids])], dim=1)).logits
        return logits[0, prompt.shape[1] - 1 : -1].log_softmax(dim=-1)

    reader = kvsift.Reader(model, tokenizer, "full")
    answer = reader.ask(TEXT, QUESTION, max_new_tokens=5).token_ids
    full, repeated = (along(prompt, answer) for prompt in prompts)
    results = outcomes(model, tokenizer, settings)["repeat:full"]
    assert results["kl"] == pytest.approx(
        (full.exp() * (full - repeated)).sum(1).mean().item(), abs=1e-4
    )
    assert results["top1"] == (full.argmax(1) == repeated.argmax(1)).sum().item() / 5

    def logprobs(choice):
        prompt = torch.cat([prompts[1], torch.tensor([tokenizer.encode("Answer:")])], dim=1)
        ids = tokenizer.encode(f" {choice}")
        return along(prompt, ids)[range(len(ids)), ids]

    choices = sorted(("Ab", "B", "long one", "qq q", "zebra"), key=lambda c: logprobs(c).mean())
    for offered in (choices, choices[:-1], choices[:2]):
        example = dataclasses.replace(CHOICE, choices=tuple(offered), answers=(offered[1],))
        chosen = outcomes(model, tokenizer, settings, example)["repeat:full"]
        assert chosen["output"] == offered[-1]
        among_them = torch.stack([logprobs(choice).sum() for choice in offered]).log_softmax(0)
        assert chosen["logprob"] == pytest.approx(among_them[1].item(), abs=1e-3)


def test_the_next_token_is_compared_along_the_whole_answer(model, tokenizer, monkeypatch):
    example, settings = dataclasses.replace(EXAMPLE, max_new_tokens=12), FEW[:2]
    whole = outcomes(model, tokenizer, settings, example)[FEW[1].label]
    monkeypatch.setattr("kvsift.evaluate.answers.FIDELITY_TOKENS", 1)
    results = outcomes(model, tokenizer, settings, example)[FEW[1].label]
    assert results["same_next_token"] == whole["top1"] < results["top1"] == 1


def test_a_choice_of_one_token_sees_only_what_was_kept(model, tokenizer, monkeypatch):
    monkeypatch.setattr("kvsift.evaluate.answers.FIDELITY_TOKENS", 1)
    settings = sweep(["knorm"], ["4"], [])
    assert outcomes(model, tokenizer, settings, CHOICE)["knorm@4"]["kl"] > 0.01
    assert outcomes(model, tokenizer, settings, EXAMPLE)["knorm@4"]["kl"] == 0


def test_another_model_picks(model, tokenizer, tmp_path):
    picker = tiny("qwen3")
    picker.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    method = "partrep(selector=surprisal)"
    _, unborrowed, borrowed = outcomes(
        model, tokenizer, sweep([], [], [f"{method},{method}@{tmp_path}"])
    ).values()
    prompt = templated(tokenizer, kvsift.rewrite(picker, tokenizer, SAID, method))
    expected = model.generate(prompt, max_new_tokens=5)[0, prompt.shape[1] :]
    assert borrowed["output"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert borrowed["kl"] != unborrowed["kl"]
    assert borrowed["prefill_flops"] > 1.3 * unborrowed["prefill_flops"]


def test_a_repetition_past_the_context_fails_alone(tokenizer):
    model = tiny("llama", max_position_embeddings=150)
    results = outcomes(model, tokenizer, sweep([], [], ["full,summary,partrep(selector=random)"]))
    assert "context of 150" in results.pop("repeat:full")["failure"]
    assert "context of 150" in results.pop("repeat:summary")["failure"]
    assert ["output" in outcome for outcome in results.values()] == [True, True]


@pytest.mark.parametrize(("spare_tokens", "prefills"), [(1, 1), (-1, len(FEW))])
def test_short_of_memory_the_settings_take_turns(
    model, tokenizer, monkeypatch, spare_tokens, prefills
):
    expected, rows, step = outcomes(model, tokenizer, FEW), [], PagedEngine.decode
    monkeypatch.setattr(PagedEngine, "decode", lambda s, c, t: rows.append(len(c)) or step(s, c, t))
    monkeypatch.setattr(PagedEngine, "predicted_bytes", lambda *_: 10**6)
    monkeypatch.setattr("kvsift.evaluate.sweep.free_memory", lambda _: 10**6 + 384 * spare_tokens)
    with tokens_through(model.model.layers[0]) as counts:
        assert_same_outcomes(outcomes(model, tokenizer, FEW), expected)
    assert set(rows) == {1}
    assert sum(count >= len(TEXT) for count in counts) == prefills


def test_only_what_does_not_fit_is_recorded_as_out_of_memory(model, tokenizer, monkeypatch):
    expected, step = outcomes(model, tokenizer, FEW), PagedEngine.decode

    def step_in_little_memory(self, sequences, tokens):
        if max(self.stats(sequences).kept_tokens) > 50:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return step(self, sequences, tokens)

    monkeypatch.setattr(PagedEngine, "decode", step_in_little_memory)
    results = outcomes(model, tokenizer, FEW)
    assert results.pop("full") == {"failure": "out of memory"}
    assert [o["output"] for o in results.values()] == [
        expected[label]["output"] for label in results
    ]


def test_the_shared_prefill_is_freed_before_decoding(model, tokenizer, monkeypatch):
    uncut, alive = weakref.WeakSet(), []
    create, step = PartialSequence.__init__, PagedEngine.decode
    monkeypatch.setattr(PartialSequence, "__init__", lambda s, *a: uncut.add(s) or create(s, *a))
    monkeypatch.setattr(
        PagedEngine, "decode", lambda s, c, t: alive.append(len(uncut)) or step(s, c, t)
    )
    outcomes(model, tokenizer, sweep(["snapkv(window=4)"], ["12"], ["none,full"]))
    assert set(alive) == {0}


def test_the_longest_prompt_is_prefilled_before_any_cache_is_held(model, tokenizer, monkeypatch):
    lengths, extend = [], PagedEngine.extend

    def record(self, jobs, pause=None):
        lengths.extend(len(job.prompt.ids) for job in jobs if not job.prompt.is_partial)
        return extend(self, jobs, pause)

    monkeypatch.setattr(PagedEngine, "extend", record)
    outcomes(model, tokenizer, sweep([], [], ["full"]))
    assert lengths[0] > lengths[1]


def test_a_document_is_kept_without_its_engine_until_memory_runs_out(model, tokenizer, monkeypatch):
    loaded, example = load(model, tokenizer), dataclasses.replace(EXAMPLE, shares_context=True)
    engines, step = weakref.WeakSet(), PagedEngine.decode
    monkeypatch.setattr(PagedEngine, "decode", lambda s, c, t: engines.add(s) or step(s, c, t))
    expected = sweep_example(loaded, Conditions(), example, FEW)
    gc.collect()
    assert ("document" in loaded.kept, len(engines)) == (True, 0)

    def step_if_no_document_is_kept(self, sequences, tokens):
        if "document" in loaded.kept:
            raise torch.OutOfMemoryError
        return step(self, sequences, tokens)

    monkeypatch.setattr(PagedEngine, "decode", step_if_no_document_is_kept)
    assert_same_outcomes(sweep_example(loaded, Conditions(), example, FEW), expected)


@pytest.mark.parametrize("past_the_switch", [-1, 3, 40])
@pytest.mark.parametrize("rope", ["longrope", "dynamic"])
def test_explain_plots_the_keys_of_a_whole_prefill(tokenizer, rope, past_the_switch):
    ids = templated(tokenizer, SAID)
    switch, rotation = ids.shape[1] - past_the_switch, {"rope_type": rope, "rope_theta": 1e4}
    if rope == "dynamic":
        rotation |= {"factor": 4.0}
        model = tiny("llama", max_position_embeddings=switch, rope_parameters=rotation)
    else:
        rotation |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        model = tiny("phi3", original_max_position_embeddings=switch, rope_parameters=rotation)
    expected = model(ids).past_key_values.layers[1].keys[0, 0]
    pipeline = Pipeline(load(model, tokenizer).model, Plan.of("snapkv(window=4)", 30, None))
    (turn,) = pipeline.questions([(TEXT, QUESTION)], pipeline.prompts)
    method = parse_method("partrep(selector=surprisal)")
    keys = explain(pipeline, turn, None, {"max_new_tokens": 4}, method, (1, 0)).keys
    torch.testing.assert_close(keys, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("no_padded_rows")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_formula_for_flops_equals_a_count(family, tokenizer):
    reader = kvsift.Reader(model := tiny(family), tokenizer, "full")
    with flops.counter() as counter:
        answer = reader.ask(TEXT, QUESTION, max_new_tokens=1)
    formula = Flops.of(model).prefill(answer.prompt_tokens)
    assert formula == pytest.approx(counter.get_total_flops(), rel=0.005)


def test_flops_count_only_active_experts_and_visible_keys():
    llama, mistral, mixtral = (
        Flops.of(tiny(f)).prefill(100) for f in ("llama", "mistral", "mixtral")
    )
    assert llama - mistral == 3 * 4 * 64 * sum(range(61))
    assert mixtral - llama == 3 * 2 * 100 * (3 * 64 * 96 + 64 * 4)


def test_the_peak_is_of_tensors_held_at_once():
    def work():
        first = torch.ones(2**20, dtype=torch.uint8)
        for _ in range(3):
            first.clone()

    assert peak_bytes(torch.device("cpu"), work) == pytest.approx(2 * 2**20, abs=1000)


def test_timing_runs_each_alone_and_ignores_stops(model, tokenizer, monkeypatch):
    model.generation_config.eos_token_id = list(range(260))
    shapes, step = [], PagedEngine.decode
    monkeypatch.setattr(
        PagedEngine, "decode", lambda s, c, t: shapes.append(len(c)) or step(s, c, t)
    )
    timed = time_settings(load(model, tokenizer), Conditions(), EXAMPLE, FEW[:2], rounds=2)
    assert shapes == [1] * (31 * 2 * 3)
    assert [len(row["ttft_s"]) for row in timed.values()] == [2, 2]


def test_lists_of_settings():
    assert listed(["a, b( n = 1|2, m=3|4 )", "a,c(t='x, y|z)')"]) == [
        *("a", "b(n=1,m=3)", "b(n=1,m=4)", "b(n=2,m=3)", "b(n=2,m=4)", "c(t='x, y|z)')")
    ]
    assert [s.label for s in sweep(["full,knorm"], ["8,25%"], ["none,echo,full"])] == [
        *("full", "knorm@8", "knorm@25%", "repeat:echo", "repeat:full"),
        *("knorm@8 repeat:full", "knorm@25% repeat:full"),
    ]
    assert [s.label for s in sweep([], [], [])] == ["full", "auto@512"]
