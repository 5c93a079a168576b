"""Ordinary graphics cards, simulated: little memory, no bf16, and quantised checkpoints."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
import world
from harness import compose, work_of
from safetensors.torch import load_file, save_file
from training import fit, labels_with

from disrouter.agents.calibrated import asked_if_able
from disrouter.config import Member
from disrouter.engines import hardware
from disrouter.engines.base import in_order
from disrouter.engines.cached import CachedModel
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.identity import count_parameters, identify
from disrouter.engines.memory import check_fits, weight_bytes
from disrouter.engines.stats import RunStats
from disrouter.errors import InputError, NotFiniteError
from disrouter.store import Store
from disrouter.store.results import values_of
from disrouter.support.hashing import digest
from disrouter.types import Adapter, Finish, Prompt, Reply, Request, Verdict

GIB = 1 << 30
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}


@pytest.fixture
def card(monkeypatch):
    def install(gib, bf16=True, free=None):
        cuda = SimpleNamespace(
            is_available=lambda: True,
            is_bf16_supported=lambda including_emulation: bf16,
            device_count=lambda: 1,
            get_device_properties=lambda _: SimpleNamespace(total_memory=gib * GIB),
            mem_get_info=lambda: ((free or gib - 0.3) * GIB, gib * GIB),
            empty_cache=lambda: None,
        )
        monkeypatch.setattr(hardware, "_cuda", lambda: cuda)

    return install


def seven_billion(models, folder, **more):
    """A folder with a 7B model's config. Nothing here may load its weights, which do not fit it."""
    shutil.copytree(models["middle"], folder)
    transformers.Qwen2Config(**QWEN_7B, **more).save_pretrained(folder)
    return folder


@pytest.mark.long
def test_a_model_that_fits_only_to_answer_is_refused_before_it_is_labelled(workspace, card):
    card(16)
    folder = seven_billion(workspace.models, workspace.root / "big")
    refusal = r"needs about 19 GB in bfloat16 to train, and this cuda has 17 GB. Use .*q3b\]"
    with pytest.raises(SystemExit, match=refusal):
        workspace.command(*workspace.arguments("train", f"model={folder}"))
    # Even if it has answered here before, as the last member of some pool.
    Store(workspace.root / "store").replies.put(str(folder), {"key": {}})
    with pytest.raises(SystemExit, match=refusal):
        workspace.run(f"pool.members.middle.model={folder}", "routers=[disrouter_calibrated]")
    check_fits({"last": Member(model=str(folder), cost=1)}, compose().engine)


@pytest.mark.parametrize(
    ("config", "gigabytes", "package"),
    [
        # The sizes of Qwen2.5-7B-Instruct's published AWQ and GPTQ-Int8 files.
        ({"quant_method": "awq", "bits": 4}, 5.6, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 8}, 8.9, "optimum|gptqmodel"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 5.6, "bitsandbytes"),
    ],
)
def test_a_quantised_checkpoint_has_its_own_size_and_names_its_package(
    models, tmp_path, card, config, gigabytes, package
):
    if any(map(find_spec, package.split("|"))):
        pytest.skip("its package is installed")
    card(12)
    folder = str(seven_billion(models, tmp_path / "big", quantization_config=config))
    assert weight_bytes(7.62e9, "float16", identify(folder)) / 1e9 == pytest.approx(
        gigabytes, rel=0.06
    )
    with pytest.raises(InputError, match=f"is quantised with .* needs a package: .*({package})"):
        check_fits({"big": Member(model=folder, cost=1)}, compose().engine, trained=["big"])


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
@pytest.mark.parametrize("name", ["small", "middle"])
def test_a_four_bit_checkpoint_trains_and_routes(workspace, name):
    kind = "AutoModelForSeq2SeqLM" if name == "small" else "AutoModelForCausalLM"
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = workspace.root / "quantised"
    model = getattr(transformers, kind).from_pretrained(
        workspace.models[name], quantization_config=four_bits
    )
    world.save(model, transformers.AutoTokenizer.from_pretrained(workspace.models[name]), folder)
    routers = "routers=[disrouter_calibrated,disrouter_rl]"
    job = workspace.run(f"pool.members.{name}.model={folder}", f"pool.use=[{name},large]", routers)
    assert work_of(job)["adapters_trained"] == 3
    assessed = job.table("self_assessment").query("scope == 'all' and agent != 'control'")
    assert assessed["auroc"].min() > 0.95


def test_in_bf16_a_verdicts_two_logits_are_taken_in_fp32(models):
    engine = LoadedModel.load(identify(str(models["middle"])), "cpu", "bfloat16")
    probes = list(map(asked_if_able, world.questions(62)))
    inputs = [engine.codec.encode(probe.prompt) for probe in probes]
    hidden = engine.network.read(inputs, [()] * 62).values
    yes, no = engine.model.lm_head.weight[list(engine.codec.sides(probes[0]))].double()
    exact = hidden.double() @ (yes - no)
    torch.testing.assert_close(engine.margins(inputs, probes).double(), exact, atol=1e-4, rtol=0)
    assert len({verdict.probability for verdict in in_order(engine.verdicts(probes))}) > 55


