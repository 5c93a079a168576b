"""Models that no fast path knows, and chat templates, on random tiny models."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
import world
from random_models import PROMPTS, plain_inputs
from shapes import build_qwen
from training import fit, labels_with

from disrouter.agents.calibrated import asked_if_able
from disrouter.config import EngineSettings, Member
from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.engines.follow_up import follow_up_of
from disrouter.engines.hf.decoder_only import Batched, DecoderOnly
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.hf.padded import Padded
from disrouter.engines.identity import identify
from disrouter.engines.stats import RunStats
from disrouter.store import Store
from disrouter.tasks import prompts
from disrouter.types import Prompt, Request

TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
LINEAR = {f"linear_{side}_head_dim": 8 for side in ("key", "value")} | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "layer_types": ["linear_attention", "full_attention"],
}
# Each family's path, and its config: for a nested one, the text's and then the vision tower's.
FAMILIES = {
    "gemma3": (Padded, HEADS | {"sliding_window": 8}, TEXT | {"num_attention_heads": 2}),
    "gemma2": (Padded, HEADS | {"final_logit_softcapping": 0.5}, None),
    "qwen3_5": (Batched, HEADS | LINEAR, {"depth": 1, "hidden_size": 32, "num_heads": 2}),
    "lfm2": (Batched, HEADS | {"layer_types": ["conv", "full_attention"]}, None),
    "mamba": (Batched, {}, None),
    "rwkv": (DecoderOnly, {"attention_hidden_size": 32}, None),  # It ignores the mask.
}


@pytest.fixture(params=FAMILIES)
def family(request, tmp_path):
    path, text, vision = FAMILIES[request.param]
    words = world.tokenizer()
    text = TEXT | text | {"vocab_size": len(words), "initializer_range": 0.2}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    fields = {"text_config": text, "vision_config": vision} if vision else text
    kind = "AutoModelForImageTextToText" if vision else "AutoModelForCausalLM"
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **fields)
    model = getattr(transformers, kind).from_config(config).eval()
    if request.param == "rwkv":  # Its own start ignores every earlier token.
        for weight in model.parameters():
            weight.data.normal_(0, 0.3)
    reference = copy.deepcopy(model)
    model.generation_config.repetition_penalty = 5.0  # No path may apply this.
    folder = world.save(model, words, tmp_path / "model")
    return LoadedModel.load(identify(str(folder)), "cpu", "float32"), reference, path


@pytest.mark.long
def test_any_model_writes_what_generate_does_and_trains(family, tmp_path):
    engine, reference, path = family
    assert type(engine.network) is path
    requests = [Request(prompt, limit) for prompt, limit in zip(PROMPTS, (3, 9, 5), strict=False)]
    for request, sequence in zip(requests, in_order(engine.write(requests)), strict=True):
        ids = plain_inputs(engine, request.prompt)["input_ids"]
        mask, limit = torch.ones_like(ids), request.max_new_tokens
        plain = reference.generate(input_ids=ids, attention_mask=mask, max_new_tokens=limit)
        assert sequence.tokens == plain[0, ids.shape[1] :].tolist()
    drawn = [Request(prompt, 4, 3.0, 0, n) for prompt in PROMPTS[:2] for n in range(2)]
    assert in_order(engine.generate(drawn)) == [in_order(engine.generate([r]))[0] for r in drawn]

    labels = labels_with([1.0, 0.0] * 2)
    probes = [asked_if_able(label.query) for label in labels]
    for probe, verdict in zip(probes, in_order(engine.verdicts(probes)), strict=True):
        logits = reference(**plain_inputs(engine, probe.prompt)).logits[0, -1]
        expected = logits[list(engine.codec.sides(probe))].softmax(0)[0].item()
        assert verdict.probability == pytest.approx(expected, abs=2e-3)
    sizes = ("sft.examples=4", "sft.batch_size=2", "sft.learning_rate=1e-2", "rl.examples=2")
    sizes += ("training.gradient_checkpointing=true", "calibrated.epochs=1")
    start, _ = fit(engine, "sft", labels, tmp_path / "sft", *sizes)
    tuned, _ = fit(engine, "rl", labels, tmp_path / "rl", *sizes, start=start)
    calibrated, _ = fit(engine, "calibrated", labels, tmp_path / "calibrated", *sizes)
    said = [in_order(engine.verdicts(probes, a))[0].probability for a in (None, tuned, calibrated)]
    assert len(set(said)) == 3
    assert b"vision" not in (start.path / "adapter_model.safetensors").read_bytes()


TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
THINKS = TURNS + "{% if enable_thinking is defined and not enable_thinking %}no thought{% endif %}"
DATED = "Today: {{ date_string | default(strftime_now('%d %b %Y')) }}\n" + TURNS
REFUSES = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS
DROPS = "user: {{ messages[-1].content }}\n"


@pytest.fixture
def member(tmp_path):
    def with_template(template, **arguments):
        words = world.tokenizer()
        words.chat_template = template
        folder = world.save(build_qwen("tiny", words), words, tmp_path / "model")
        given = Member(model=str(folder), cost=0, chat_template_kwargs=arguments)
        settings = EngineSettings(
            device="cpu", dtype="auto", max_prompt_tokens=None, batch_tokens=None
        )
        return CachedModel("m", given, settings, Store(tmp_path / "store"), RunStats())

    return with_template


def shown(model, system=""):
    codec = model.engine.loaded().codec
    return codec.decode(codec.encode(Prompt("Why?", system=system)).prompt)


def test_thinking_is_off_unless_asked_for_and_each_choice_has_its_own_replies(member):
    off, on, left = (
        member(THINKS, **x) for x in ({}, {"enable_thinking": True}, {"enable_thinking": None})
    )
    assert ["no thought" in shown(model) for model in (off, on, left)] == [True, False, False]
    assert (
        len({off.keys.current, on.keys.current, left.keys.current})
        == len({m.keys.lasting for m in (off, on, left)})
        == 3
    )
    # A template that reads no argument keeps the replies that earlier releases stored.
    assert member(TURNS).engine.template == left.engine.template == {}


def test_the_date_in_a_prompt_is_fixed(member):
    assert shown(member(DATED)).startswith("Today: 26 Jul 2024\n")
    assert shown(member(DATED, strftime_now="2031-01-02")).startswith("Today: 02 Jan 2031\n")
    assert shown(member(DATED, date_string="soon")).startswith("Today: soon\n")


def test_a_system_prompt_reaches_a_model_whose_template_has_no_place_for_it(member):
    assert shown(member(TURNS), "Be brief.").startswith("system: Be brief.\nuser: Why?")
    for template in (REFUSES, DROPS):
        assert shown(member(template), "Be brief.").startswith("user: Be brief.\n\nWhy?")


def test_a_thought_that_the_template_opened_is_part_of_the_reply_and_is_closed_once(member):
    model, query = member(TURNS + "<think>\n"), world.questions(1)[0]
    request = prompts.request(Prompt(query.question), query, limit=3, follow_up=2)
    (reply,) = model.generate("thinking", [request])
    assert reply.text.startswith("<think>\n") and reply.followed_up
    codec = model.engine.loaded().codec
    (cut,) = model.generate("thinking", [replace(request, follow_up=0)])
    asked = codec.decode(list(codec.encode(follow_up_of(request, cut).prompt).followed_by()))
    assert (asked.count("<think>"), asked.count("</think>")) == (1, 1)
    # Replies that were stored without the tag are set apart.
    assert "opens_a_block" in str(model.engine.key_parts)
    assert "opens_a_block" not in str(member(TURNS).engine.key_parts)
