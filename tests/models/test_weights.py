"""Other precisions, adapters, quantised weights and devices."""

import pytest
import torch
from peft import LoraConfig, PrefixTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import kvsift
from support.models import assert_equal, generate, padded, tiny, tokens, using
from support.oracle import masked_logits, snapshot
from support.watch import fingerprint

CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
DEVICES = ["cpu", pytest.param("cuda", marks=CUDA)]
POLICY = "graphkv:pyramidkv(window=4)"


def against_oracle(model, reference, policy=POLICY, device="cpu", **options):
    """Our logits, the oracle's, and those with nothing evicted."""
    with kvsift.sift(model, policy, budget=16, **options) as cache:
        sequence, logits = generate(model, tokens(64).to(device), cache)
    fed = sequence[:, :-1].to(reference.device)
    cuts = ([snapshot(reference, cache, 64)], [])
    return logits.cpu(), *(masked_logits(reference, fed, cut)[:, 63:].float().cpu() for cut in cuts)


def assert_far_nearer_the_oracle_than_the_full_cache(ours, oracle, full):
    assert (ours - oracle).norm() < 0.15 * (full - oracle).norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("policy", [POLICY, "h2o(window=4)"])
def test_precisions(device, dtype, family, policy):
    model, reference = tiny(family).to(device, dtype), tiny(family).to(dtype).float()
    assert_far_nearer_the_oracle_than_the_full_cache(
        *against_oracle(model, reference, policy, device)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_unequal_rows_under_autocast(model, dtype):
    with kvsift.sift(model, POLICY, budget=0.5) as cache, torch.autocast("cpu", dtype):
        sequences, logits = generate(model, padded([tokens(5), tokens(90, 1)]), cache)
    cuts = ([snapshot(model, cache, 90, row=1)], [])
    expected = (masked_logits(model, sequences[1:, :-1], cut)[0, 89:] for cut in cuts)
    assert_far_nearer_the_oracle_than_the_full_cache(logits[1], *expected)


def test_a_lora_adapter(model):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, config).eval()
    before = fingerprint(adapted)
    ours, oracle, _ = against_oracle(adapted, adapted)
    assert_equal(ours, oracle)
    assert [a.keys() for a in fingerprint(adapted)[0][3:]] == [a.keys() for a in before[0][3:]]
    with kvsift.sift(adapted, "full") as cache:
        logits = adapted(tokens(9), **using(cache)).logits
    assert_equal(logits, adapted(tokens(9)).logits)
    assert not torch.allclose(logits, tiny("llama")(tokens(9)).logits, atol=0.01)


def test_prefix_tuning_is_refused(model):
    adapted = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(kvsift.KvsiftError, match="PREFIX_TUNING"), kvsift.sift(adapted):
        pass


@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_work_and_say_that_they_do_not_compile(quantisable_model, bits):
    model = AutoModelForCausalLM.from_pretrained(
        quantisable_model,
        quantization_config=BitsAndBytesConfig(**{f"load_in_{bits}bit": True}),
        device_map="cpu",
        attn_implementation="eager",
    )
    with pytest.warns(UserWarning, match="decodes uncompiled.*Bnb"):
        results = against_oracle(model, model, compile=True)
    assert_far_nearer_the_oracle_than_the_full_cache(*results)


@pytest.mark.parametrize("main", ["cpu", pytest.param(0, marks=CUDA)])
def test_a_device_map_that_offloads(saved_model, model, tmp_path, main):
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], main)
    places |= {"model.embed_tokens": "disk", "model.layers.1": "disk", "model.layers.2": "cpu"}
    spread = AutoModelForCausalLM.from_pretrained(
        saved_model, device_map=places, offload_folder=tmp_path
    )
    own_forward = spread.forward
    with pytest.warns(UserWarning, match="decodes uncompiled.*offloaded"):
        ours, oracle, _ = against_oracle(spread, model, compile=True)
    assert_equal(ours, oracle)
    assert spread.forward is own_forward