@pytest.mark.long
def test_in_fp16_small_gradients_survive_and_training_follows_fp32(models, tmp_path):
    def trained(dtype, method, start=None):
        engine = LoadedModel.load(identify(str(models["middle"])), "cpu", dtype)
        sizes = "sft.examples=32", "rl.examples=16", "calibrated.epochs=1"
        labels, folder = labels_with([1.0, 0.0] * 8), tmp_path / f"{method}-{dtype}"
        adapter, history = fit(engine, method, labels, folder, *sizes, start=start)
        return adapter, history, load_file(adapter.path / "adapter_model.safetensors")

    start = None
    for method in ("calibrated", "sft", "rl"):
        before = load_file(start.path / "adapter_model.safetensors") if method == "rl" else {}
        (adapter, history, full), (_, again, half) = (
            trained(dtype, method, start if before else None) for dtype in ("float32", "float16")
        )
        assert again[0]["loss"] == pytest.approx(history[0]["loss"], rel=0.05, abs=0.01)
        names = [name for name in full if "lora_B" in name]
        steps = [
            torch.cat([(w[n] - before.get(n, 0)).flatten() for n in names]) for w in (full, half)
        ]
        assert torch.cosine_similarity(*steps, dim=0) > 0.9
        start = adapter


@pytest.mark.parametrize("name", ["small", "middle"])
def test_an_overflow_in_fp16_is_an_error_and_no_reply(models, tmp_path, name):
    folder = shutil.copytree(models[name], tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    enlarged = {n: w * 3e4 if "norm" in n else w for n, w in weights.items()}
    save_file(enlarged, folder / "model.safetensors", {"format": "pt"})
    query = world.questions(1)[0]
    for call in ("generate", "verdicts"):
        with pytest.raises(NotFiniteError, match="In float16 it overflows"):
            engine = LoadedModel.load(identify(str(folder)), "cpu", "float16")
            asked = (
                Request(Prompt(query.question), 4) if call == "generate" else asked_if_able(query)
            )
            list(getattr(engine, call)([asked]))


@pytest.fixture
def vllm_starts(monkeypatch):
    """The arguments of each start of a stand-in for vLLM, which then ends the call."""
    starts, module = [], ModuleType("vllm")

    def start(name, **arguments):
        starts.append(arguments)
        raise RuntimeError("a stand-in")

    module.LLM, module.__spec__ = start, ModuleSpec("vllm", None)
    monkeypatch.setitem(sys.modules, "vllm", module)
    return starts


def on_vllm(folder, store, *overrides):
    engine = compose("engine.backend=vllm", *overrides).engine
    return CachedModel("m", Member(model=str(folder), cost=0), engine, Store(store), RunStats())


def test_vllm_is_started_with_what_the_card_and_the_prompts_allow(
    models, tmp_path, card, vllm_starts
):
    card(16, bf16=False, free=13)
    folder = shutil.copytree(models["middle"], tmp_path / "long")
    config = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=131_072)
    config.save_pretrained(folder)
    model, passage = on_vllm(folder, tmp_path), "red blue " * 3000
    for prompt, reserved in [(Prompt("Why?"), 0), (Prompt("Why?", passage), 4.72 * GIB)]:
        model.engine.leave_room(reserved)
        with pytest.raises(InputError, match="a stand-in"):
            model.generate("test", [Request(prompt, 512)])
    short, long = vllm_starts
    assert (short["dtype"], short["hf_overrides"]) == ("float16", {"head_dtype": "float32"})
    needed = len(model.engine.codec.encode(Prompt("Why?", passage))) + 512
    assert short["max_model_len"] == 4096 < needed <= long["max_model_len"] < 2 * needed
    # What another program left free; and then vLLM's usual 92%, less the judge's part.
    assert [start["gpu_memory_utilization"] for start in vllm_starts] == pytest.approx(
        [12 / 16, 0.92 - 4.72 / 16], abs=0.011
    )
    with pytest.raises(InputError, match="cannot run adapters on a GPU in float32"):
        on_vllm(folder, tmp_path, "engine.dtype=float32")


def test_vllms_max_model_len_redoes_no_stored_work(models, tmp_path, vllm_starts):
    plain, limited = (
        on_vllm(models["middle"], tmp_path, *more)
        for more in ([], ["+engine.vllm.max_model_len=99"])
    )
    assert plain.keys.current == limited.keys.current
    # Format 2 had it in the key.
    former = digest(plain.identity.key, "float32", None, "vllm", {"max_model_len": 99}, 2)
    request, reply = Request(Prompt("Why?"), 4), Reply("So.", Finish.END, 9, 2)
    limited.store.replies.put("m", {digest(former, None, request): values_of(reply)})
    assert (limited.generate("test", [request]), vllm_starts) == ([reply], [])


@pytest.mark.parametrize("has_a_head", [True, False])
def test_a_t5s_parameters_are_those_in_its_checkpoint(models, tmp_path, has_a_head):
    folder = shutil.copytree(models["small"], tmp_path / "t5")
    weights = load_file(folder / "model.safetensors")
    if has_a_head:  # As Flan-T5 has.
        weights["lm_head.weight"] = weights["shared.weight"] + 1
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    assert count_parameters(identify(str(folder))) == sum(w.numel() for w in weights.values())


def test_a_verdict_with_lora_in_bf16_has_its_own_key_and_one_in_fp32_still_serves(models, tmp_path):
    engine = compose("engine.dtype=bfloat16").engine
    member = Member(model=str(models["middle"]), cost=0)
    model = CachedModel("m", member, engine, Store(tmp_path), RunStats())
    adapter, probe = Adapter(tmp_path, "abc"), asked_if_able(world.questions(1)[0])
    in_fp32 = digest(model.keys.lasting, "abc", probe)  # As format 4 had it.
    assert model.keys.of(probe, adapter) != in_fp32
    model.store.replies.put("m", {in_fp32: values_of(Verdict(0.25, 9))})
    assert model.verdicts("test", [probe], adapter) == [Verdict(0.25, 9)]
