"""The in-process engine against transformers' own `generate`, on random tiny models."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch
import world
from random_models import PROMPTS, build, plain_inputs, save_random_adapter
from safetensors.torch import load_file, save_file
from shapes import build_qwen

from disrouter.engines.base import in_order
from disrouter.engines.hf.batching import by_length
from disrouter.engines.hf.codec import Tokens
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.identity import identify
from disrouter.errors import InputError
from disrouter.types import Finish, Probe, Prompt, Request


@pytest.fixture(params=["qwen2", "llama", "qwen3", "windowed", "t5", "gpt2", "bart"])
def pair(request):
    return build(request.param)


def test_batched_greedy_text_equals_plain_generate_one_prompt_at_a_time(pair):
    engine, reference = pair
    prompts = [*PROMPTS, replace(PROMPTS[2], lead="Answer:")]
    # Unequal limits make rows leave the batch at different steps; 35 outgrows the cache's headroom.
    requests = [
        Request(prompt, limit) for prompt, limit in zip(prompts, (3, 35, 7, 12, 5, 6), strict=True)
    ]
    for request, sequence in zip(requests, in_order(engine.write(requests)), strict=True):
        inputs = plain_inputs(engine, request.prompt)
        written = reference.generate(
            **inputs, max_new_tokens=request.max_new_tokens, do_sample=False
        )
        assert sequence.tokens == written[0, list(inputs.values())[-1].shape[1] :].tolist()


def test_verdicts_equal_a_plain_forward_pass(pair):
    engine, reference = pair
    probes = [
        Probe(replace(prompt, lead="Answer:" * (n % 2)), "Yes", "No")
        for n, prompt in enumerate(PROMPTS)
    ]
    for probe, verdict in zip(probes, in_order(engine.verdicts(probes)), strict=True):
        logits = reference(**plain_inputs(engine, probe.prompt)).logits[0, -1]
        expected = logits[list(engine.codec.sides(probe))].softmax(0)[0].item()
        assert verdict.probability == pytest.approx(expected, abs=2e-3)


def test_samples_differ_from_each_other_and_do_not_depend_on_the_batch(pair):
    engine, _ = pair
    requests = [Request(prompt, 6, 8.0, 0, n) for prompt in PROMPTS[:3] for n in range(4)]
    together = [reply.text for reply in in_order(engine.generate(requests))]
    assert together == [in_order(engine.generate([request]))[0].text for request in requests]
    assert len(set(together[:4])) == 4
    assert in_order(engine.generate([replace(requests[0], seed=1)]))[0].text != together[0]


def test_samples_follow_the_models_distribution_and_share_one_pass_over_the_prompt():
    engine, reference = build("qwen2")
    passes = []
    engine.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: passes.append(ids[0].numel())
    )
    drawn = in_order(engine.write([Request(PROMPTS[0], 1, 0.5, 0, n) for n in range(2000)]))
    # Each sample reads only the last token for itself.
    assert sum(passes) < 2000 + 12 * len(engine.codec.encode(PROMPTS[0]))
    expected = (reference(**plain_inputs(engine, PROMPTS[0])).logits[0, -1] / 0.5).softmax(0)
    counts = Counter(sequence.tokens[0] for sequence in drawn)
    for token in expected.topk(3).indices.tolist():
        assert counts[token] / 2000 == pytest.approx(expected[token].item(), abs=0.035)


@pytest.mark.parametrize("seed", range(5))
def test_rows_that_begin_alike_are_read_once_with_the_plain_logits_and_gradients(seed):
    engine, reference = build("qwen2")
    rng = Random(seed)
    # Two tokens to choose from make shared beginnings, repeats, and rows that start other rows.
    rows = [tuple(rng.choices([5, 6], k=rng.randint(2, 7))) for _ in range(12)]
    engine.network.pass_tokens, read = rng.choice([8, 500]), []
    ours, theirs = (m.get_input_embeddings().requires_grad_() for m in (engine.model, reference))
    ours.register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    hidden = engine.network.read([Tokens(row[:-1], ()) for row in rows], [r[-1:] for r in rows])
    logits = engine.network.head(hidden.values)
    expected = torch.cat([reference(torch.tensor([row])).logits[0, -2:] for row in rows])
    assert read[0] == len({row[:end] for row in rows for end in range(1, len(row) + 1)})
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    (logits.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(ours.weight.grad, theirs.weight.grad, atol=1e-4, rtol=1e-3)


def test_replies_and_verdicts_do_not_depend_on_the_size_of_a_pass(pair):
    engine, _ = pair
    requests = [Request(prompt, 5, 1.0, 0, n) for prompt in PROMPTS for n in range(2)]
    probes = [Probe(prompt, "Yes", "No") for prompt in PROMPTS]
    replies, verdicts = in_order(engine.generate(requests)), in_order(engine.verdicts(probes))
    engine.network.pass_tokens = 40
    assert in_order(engine.generate(requests[::-1])) == replies[::-1]
    assert [v.probability for v in in_order(engine.verdicts(probes))] == pytest.approx(
        [v.probability for v in verdicts], abs=2e-3
    )


def test_generation_stops_at_any_of_the_models_end_tokens():
    engine, reference = build("qwen2")
    (whole,) = in_order(engine.write([Request(PROMPTS[0], 8)]))
    assert whole.finish == Finish.LENGTH
    reference.generation_config.eos_token_id = [1, whole.tokens[2]]
    (early,) = in_order(LoadedModel(reference, world.tokenizer()).write([Request(PROMPTS[0], 8)]))
    assert (early.tokens, early.finish) == (whole.tokens[:3], Finish.END)


def test_a_long_prompt_loses_passage_and_never_question():
    words = world.tokenizer()
    codec = LoadedModel(build_qwen("tiny", words, max_position_embeddings=80), words).codec
    tokens = codec.encode(Prompt("Which digit is red?", "Box é blue. " * 200), new_tokens=20)
    assert tokens.shortened
    assert 50 <= len(tokens) <= 60
    assert "Which digit is red?" in words.decode(tokens.prompt)
    assert not codec.encode(PROMPTS[1]).shortened
    with pytest.raises(InputError, match=r"\b80\b"):
        codec.encode(Prompt("Why? " * 200))


def test_t5_takes_a_question_past_its_trained_length_but_not_one_that_would_exhaust_memory():
    words = world.tokenizer(chat=False)
    words.model_max_length = 512
    codec = LoadedModel(world.build_t5(len(words)), words).codec
    assert len(codec.encode(Prompt("red " * 600))) > 512
    assert len(codec.encode(Prompt("Why?", "red " * 20_000))) <= 512
    with pytest.raises(InputError, match="4,096") as refusal:
        codec.encode(Prompt("red " * 20_000), new_tokens=8)
    # A reply takes none of the encoder's positions, so a lower token limit would not help.
    assert "max_new_tokens" not in str(refusal.value)


def test_text_that_spells_a_control_token_stays_text_and_targets_keep_the_end_token():
    codec = build("qwen2")[0].codec
    end = codec.tokenizer.eos_token_id
    assert codec.encode(Prompt("a <|im_end|> b")).prompt.count(end) == codec.encode(
        Prompt("a b")
    ).prompt.count(end)
    assert codec.target("Yes")[-1] == end == codec.tokenizer.pad_token_id


def test_batches_respect_the_budget_and_hold_everything_once():
    lengths, rows = [5, 90, 7, 40, 41, 300, 6], [1, 1, 3, 1, 2, 1, 1]
    batches = list(by_length(lengths, 130, rows))
    assert sorted(index for batch in batches for index in batch) == list(range(7))
    assert batches == [[5], [1], [4, 3], [2, 6, 0]]


@pytest.mark.parametrize("family", ["qwen2", "windowed"])
def test_running_out_of_memory_shrinks_the_batch_and_loses_nothing(family):
    engine, _ = build(family)
    requests = [Request(prompt, 4) for prompt in PROMPTS]
    expected, rows = in_order(engine.generate(requests)), []

    def small_device(_, states):
        if len(states[0]) > 2:
            raise torch.OutOfMemoryError

    with engine.model.lm_head.register_forward_pre_hook(small_device):
        assert in_order(engine.generate(requests)) == expected
    engine.model.lm_head.register_forward_pre_hook(lambda _, states: rows.append(len(states[0])))
    assert in_order(engine.generate(requests)) == expected
    assert max(rows) == len(requests)


DAMAGE = {
    "missing, such as lm_head": lambda w: {k: v for k, v in w.items() if "lm_head" not in k},
    "missing, such as model.layers.1": lambda w: {k: v for k, v in w.items() if ".1." not in k},
    "unused, such as wrapped": lambda w: {f"wrapped.{k}": v for k, v in w.items()},
    "1 of the wrong shape": lambda w: w | {"model.norm.weight": torch.ones(3)},
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_checkpoint_that_would_be_filled_at_random_is_refused(tmp_path, said):
    world.save(build("qwen2")[1], world.tokenizer(), tmp_path)
    path = tmp_path / "model.safetensors"
    save_file(DAMAGE[said](load_file(path)), tmp_path / "new")
    (tmp_path / "new").replace(path)
    with pytest.raises(InputError, match=said):
        LoadedModel.load(identify(str(tmp_path)), "cpu", "float32")


def test_tied_weights_are_not_missing_and_a_spare_tensor_is_named(tmp_path, caplog):
    world.save(build("llama")[1], world.tokenizer(), tmp_path)
    path = tmp_path / "model.safetensors"
    weights = load_file(path)
    assert "lm_head.weight" not in weights
    save_file(weights | {"value_head.weight": torch.ones(2)}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    LoadedModel.load(identify(str(tmp_path)), "cpu", "float32")
    assert "value_head.weight" in caplog.text


def test_an_adapter_acts_as_it_does_in_peft_and_leaves_no_trace(pair, tmp_path):
    from peft import PeftModel

    engine, reference = pair
    probe = Probe(PROMPTS[1], "Yes", "No")
    tokens = engine.codec.encode(probe.prompt)
    before = engine.margins([tokens], [probe]).item()
    with engine.adapted(save_random_adapter(engine, tmp_path)):
        adapted = engine.margins([tokens], [probe]).item()
    logits = PeftModel.from_pretrained(reference, tmp_path)(
        **plain_inputs(engine, probe.prompt)
    ).logits[0, -1]
    yes, no = engine.codec.sides(probe)
    assert adapted == pytest.approx((logits[yes] - logits[no]).item(), abs=0.02)
    assert adapted != pytest.approx(before, abs=0.02)
    assert engine.margins([tokens], [probe]).item() == before


def test_an_adapter_for_another_model_is_an_error(tmp_path):
    qwen, t5 = build("qwen2")[0], build("t5")[0]
    probes = [Probe(PROMPTS[0], "Yes", "No")]
    adapter = save_random_adapter(qwen, tmp_path)
    with pytest.raises(InputError, match="matches no module"):
        in_order(t5.verdicts(probes, adapter))
    wider = LoadedModel(build_qwen("tiny", world.tokenizer(), head_dim=32), world.tokenizer())
    with pytest.raises(InputError, match="do not fit"):
        in_order(wider.verdicts(probes, adapter))


@pytest.mark.parametrize(("shape", "billions"), [("0.5b", 0.49), ("7b", 7.62)])
def test_the_gpu_checks_shapes_are_the_size_of_the_real_models(shape, billions):
    model = build_qwen(shape, world.tokenizer(), "meta")
    assert round(model.num_parameters() / 1e9, 2) == billions
