"""Model folders as training scripts leave them: each is read rightly, or refused."""

import json
import re
import shlex
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import peft
import pytest
import torch
import transformers
from harness import compose
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from disrouter.config import Member
from disrouter.engines import keys
from disrouter.engines.adapter_check import write_check
from disrouter.engines.cached import CachedModel
from disrouter.engines.hf.chat import ChatTemplate
from disrouter.engines.identity import identify
from disrouter.engines.stats import RunStats
from disrouter.errors import DisrouterError, InputError, ServerError
from disrouter.stages.member import PoolMember
from disrouter.store import Store
from disrouter.store.adapters import CONFIG, WEIGHTS, Manifest, write_manifest
from disrouter.store.results import values_of
from disrouter.support.hashing import digest
from disrouter.types import Adapter, Finish, Probe, Prompt, Reply, Request, Verdict

# The model follows each of these words with the next.
CHAIN = ["assistant", "Oslo", "<stop>", "<start>", "user", "more", "<eos>"]
WORDS = ["<unk>", *CHAIN, "Where?", "system", "Briefly."]
TEXT = "{{ m.content }}"
PARTS = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
ASKED = Request(Prompt("Where?"), 8)
WRONG = Reply("an earlier reply", Finish.END, 1, 1)


def chat(content=TEXT, close="<stop>"):
    turns = "{% for m in messages %}<start> {{ m.role }} " + f"{content} {close} " + "{% endfor %}"
    return turns + "{% if add_generation_prompt %}<start> assistant{% endif %}"


def tokenizer(template=None, words=WORDS, special=True):
    raw = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token="<eos>", chat_template=template or chat()
    )
    made.add_tokens(["<start>", "<stop>"], special_tokens=special)
    return made


def save(folder, words=None, ends=("<eos>", "<stop>"), rows=16):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    ids = {"eos_token_id": list(map(WORDS.index, ends)), "bos_token_id": None}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=rows, num_attention_heads=2, **sizes, **ids)
    model = transformers.LlamaForCausalLM(config)
    model.model.embed_tokens.weight.data = torch.eye(rows, 16)
    for place in range(1, len(CHAIN)):
        model.lm_head.weight.data[place + 1, place] = 5
    model.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return model


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    weights = load_file(path)
    change(weights)
    save_file(weights, folder / "new", {"format": "pt"})
    (folder / "new").replace(path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def settings():
    return compose("engine.device=cpu", "engine.dtype=float32")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def opened(folder, tmp_path, settings, monkeypatch):
    """Opens the folder, with a reply in the store under the key that it has if it is sound."""
    vllm = ModuleType("vllm")
    vllm.__spec__ = ModuleSpec("vllm", None)
    monkeypatch.setitem(sys.modules, "vllm", vllm)

    def open_folder(backend="transformers", **member):
        store = Store(tmp_path / "store")
        plain = digest(identify(str(folder)).key, "float32", None, keys.STOP_RULE)
        store.replies.put("m", {digest(plain, None, ASKED): values_of(WRONG)})
        engine = settings.engine.model_copy(update={"backend": backend})
        return CachedModel(
            "m", Member(model=str(folder), cost=0, **member), engine, store, RunStats()
        )

    return open_folder


def not_finite(value, name="model.layers.1.mlp.up_proj.weight", dtype=torch.float32):
    def change(weights):
        weights[name] = weights[name].to(dtype)
        weights[name].view(-1)[-1] = value

    return lambda folder, _: edit_weights(folder, change)


def leave_an_adapter(folder, model):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)


def lose_the_tokenizer(folder, _):
    # For this architecture, transformers makes one up.
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')


def with_tokens(tokens, template=None, special=False):
    def change(folder, _):
        words = tokenizer(template, [*WORDS, *"abcde"])
        words.add_tokens(tokens, special_tokens=special)
        words.save_pretrained(folder)

    return change


def spare(name, value=1.0, shape=(16,)):
    added = {name: torch.full(shape, value)}
    return lambda folder, _: edit_weights(folder, lambda weights: weights.update(added))


FAULTS = [
    (not_finite(torch.nan), "up_proj.weight holds NaN"),
    (not_finite(-torch.inf, "lm_head.weight", torch.bfloat16), "lm_head.weight holds NaN"),
    (not_finite(torch.nan, "model.embed_tokens.weight"), "not finite"),
    (leave_an_adapter, "without adapter_config.json"),
    (lose_the_tokenizer, "has no tokenizer"),
    (with_tokens(["Bergen"]), "lacks 1 of its tokens, such as 'Bergen'"),
    (with_tokens(["<new>"], chat(close="<new>"), special=True), "such as '<new>'"),
    (lambda folder, _: save(folder, rows=2000), "it has 11 tokens, and the model 2,000"),
    (lambda folder, _: save(folder, ends=["more"]), "ordinary token 'more'"),
    (lambda folder, _: save(folder, tokenizer(chat("{{ m.value }}"))), "leaves the question out"),
    (lambda folder, _: edit_config(folder, num_hidden_layers=1), "unused, such as model.layers.1"),
    (spare("model.layers.0.self_attn.q_proj.bias"), "unused, such as .*q_proj.bias"),
]


@pytest.mark.parametrize(("spoil", "said"), FAULTS)
def test_a_faulty_folder_is_refused_even_if_its_replies_are_stored(folder, opened, spoil, said):
    spoil(folder, save(folder))
    for backend in ("transformers", "vllm"):
        with pytest.raises(DisrouterError, match=said):
            opened(backend)


