"""Continuous batching, with the CPU's device config and a GPU's, against plain `generate`."""

from dataclasses import replace
from random import Random

import pytest
import torch
import world
from random_models import OTHER_FAMILIES, PROMPTS, build, plain_inputs, save_random_adapter
from shapes import build_qwen
from simulated_gpu import exact_gpu

from disrouter.engines.base import in_order
from disrouter.engines.hf import continuous_batching, kv_cache, llama
from disrouter.engines.hf import model as loaded_model
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.model import PATHS, LoadedModel
from disrouter.engines.hf.padded import Padded
from disrouter.engines.hf.sampling import choose
from disrouter.types import Prompt, Request


@pytest.fixture
def gpu():
    """A simulated card, on which the batcher has few rows and so must refill them."""
    with exact_gpu(most_rows=6, sizes=(2, 6)) as simulated:
        yield simulated


def mixed_requests(temperature=0.0):
    rng = Random(0)
    return [
        Request(
            Prompt(f"Red {n % 9}?", "Box blue. " * (n % 9)), rng.randint(1, 20), temperature, 0, n
        )
        for n in range(18)
    ]


def tokens_of(engine, requests):
    return [sequence.tokens for sequence in in_order(engine.write(requests))]


def plain_tokens(engine, model, requests):
    written = []
    for request in requests:
        ids = plain_inputs(engine, request.prompt)["input_ids"]
        out = model.generate(input_ids=ids, max_new_tokens=request.max_new_tokens, do_sample=False)
        written.append(out[0, ids.shape[1] :].tolist())
    return written


@pytest.mark.parametrize("family", ["qwen2", "llama", "qwen3", *OTHER_FAMILIES])
def test_graphs_over_refilled_rows_write_what_plain_generate_does(family):
    requests = mixed_requests()[: 18 if family == "qwen2" else 4]
    with exact_gpu(most_rows=6, sizes=(2, 6)) as gpu:
        engine, reference = build(family, "cuda")
        written = tokens_of(engine, requests)
    assert written == plain_tokens(engine, reference, requests)
    assert isinstance(engine.network, Llama)
    # At most one for the check at loading, and one for each size of step.
    assert 1 <= gpu.counts["captures"] <= 3


@pytest.mark.parametrize("gathered_bytes", [0, 10**9])
def test_rows_are_refilled_within_a_small_cache(monkeypatch, gathered_bytes):
    monkeypatch.setattr(kv_cache, "_GATHERED_BYTES", gathered_bytes)
    (engine, reference), requests = build("qwen2"), mixed_requests()
    engine.batch_tokens, events = 250, []
    engine.network.release()
    engine.model.get_decoder().register_forward_pre_hook(lambda *_: events.append("read"))
    engine.model.lm_head.register_forward_pre_hook(lambda *_: events.append("step"))
    sizes, make = [], continuous_batching.KVCache
    monkeypatch.setattr(continuous_batching, "KVCache", lambda *a: sizes.append(a[1]) or make(*a))
    batches = list(engine.write(requests))
    assert [x.tokens for x in in_order(batches)] == plain_tokens(engine, reference, requests)
    assert max(sizes) <= 251
    assert " ".join(events).count("step read") >= 2 * len(batches)


def test_large_layers_on_a_cpu_give_the_plain_tokens(monkeypatch):
    monkeypatch.setattr(llama, "_LARGE_WEIGHT", 0)
    (engine, reference), requests = build("qwen2"), mixed_requests()[:6]
    assert "forward" in vars(engine.model.lm_head)
    assert tokens_of(engine, requests) == plain_tokens(engine, reference, requests)


@pytest.mark.long
def test_samples_are_the_same_with_any_device_config_and_on_every_path(request):
    requests = [*mixed_requests(2.0), *mixed_requests()[:3]]
    engine, _ = build("qwen2")
    expected = tokens_of(engine, requests)
    for path in PATHS[1:]:
        engine.network = path(engine.model, 100)
        assert tokens_of(engine, requests) == expected
    request.getfixturevalue("gpu")
    assert tokens_of(build("qwen2", "cuda")[0], requests) == expected


