"""The product on a simulated card: see simulated_gpu.py for what that does and does not imitate."""

import gc
import socket
import sys
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import world
from harness import work_of
from safetensors.torch import load_file
from shapes import QWEN, build_qwen
from simulated_gpu import simulated_gpu
from training import fit, labels_with
from transformers import AutoModel, AutoModelForSeq2SeqLM

from disrouter import Cascade
from disrouter.agents.calibrated import asked_if_able
from disrouter.config import Lora
from disrouter.engines import hardware, stopping
from disrouter.engines.base import in_order
from disrouter.engines.hf import continuous_batching, lora
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.loading import load_pretrained
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.hf.open_batch import LiveBatch
from disrouter.engines.identity import identify
from disrouter.errors import InputError
from disrouter.tasks import prompts
from disrouter.training import log_score, loop
from disrouter.training.imitation import imitate
from disrouter.types import Request

pytestmark = pytest.mark.xdist_group("gpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Qwen2 with random weights, which writes on and on."""
    words = world.tokenizer()
    model = build_qwen("tiny", words, initializer_range=0.2, max_position_embeddings=8192)
    return world.save(model, words, tmp_path_factory.mktemp("random"))


def load(folder, device="cuda", dtype="bfloat16"):
    return LoadedModel.load(identify(str(folder)), device, dtype)


def requests(count, tokens=20, **options):
    return [Request(prompts.answering(q, "cot"), tokens, **options) for q in world.questions(count)]


def test_loading_asks_for_nothing_but_the_models_files(models, monkeypatch):
    from kernels._internals.layer import layer

    wanted = []
    monkeypatch.setattr(layer, "_get_layer_memoize", lambda name, _: wanted.append(name))
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: wanted.append(address))
    with simulated_gpu():
        assert isinstance(load(models["middle"]).network, Llama)
        for name, kind in ("small", AutoModelForSeq2SeqLM), ("encoder", AutoModel):
            model, _ = load_pretrained(kind, identify(str(models[name])), "cuda", "bfloat16")
            assert model.device.type == "cuda"
    assert wanted == []


def test_a_lora_gradient_on_the_card_equals_the_cpus(folder):
    def gradient(device, dtype):
        engine = load(folder, device, dtype)
        with engine.adapted(lora.new_config(engine.model, Lora(rank=4, layers="all"))):
            weights = [weight for weight in engine.model.parameters() if weight.requires_grad]
            torch.manual_seed(0)
            for weight in weights:
                weight.data.copy_(torch.randn(weight.shape) / 20)
            imitate(engine, [(request.prompt, "Answer: 1") for request in requests(4)]).step(0)
            return torch.cat([weight.grad.flatten().cpu() for weight in weights])

    with simulated_gpu():
        on_card = gradient("cuda", "bfloat16")
    torch.testing.assert_close(on_card, gradient("cpu", "bfloat16"), atol=1e-3, rtol=0.02)
    assert torch.cosine_similarity(on_card, gradient("cpu", "float32"), dim=0) > 0.99


def test_the_host_checks_stop_rules_while_the_card_has_work(folder, monkeypatch):
    def written(launches_ahead):
        """The replies, the share of checks that overlapped, and the host's waits in a step."""
        config = replace(continuous_batching.DEVICE_CONFIGS["cuda"], launches_ahead=launches_ahead)
        after, overlapped = stopping.StopRule.after, []

        def checked(*arguments):
            overlapped.append(gpu.unawaited_replays > 0)
            return after(*arguments)

        with monkeypatch.context() as patch, simulated_gpu() as gpu:
            patch.setitem(continuous_batching.DEVICE_CONFIGS, "cuda", config)
            engine = load(folder)
            patch.setattr(stopping.StopRule, "after", checked)
            gpu.syncs.clear()
            gpu.counts.clear()
            replies = in_order(engine.generate(requests(6, 40, temperature=1.0)))
        return replies, sum(overlapped) / len(overlapped), gpu.syncs.total() / gpu.counts["replays"]

    in_turn, never, _ = written(launches_ahead=False)
    ahead, always, waits = written(launches_ahead=True)
    assert ahead == in_turn
    assert (never, always) == (0, 1) and waits < 1


@pytest.mark.parametrize(("gigabytes", "least_gain"), [(85, 2.2), (48, 1.8), (42, 1.5)])
def test_the_kv_cache_of_a_14b_model_takes_all_but_room_to_work(monkeypatch, gigabytes, least_gain):
    model = build_qwen("14b", world.tokenizer(), "meta", torch.bfloat16)
    free = gigabytes * 1e9 - 2 * model.num_parameters()
    monkeypatch.setattr(hardware, "free_bytes", lambda _: free)
    _, _, layers, _, cached_heads, *_ = QWEN["14b"]
    cache = hardware.tokens_that_fill_the_card(model, 1024) * 2 * layers * cached_heads * 128 * 2
    assert 3.5e9 < free - cache < 4.5e9
    assert cache > least_gain * 0.4 * free


def test_the_kv_cache_follows_the_free_memory_and_is_given_back(folder):
    asked = requests(24, 8)
    with simulated_gpu() as gpu:
        engine = load(folder)
        expected, idle = in_order(engine.generate(asked)), gpu.used[0]
        roomy = engine.cache_tokens()
        gpu.capacity = idle + 1.2e6  # Another program takes the card.
        assert engine.cache_tokens() < roomy / 100
        texts = [reply.text for reply in in_order(engine.generate(asked))]
        assert sum(text == reply.text for text, reply in zip(texts, expected, strict=True)) >= 22
        gpu.capacity = 80e9
        gc.collect()
        assert engine.cache_tokens() == roomy and gpu.used[0] <= idle


