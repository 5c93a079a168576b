"""SmolLM2-135M on real llama.cpp and vLLM, beside transformers. Each is skipped if it is absent."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import Workspace, compose, program_serving, work_of
from huggingface_hub import hf_hub_download

from disrouter import Cascade
from disrouter.agents import Seat
from disrouter.agents.calibrated import asked_if_able
from disrouter.agents.peek import PeekAgent
from disrouter.config import Member
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.errors import ServerError
from disrouter.store import Store
from disrouter.store.adapters import CHECK, open_adapter
from disrouter.tasks import prompts
from disrouter.tasks.synthetic import generate
from disrouter.types import Finish, Prompt, Request

pytestmark = pytest.mark.slow
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUERIES = generate("synthetic_passages")[1][:6]
GREEDY = [prompts.request(prompts.answering(query, "cot"), query, 24) for query in QUERIES]
DRAWN = [replace(GREEDY[0], temperature=1.0, sample=sample) for sample in range(4)]
PROBES = list(map(asked_if_able, QUERIES))
SMALL = (
    *("pool=smollm2", "pool.use=[a,b]", "benchmarks=[synthetic_passages]", "engine.dtype=float32"),
    *("routers=[disrouter_calibrated,disrouter_rl,disrouter_sft]", "alpha=0.5", "control=false"),
    *("data.train_size=12", "data.calibration_size=6", "data.eval_size=6", "labels.samples=2"),
    *("generation.max_new_tokens=16", "engine.max_prompt_tokens=448", "calibrated.epochs=1"),
    *("sft.examples=8", "sft.batch_size=4", "sft.learning_rate=5e-4", "rl.examples=4"),
)
# Seeded requests crash vLLM's CPU build if prefill is chunked.
FRUGAL = "+engine.vllm={enforce_eager:true,enable_chunked_prefill:false,max_model_len:512}"


@pytest.fixture(scope="module")
def weights():
    # The tests' own process is offline.
    program = (
        f"from disrouter.engines.identity import download, identify\ndownload(identify({NAME!r}))"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )
    return Path(hf_hub_download(NAME, "config.json")).parent


def member(folder, model=NAME, **more):
    engine = compose("engine.dtype=float32").engine
    return CachedModel(
        "member", Member(model=model, cost=0.5, **more), engine, Store(folder), RunStats()
    )


def texts(model, requests, adapter=None):
    return [reply.text for reply in model.generate("test", requests, adapter)]


def odds(model, probes, adapter=None):
    return [verdict.probability for verdict in model.verdicts("test", probes, adapter)]


def assert_it_peeks_as_transformers_does(far, near):
    seat = Seat("cot", 24, False)
    peeks = [PeekAgent().calls(seat, q, None)[0] for q in generate("synthetic_options")[1][:3]]
    for ours, theirs in zip(near.generate("test", peeks), far.generate("test", peeks), strict=True):
        assert theirs.logprobs[0] == pytest.approx(ours.logprobs[0], abs=1e-3)
        expected = pytest.approx(ours.candidate_probabilities, abs=1e-3)
        assert theirs.candidate_probabilities == expected


def assert_it_serves_as_transformers_does(far, near):
    assert sum(map(str.__eq__, texts(far, GREEDY), texts(near, GREEDY))) >= len(GREEDY) - 1
    assert odds(far, PROBES) == pytest.approx(odds(near, PROBES), abs=0.08)
    assert len(set(texts(far, DRAWN))) > 2
    opening = [replace(request, logprobs=True, stop_after=4) for request in GREEDY]
    ours, theirs = ([r.logprobs[0] for r in m.generate("test", opening)] for m in (near, far))
    assert theirs == pytest.approx(ours, abs=0.1)
    passage = " ".join(query.context for query in QUERIES) * 8
    long = [Request(Prompt("Who is named first?", passage), 4), Request(Prompt(passage), 4)]
    fitted, refused = far.generate("test", long)
    assert (fitted.shortened, bool(fitted.text), refused.finish) == (True, True, Finish.REFUSED)


def pool(**more):
    fields = "".join(f",{name}:{value}" for name, value in more.items())
    return [
        f"+pool.members.{n}={{model:{NAME},cost:{c}{fields}}}" for n, c in (("a", 0.1), ("b", 0.9))
    ]


@pytest.fixture(scope="module")
def through_vllm(weights, tmp_path_factory):
    workspace = Workspace(
        tmp_path_factory.mktemp("vllm"), dict.fromkeys(["small", "middle", "large", "encoder"], "")
    )
    (job,) = workspace.jobs("run", "-m", *SMALL, *pool(), "engine.backend=vllm", FRUGAL)
    adapters = map(open_adapter, (workspace.root / "store/adapters").iterdir())
    return workspace, job, {manifest.method: adapter for adapter, manifest in adapters}


@needs_vllm
def test_all_three_agents_run_through_vllm_as_through_transformers(through_vllm):
    workspace, job, adapters = through_vllm
    assert (set(adapters), work_of(job)["adapters_trained"]) == ({"calibrated", "sft", "rl"}, 3)
    decisions, gaps, same = job.rows("decisions"), [], []
    queries = {query.id: query for query in generate("synthetic_passages")[1]}
    for method in adapters:
        # A live cascade runs on transformers.
        live = Cascade.from_run(
            job.run_id,
            router=f"disrouter_{method}",
            tracking_uri=workspace.uri,
            store_dir=workspace.root / "live",
        )
        for row in decisions[decisions["router"] == f"disrouter_{method}"].itertuples():
            query = queries[row.query_id]
            answer = live.ask(query.question, context=query.context, kind=query.kind)
            same.append((answer.text, answer.path) == (row.response, list(row.path)))
            gaps += [abs(p - row.confidences[0]) for p in answer.confidences.values()]
    print(f"{sum(same)} of {len(same)} replies agree; {len(gaps)} verdicts within {max(gaps):.1e}")
    assert all(same) and max(gaps) < 2e-3


@needs_vllm
def test_vllm_gives_log_probabilities_and_says_that_it_has_no_hidden_states(weights, tmp_path):
    engine = compose("engine.dtype=float32", "engine.backend=vllm", FRUGAL).engine
    ours = CachedModel("member", Member(model=NAME, cost=0.5), engine, Store(tmp_path), RunStats())
    asked = [replace(GREEDY[0], logprobs=True, stop_after=k, follow_up=4) for k in (3, None)]
    replies = ours.generate("test", asked)
    assert_it_peeks_as_transformers_does(ours, member(tmp_path))
    ours.engine.unload()
    for reply, plain in zip(replies, member(tmp_path).generate("test", asked), strict=True):
        assert (reply.text, reply.resumable) == (plain.text, False)
        assert reply.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    assert "gives no hidden states" in ours.obstacle(replace(GREEDY[0], hidden_state=True))


@needs_vllm
def test_a_vllm_server_answers_and_serves_a_checked_adapter(through_vllm, tmp_path):
    command = [
        "python",
        "-m",
        "vllm.entrypoints.openai.api_server",
        f"--model={NAME}",
        "--enable-lora",
    ]
    command += [
        "--dtype=float32",
        "--enforce-eager",
        "--no-enable-chunked-prefill",
        "--max-model-len=512",
    ]
    adapter = through_vllm[2]["calibrated"]
    with program_serving(command, tmp_path, VLLM_ALLOW_RUNTIME_LORA_UPDATING="True") as address:
        far, near = member(tmp_path, server=f"{address}/v1"), member(tmp_path)
        assert_it_serves_as_transformers_does(far, near)
        assert odds(far, PROBES, adapter) == pytest.approx(odds(near, PROBES, adapter), abs=0.01)
        stored = json.loads((adapter.path / CHECK).read_text())
        shutil.copytree(adapter.path, other := tmp_path / "other")
        (other / CHECK).write_text(
            json.dumps(stored | {"probability": (stored["probability"] + 0.5) % 1})
        )
        with pytest.raises(ServerError, match="where it was trained"):
            odds(far, PROBES, replace(adapter, path=other, digest="other"))


@pytest.mark.skipif(
    not (shutil.which("llama-server") and find_spec("gguf")), reason="needs llama.cpp and gguf"
)
def test_llama_cpp_answers_and_labels_a_member_that_trains_here(weights, tmp_path):
    write_gguf(weights, tmp_path / "model.gguf")
    command = [
        shutil.which("llama-server"),
        "-m",
        "model.gguf",
        "-c",
        "1024",
        "-np",
        "2",
        "-t",
        "1",
    ]
    with program_serving(command, tmp_path) as address:
        assert_it_serves_as_transformers_does(
            member(tmp_path, server=f"{address}/v1"), member(tmp_path)
        )
        workspace = Workspace(
            tmp_path / "run", dict.fromkeys(["small", "middle", "large", "encoder"], "")
        )
        served = pool(server=f"'{address}/v1'", weights="true")
        (job,) = workspace.jobs("run", "-m", *SMALL, *served, "routers=[disrouter_calibrated]")
    assert (work_of(job)["adapters_trained"], work_of(job)["models_loaded"]) == (1, 1)


def write_gguf(folder, path):
    import gguf
    from safetensors.torch import load_file

    config = json.loads((folder / "config.json").read_text())
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    words = json.loads((folder / "tokenizer.json").read_text())
    control, vocabulary = (
        {token["content"] for token in words["added_tokens"]},
        words["model"]["vocab"],
    )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens := sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    )
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(folder / "model.safetensors").items():
        # llama.cpp rotates neighbouring pairs, where transformers rotates halves.
        if count := {"q_proj": heads, "k_proj": shared}.get(name.split(".")[-2]):
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