@pytest.mark.long
def test_graphs_follow_a_live_adapter_and_never_outlive_it(gpu, tmp_path):
    from peft import PeftModel

    (engine, reference), requests = build("qwen2", "cuda"), mixed_requests()[:2]
    base = plain_tokens(engine, reference, requests)
    assert tokens_of(engine, requests) == base
    with engine.adapted(save_random_adapter(engine, tmp_path)) as wrapper:
        peer = PeftModel.from_pretrained(reference, tmp_path, torch_device="cpu")
        before = tokens_of(engine, requests)
        assert before == plain_tokens(engine, peer, requests) != base
        for name, weight in [*wrapper.named_parameters(), *peer.named_parameters()]:
            if "lora_B" in name:
                weight.data.neg_()  # In place, as an optimiser does it.
        assert tokens_of(engine, requests) == plain_tokens(engine, peer, requests) != before
        with wrapper.disable_adapter():
            assert tokens_of(engine, requests) == base
    assert tokens_of(engine, requests) == base
    assert isinstance(engine.network, Llama)


@pytest.mark.parametrize("family", ["qwen2", "t5"])
def test_a_slow_batch_hands_over_its_finished_replies_with_their_follow_ups(monkeypatch, family):
    engine, _ = build(family)
    requests = [replace(request, kind="number", follow_up=2) for request in mixed_requests()[:6]]
    (whole,) = engine.generate(requests)
    monkeypatch.setattr(loaded_model, "HAND_OVER_SECONDS", 0)
    parts = list(engine.generate(requests))
    assert len(parts) > 1 and sum(map(len, parts)) == len(requests)
    assert in_order(parts) == in_order([whole])
    assert any(reply.continuation for reply in whole.values())


def test_a_resumed_run_forms_the_batches_of_an_unbroken_one():
    (engine, _), requests = build("qwen2"), mixed_requests(1.0)
    engine.batch_tokens = 120
    first, *rest = ([requests[i] for i in batch] for batch in engine.write(requests))
    left = [request for request in requests if request not in first]
    assert len(rest) > 1
    assert [[left[i] for i in batch] for batch in engine.write(left)] == rest


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_loop_that_fails_its_self_test_gives_way_to_the_next(monkeypatch, caplog, fault):
    def attention(cache, starts, used):
        if fault == "raises":
            raise RuntimeError("no kernel for this card")
        return kv_cache.cpu_attention(cache, starts, (used - 2).clamp(min=1))

    config = continuous_batching.DeviceConfig(attention, False, 1, 8, range(1, 9), 1)
    monkeypatch.setitem(continuous_batching.DEVICE_CONFIGS, "cpu", config)
    engine, reference = build("qwen2")
    requests = [Request(prompt, 6) for prompt in PROMPTS]
    assert type(engine.network) is Padded
    assert {"wrong": "deviations", "raises": "no kernel"}[fault] in caplog.text
    assert tokens_of(engine, requests) == plain_tokens(engine, reference, requests)


def test_bf16_passes_the_self_test_and_an_unsuited_architecture_is_named(caplog):
    words = world.tokenizer()
    model = build_qwen("tiny", words, dtype=torch.bfloat16, initializer_range=0.2)
    assert isinstance(LoadedModel(model, words).network, Llama)
    assert not caplog.text
    build("gpt2")
    assert "gpt2" in caplog.text


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_sampling_inverts_the_distribution_and_never_picks_an_impossible_token(vocabulary):
    torch.manual_seed(0)
    logits, uniforms = 3 * torch.randn(500, vocabulary), torch.rand(500)
    logits[:, [0, -1]] = -torch.inf
    uniforms[:2] = torch.tensor([0.0, 1.0])
    chosen = choose(logits, torch.full((500,), 0.7), uniforms)
    cumulative = (logits.double() / 0.7).softmax(-1).cumsum(-1)
    assert chosen[2:].equal(torch.searchsorted(cumulative, uniforms.double()[:, None])[2:, 0])
    assert chosen.min() > 0 and chosen.max() < vocabulary - 1
