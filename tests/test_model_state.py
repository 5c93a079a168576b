"""Log-probabilities, hidden states and the shared prefill on each path, against plain passes."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from random_models import OTHER_FAMILIES, PROMPTS, build, plain_inputs
from simulated_gpu import exact_gpu

from disrouter.engines.base import in_order
from disrouter.engines.follow_up import follow_up_of
from disrouter.engines.hf.decoder_only import Batched
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.open_batch import LiveBatch
from disrouter.engines.hf.padded import Padded
from disrouter.store.results import result_of, values_of
from disrouter.support.hashing import digest
from disrouter.types import Finish, PausedReply, Prompt, Request

ANSWERS = [Request(prompt, 7, kind="number") for prompt in PROMPTS[:4]]
PATHS = {"continuous": Llama, "padded": Padded, "generate": Batched}
RESUMING = [
    *((family, path) for family in OTHER_FAMILIES for path in ("continuous", "padded")),
    *(("qwen2", "continuous"), ("qwen2", "graphs"), ("windowed", "padded"), ("t5", "")),
]


@pytest.fixture
def pair(request):
    family, path = request.param
    with exact_gpu(most_rows=6, sizes=(2, 6)) if path == "graphs" else nullcontext():
        engine, reference = build(family, "cuda" if path == "graphs" else "cpu")
        if path in PATHS and type(engine.network) is not PATHS[path]:
            assert path != "continuous"
            engine.network = PATHS[path](engine.model, 100)
        yield engine, reference


def on(cases):
    return pytest.mark.parametrize("pair", cases, indirect=True, ids="-".join)


def stages(answer):
    return [
        replace(answer, stop_after=0, hidden_state=True),
        replace(answer, stop_after=3, hidden_state=True, logprobs=True),
        replace(answer, logprobs=True),
    ]


def count_reads(engine):
    """A list that gains the number of tokens in each pass of the network that reads prompts."""
    model, read = engine.model, []
    stack = model.get_encoder() if model.config.is_encoder_decoder else model.get_decoder()
    layer = getattr(stack, "final_layer_norm", None) or stack.layers[0]
    layer.register_forward_pre_hook(lambda _, x: read.append(x[0].shape[:-1].numel()))
    return read


@torch.no_grad()
def plain_pass(engine, reference, prompt, tokens):
    """The tokens' log-probabilities, and each layer's output at the last of them."""
    inputs, outputs = plain_inputs(engine, prompt), []
    side = list(inputs)[-1]
    inputs[side] = torch.cat([inputs[side], torch.tensor([tokens], dtype=torch.long)], dim=1)
    decoder = reference.get_decoder()
    layers = getattr(decoder, "layers", None) or decoder.block
    hooks = [layer.register_forward_hook(lambda *call: outputs.append(call[2])) for layer in layers]
    logits = reference(**inputs).logits[0, -len(tokens) - 1 : -1]
    for hook in hooks:
        hook.remove()
    states = torch.stack([(x[0] if isinstance(x, tuple) else x)[0, -1] for x in outputs])
    states = (states / states.square().mean(1, keepdim=True).sqrt()).numpy()
    kept = [1, 2, 2, 3] if len(layers) == 4 else [0, 0, 1, 1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), states[kept]


@on([*RESUMING, ("olmo2", "generate")])
def test_a_shared_prefill_gives_the_separate_tokens_and_a_plain_passs_numbers(pair):
    engine, reference = pair
    separate = in_order(engine.write(ANSWERS))
    shared = in_order(engine.write([call for answer in ANSWERS for call in stages(answer)]))
    for place, (answer, alone) in enumerate(zip(ANSWERS, separate, strict=True)):
        sequences = shared[3 * place : 3 * place + 3]
        assert sequences[2].tokens == alone.tokens
        probe, early, whole = (result_of(values_of(sequence.reply())) for sequence in sequences)
        assert (probe.text, probe.new_tokens, probe.finish) == ("", 0, Finish.PAUSED)
        logprobs, _ = plain_pass(engine, reference, answer.prompt, alone.tokens)
        assert whole.logprobs == pytest.approx(logprobs, abs=2e-3)
        assert early.logprobs == whole.logprobs[:3]
        first, last = (
            plain_pass(engine, reference, answer.prompt, read)[1]
            for read in ([], alone.tokens[:-1][:3])
        )
        np.testing.assert_allclose(probe.hidden_state, first, atol=5e-3)
        np.testing.assert_allclose(early.hidden_state, (first + last) / 2, atol=5e-3)
        (by_itself,) = in_order(engine.generate(stages(answer)[1:2]))
        np.testing.assert_allclose(by_itself.hidden_state, early.hidden_state, atol=5e-3)
        assert (early.new_tokens, whole.hidden_state, probe.logprobs) == (3, None, None)


@on(RESUMING)
def test_a_paused_sample_goes_on_as_an_unbroken_one(pair):
    engine, _ = pair
    drawn = [replace(answer, temperature=2.0) for answer in ANSWERS]
    shared = in_order(engine.write([call for answer in drawn for call in stages(answer)]))
    assert [s.tokens for s in shared[2::3]] == [s.tokens for s in in_order(engine.write(drawn))]


@on([case for case in RESUMING if case[1] != "graphs"])
@pytest.mark.parametrize("live", [False, True])
def test_a_prompt_is_read_once_for_its_probe_its_answer_and_its_follow_up(pair, live):
    engine, _ = pair
    answer = replace(ANSWERS[3], follow_up=3)
    read, probe = count_reads(engine), stages(answer)[0]
    if live:
        session = PausedReply()
        in_order(engine.generate([replace(probe, session=session)]))
        (reply,) = in_order(engine.generate([replace(answer, session=session)]))
    else:
        _, reply = in_order(engine.generate([probe, answer]))
    read = sum(read)
    (first,) = in_order(engine.generate([answer.plain]))
    (more,) = in_order(engine.generate([follow_up_of(answer, first)]))
    assert (reply.text, reply.continuation.text) == (first.text, more.text)
    if engine.codec.encoder_decoder:
        assert read == first.prompt_tokens
    else:
        # Every token that is counted went through the model, but the last of each call.
        counted = [r.prompt_tokens + r.new_tokens for r in (reply, reply.continuation)]
        assert 0 <= sum(counted) - read <= 2
    assert reply.continuation.prompt_tokens < first.prompt_tokens / 2


@on([("qwen2", "continuous"), ("qwen2", "graphs")])
def test_live_replies_resume_after_others_have_used_their_slot(pair):
    engine, _ = pair
    answers = [replace(answer, follow_up=3) for answer in ANSWERS]
    expected, batch = in_order(engine.generate(answers)), LiveBatch(engine, engine.network)

    def run(requests):
        tickets, done = [batch.admit(request, None) for request in requests], {}
        while len(done) < len(tickets):
            done |= batch.step()
        return [done[ticket] for ticket in tickets]

    sessions = [replace(answer, session=PausedReply()) for answer in answers]
    run([stages(answer)[place % 2] for place, answer in enumerate(sessions)])
    assert run(sessions[::-1]) == expected[::-1]


def test_a_request_that_asks_for_nothing_more_keeps_its_key():
    request = Request(Prompt("Why?"), 8)
    assert digest(request) == "bf255e541d08b342b184b0c36a149635"  # As format 2 had it.
    keys = {digest(call) for call in (request, *stages(request), replace(request, stop_after=0))}
    assert len(keys) == 5