@pytest.mark.parametrize(
    "vary",
    [
        lambda folder, _: save(folder, rows=128),
        with_tokens(["<image>"], special=True),
        spare("model.layers.0.self_attn.masked_bias", -torch.inf, ()),
        spare("v_head.summary.weight"),
    ],
)
def test_a_sound_folder_keeps_its_stored_replies(folder, opened, vary):
    vary(folder, save(folder))
    model = opened()
    assert model.generate("test", [ASKED]) == [WRONG]
    assert model.generate("test", [replace(ASKED, max_new_tokens=9)])[0].text == "Oslo"


@pytest.mark.parametrize("special", [True, False])
def test_a_reply_ends_at_the_token_that_only_the_template_names(folder, opened, special):
    save(folder, tokenizer(special=special), ends=["<eos>"])
    (reply,) = opened().generate("test", [ASKED])
    assert (reply.text, reply.finish, reply.new_tokens) == ("Oslo", Finish.END, 2)
    assert WORDS.index("<stop>") in opened("vllm").engine.codec.end_tokens


@pytest.mark.parametrize(
    ("template", "closing"),
    [
        (chat(close=""), ["<start>"]),
        (chat(close="{{ '<eos>' if loop.last else '<stop>' }}"), ["<eos>"]),
        (chat() + "{{ '' if add_generation_prompt else '<eos>' }}", ["<stop>"]),
        ("{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}", []),
    ],
)
def test_the_token_that_closes_a_turn_is_found(template, closing):
    assert [WORDS[t] for t in ChatTemplate(tokenizer(template), {}).closing_tokens()] == closing


@pytest.mark.parametrize(
    "content",
    [
        PARTS,
        "{{ m.content[0].text }}",
        "{{ raise_exception('no') if m.content is string }}" + PARTS,
        "{% if m.role == 'user' %}" + PARTS + "{% else %}" + TEXT + "{% endif %}",
    ],
)
def test_a_template_that_reads_lists_is_given_every_turn(folder, opened, content):
    save(folder, tokenizer(chat(content)))
    assert opened().generate("test", [ASKED])[0].text == "Oslo"
    prompt = Prompt("Where?", system="Briefly.", turns=(("user", "more"), ("assistant", "Oslo")))
    expected = tokenizer().apply_chat_template(prompt.messages, add_generation_prompt=True)
    assert list(opened("vllm").engine.codec.encode(prompt).prompt) == expected["input_ids"]


def adapter_for(folder, checked=True, **trained_with):
    path = folder.parent / "adapter"
    path.mkdir(exist_ok=True)
    (path / CONFIG).write_text('{"r": 8}')
    (path / WEIGHTS).write_bytes(b"")
    if checked:
        write_check(path, Probe(ASKED.prompt, "Oslo", "more"), Verdict(0.5, 1))
    facts = {"chat_template_kwargs": trained_with} if trained_with else {}
    revision = identify(str(folder)).revision
    manifest = Manifest("calibrated", str(folder), revision, "cot", "all", facts, [], [], 0, 0)
    write_manifest(path, manifest)
    return str(path)


def seated(model, settings):
    no_rows = SimpleNamespace(calibration=[], evaluation=[])
    return PoolMember(model, no_rows, settings.model_copy(update={"prompt": "cot"}))


SERVER = "http://127.0.0.1:9/v1"


@pytest.mark.parametrize("where", [{}, {"server": SERVER}, {"server": SERVER, "weights": True}])
def test_an_adapter_runs_only_with_its_own_template_arguments(folder, opened, settings, where):
    save(folder, tokenizer("{{ tone }} {{ enable_thinking }} " + chat()))
    adapter = adapter_for(folder, tone="dry wit", enable_thinking=False)
    with pytest.raises(InputError, match="chat_template_kwargs") as refusal:
        seated(opened(adapter=adapter, **where), settings)
    # What the error says to add is what it needs.
    advice = shlex.split(re.search("Run with (.*), or", str(refusal.value))[1])
    mended = compose(f"+pool.members.m={{model:{folder},cost:0}}", *advice).pool.members["m"]
    model = opened(adapter=adapter, chat_template_kwargs=mended.chat_template_kwargs, **where)
    assert seated(model, settings).given


def test_vllm_is_given_no_adapter_that_cannot_be_checked(folder, opened, settings):
    save(folder)
    adapter = adapter_for(folder, checked=False)
    assert seated(opened(adapter=adapter), settings).given
    assert seated(opened(adapter=adapter, server=SERVER, weights=True), settings).given
    with pytest.raises(ServerError, match="no stored verdict"):
        seated(opened(adapter=adapter, server=SERVER), settings)
    with pytest.raises(ServerError, match="no stored verdict"):
        opened("vllm").generate("test", [ASKED], Adapter(folder.parent / "adapter", "a"))


def test_a_request_that_vllm_ends_in_an_error_is_not_stored(folder, opened, monkeypatch):
    save(folder)
    model = opened("vllm")
    ended = SimpleNamespace(token_ids=[], finish_reason="error")
    engine = SimpleNamespace(
        add_request=lambda *_, **__: None,
        abort_request=lambda _: None,
        step=lambda: [SimpleNamespace(request_id="1", outputs=[ended], finished=True)],
    )
    sys.modules["vllm"].SamplingParams = dict
    sys.modules["vllm"].LLM = lambda *_, **__: SimpleNamespace(llm_engine=engine)
    exceptions = SimpleNamespace(EngineDeadError=RuntimeError)
    monkeypatch.setitem(sys.modules, "vllm.v1.engine.exceptions", exceptions)
    with pytest.raises(ServerError, match="ended in an error"):
        model.generate("test", [ASKED])
    assert model.stored({model.keys.of(ASKED, None): ASKED}, None) == {}
