"""`kvsift vllm serve` on a pretrained model, with its engine in a process of its own."""

import json
import re
import socket
import sys
import urllib.request

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvsift
from support.in_vllm import ON_A_CPU, assert_follows_the_oracle
from support.models import generate
from support.oracle import every_cut
from support.serving import launched

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILLER = "The boiler burns pellets, and the gutters are cleared in May. "
TEXT = f"{FILLER * 9}The spare key is under the blue pot. {FILLER * 9}\n\nWhere is the spare key?"
MESSAGES = [{"role": "user", "content": TEXT}]


def flags(options):
    for name, value in options.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{name}" if value else f"--no-{name}"
        else:
            yield f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


@pytest.mark.download
def test_the_openai_client(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    budget = 64 + len(ids) % 16
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"max_model_len": 1024, "kv_cache_memory_bytes": 2**27, "async_scheduling": True}
    options |= {"host": "127.0.0.1", "port": port, "policy": "even:trail", "budget": budget}
    command = [sys.executable, "-m", "kvsift", "vllm", "serve", MODEL, *flags(ON_A_CPU | options)]
    ready = re.compile("(Application startup complete)")
    with launched(tmp_path, command, ready, 400, VLLM_ENABLE_V1_MULTIPROCESSING="1"):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")

        def chat(**extra):
            options = {"max_tokens": 12, "temperature": 0, "logprobs": True}
            more = {"vllm_xargs": extra, "return_token_ids": True}
            return client.chat.completions.create(
                model=MODEL, messages=MESSAGES, extra_body=more, **options
            )

        (choice,) = chat().choices
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            metrics = reply.read().decode()
        for extra, cause in [
            ({"kvsift_policy": "os:getcwd"}, "Unknown"),
            ({"kvsift_repeat": "x"}, "auto"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                chat(**extra)
        assert chat(kvsift_repeat="auto").usage.prompt_tokens > 1.8 * len(ids)
    assert f"kvsift_evicted_tokens_total {len(ids) - budget}.0" in metrics
    assert f"kvsift_freed_blocks_total {(len(ids) - budget) // 16}.0" in metrics
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    )
    with every_cut() as cuts, kvsift.sift(model, "even:trail", budget=budget) as cache:
        generate(model, torch.tensor([ids]), cache, new=1)
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert_follows_the_oracle(model, ids, choice.token_ids, logprobs, cuts)