def test_running_out_of_memory_in_the_check_is_an_error_and_no_slower_path(folder):
    with simulated_gpu() as gpu:
        engine = load(folder)
        with engine.adapted(lora.new_config(engine.model, Lora(rank=4, layers="all"))):
            gpu.capacity = gpu.used[0] + 1000
            with pytest.raises(InputError, match="no memory left"):
                in_order(engine.generate(requests(1, 2)))
            gpu.capacity = 80e9
            assert in_order(engine.generate(requests(1, 2)))
        assert isinstance(engine.network, Llama)


def test_the_readout_takes_none_of_the_card_and_reads_the_rows_once(folder, tmp_path, monkeypatch):
    solve, solves = log_score.fit_readout, []

    def on_a_full_card(*arguments):
        solves.append(1)
        gpu.capacity = gpu.used[0]
        direction = solve(*arguments)
        gpu.capacity = 79e9
        return direction

    def run_out_once(*_):
        if solves and gpu.capacity < 80e9:
            gpu.capacity = 80e9
            raise torch.OutOfMemoryError

    monkeypatch.setattr(log_score, "fit_readout", on_a_full_card)
    with simulated_gpu() as gpu:
        engine = load(folder)
        engine.model.get_input_embeddings().register_forward_pre_hook(run_out_once)
        labels = labels_with([1.0, 0.0] * 4)
        adapter, _ = fit(engine, "calibrated", labels, tmp_path / "adapter", "calibrated.epochs=1")
    assert solves == [1] and gpu.capacity == 80e9
    assert all(
        w.isfinite().all() for w in load_file(adapter.path / "adapter_model.safetensors").values()
    )


def test_a_live_members_graphs_outlast_those_of_another(folder):
    def answer(batch, callers=1, limit=8):
        for request in requests(callers, limit, watch=lambda text: True):
            batch.admit(request, None)
        return batch.step()

    with simulated_gpu():
        first, second = (LiveBatch(m, m.network) for m in (load(folder), load(folder)))
        answer(first)
        answer(second)
        expected = answer(first, callers=17)  # A new graph.
        answer(second, limit=5000)  # A longer slot, for which it drops its graphs.
        assert answer(first, callers=17) == expected


def test_an_adapters_verdicts_in_bf16_agree_with_those_in_fp32(models, tmp_path, monkeypatch):
    engine = load(models["middle"], "cpu")
    labels = labels_with([0.9, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1] * 6)
    adapter, _ = fit(engine, "calibrated", labels, tmp_path / "adapter", "calibrated.epochs=1")
    probes, dtypes = list(map(asked_if_able, world.questions(40, start=100))), set()

    def verdicts():
        with engine.adapted(adapter):
            factor, _ = lora.factors(engine.model.get_decoder().layers[0].mlp.up_proj)
            factor.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
            assert factor.weight.dtype == torch.float32
            return torch.tensor([v.probability for v in in_order(engine.verdicts(probes))])

    in_bf16 = verdicts()
    assert dtypes == {torch.bfloat16}
    monkeypatch.setattr(lora, "_compute_in_bf16", lambda model: None)
    assert (in_bf16 - verdicts()).abs().mean() < 0.01 < in_bf16.std()


@pytest.mark.long
def test_the_default_routers_train_resume_export_and_answer_in_bf16(workspace, monkeypatch):
    short = "sft.examples=96", "rl.examples=48", "calibrated.epochs=1", "scorer.epochs=1"
    short += ("data.train_size=48", "data.calibration_size=24", "data.eval_size=16", "alpha=0.2")
    short += ("training.checkpoint_every=2", "fit_repeats=0", "router.graphrouter.epochs=5")
    save, saves = loop.save_checkpoint, []

    def interrupting(*arguments):
        save(*arguments)
        saves.append(1)
        if len(saves) == 2:
            raise KeyboardInterrupt

    with simulated_gpu() as gpu:
        with monkeypatch.context() as patch, suppress(SystemExit):
            patch.setattr(loop, "save_checkpoint", interrupting)
            workspace.run(*short)
        assert list((workspace.root / "store/checkpoints").iterdir())
        job = workspace.run(*short)
        assert job.facts["model.middle"].endswith("(bfloat16 on cuda)") and gpu.counts["replays"]
        assert len(list((workspace.root / "store/adapters").iterdir())) == 6
        assert work_of(job)["adapters_trained"] >= 4
        workspace.command("export", "to=cascade")
        decisions = job.rows("decisions")
        for router in ("disrouter_calibrated", "disrouter_peek", "disrouter_rl"):
            cascade = Cascade.from_folder(workspace.root / "cascade", router=router)
            for row in decisions.query("router == @router")[:3].itertuples():
                answer = cascade.ask(row.question, kind="number")
                assert (answer.text, answer.path) == (row.response, list(row.path))
        workspace.command("ask", "Box 3: which digit is wolf?", "folder=cascade")
    golds = {query.question: query.golds[0] for query in world.questions(184)}
    for row in decisions.query("router == 'largest'").itertuples():
        is_known = world.topic_of(row.question) in world.KNOWS["large"]
        assert row.response == (golds[row.question] if is_known else "0")


@pytest.mark.long
def test_the_gpu_check_passes_on_the_card(monkeypatch, capsys):
    import gpu_check

    monkeypatch.setattr(gpu_check.method_check, "main", lambda arguments: None)
    sizes = ["--shapes", "tiny", "--rows", "6", "--replies", "6", "--new-tokens", "8"]
    monkeypatch.setattr(sys, "argv", ["", *sizes])
    monkeypatch.setattr(gpu_check, "LONGEST_REPLY", 24)
    with simulated_gpu() as gpu:
        gpu_check.main()
    assert gpu.counts["replays"] and "training, calibrated" in capsys.readouterr().out
