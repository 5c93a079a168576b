"""What training saves in passes and memory, each against the plain way to compute the same."""

import psutil
import pytest
import torch
import world
from harness import work_of
from shapes import build_qwen
from training import fit, labels_with, load

from disrouter.agents import Seat
from disrouter.agents.calibrated import asked_if_able
from disrouter.config import Lora
from disrouter.engines import hardware
from disrouter.engines.base import in_order
from disrouter.engines.hf import lora
from disrouter.engines.hf.model import LoadedModel
from disrouter.training import log_score, losses


def rows_of(engine, count=6):
    probes = [asked_if_able(query) for query in world.questions(count, start=95)]
    return [engine.codec.encode(probe.prompt) for probe in probes], probes


def randomise(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["small", "middle"])
def test_one_backward_pass_gives_every_rows_readout_features(models, name):
    engine = load(models, name)
    inputs, probes = (2 * part for part in rows_of(engine))  # Equal prompts share their tokens.
    with engine.adapted(lora.new_config(engine.model, Lora(rank=4, layers="decoder"))):
        randomise(engine.model)
        down, _ = lora.factors(lora.last_writer(engine.model))
        features, margins = log_score._linearised(engine, down, inputs, probes)
        for row, (tokens, probe) in enumerate(zip(inputs, probes, strict=True)):
            margin = engine.margins([tokens], [probe])[0]
            expected = torch.autograd.grad(margin, down.weight)[0][0]
            assert margins[row].item() == pytest.approx(margin.item(), abs=1e-4)
            assert (features[row] - expected).norm() < 1e-3 * expected.norm()


def test_the_kl_in_chunks_has_the_plain_ones_value_and_gradient(models, monkeypatch):
    head, widest = load(models, "middle").network.head, []
    layer = head.model.get_output_embeddings()
    hidden, reference = torch.randn(2, 23, layer.in_features, generator=torch.manual_seed(0))
    weights, hidden = torch.linspace(0, 1, 23), hidden.requires_grad_()
    policies = [torch.distributions.Categorical(logits=layer(x)) for x in (hidden, reference)]
    plain = torch.distributions.kl_divergence(*policies)
    monkeypatch.setattr(losses, "_CHUNK_LOGITS", 5 * layer.out_features)
    with layer.register_forward_hook(lambda _, __, logits: widest.append(len(logits))):
        chunked = losses.kl_divergence(head, hidden, reference)
    assert max(widest) == 5
    torch.testing.assert_close(chunked, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(weights @ kl, hidden)[0] for kl in (chunked, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.long
def test_rl_writes_once_through_the_store_and_takes_a_step_in_one_pass(workspace, monkeypatch):
    written, passes, write = [], [], LoadedModel.write

    def counting(self, requests, *more):
        written.append(len(requests))
        return write(self, requests, *more)

    few = "pool.use=[middle,large]", "routers=[disrouter_sft]", "alpha=0.5", "sft.examples=64"
    workspace.run(*few)
    monkeypatch.setattr(LoadedModel, "write", counting)
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda loss: passes.append(torch.autograd.backward(loss))
    )
    rl = *few, "routers=[disrouter_rl]", "rl.examples=96"
    assert work_of(workspace.run(*rl))["adapters_trained"] == 1
    # The rollouts, the unforced replies, and then the trained agent's answers on two splits.
    assert len(written) == 4 and 60 < written[0] <= 96
    assert len(passes) == 96 // 16
    assert work_of(workspace.run(*rl, "rl.learning_rate=1e-4"))["adapters_trained"] == 1
    assert len(written) == 7


@pytest.mark.parametrize(("name", "layers"), [("small", "all"), ("middle", "decoder")])
def test_replies_are_written_merged_and_the_weights_come_back_exactly(
    models, tmp_path, name, layers
):
    engine, labels = load(models, name), labels_with([1.0] * 8)
    sizes = "sft.examples=48", "sft.learning_rate=2e-2", f"lora.layers={layers}"
    adapter, _ = fit(engine, "sft", labels, tmp_path / "sft", *sizes)
    requests = [Seat("direct", 6, name == "small").request(label.query) for label in labels]
    before = {key: weight.clone() for key, weight in engine.model.state_dict().items()}
    with engine.adapted(adapter):
        unmerged = in_order(engine.generate(requests))
    called = []
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: called.append(m)):
        merged = in_order(engine.generate(requests, adapter))
    assert merged == unmerged != in_order(engine.generate(requests))
    assert not [module for module in called if getattr(module, "out_features", 0) == 8]
    assert all(
        torch.equal(before[key], weight) for key, weight in engine.model.state_dict().items()
    )


@pytest.mark.parametrize(("free", "runs"), [(1e10, 1), (1e5, 2)])
def test_a_pass_is_checkpointed_only_if_it_would_not_fit(models, tmp_path, monkeypatch, free, runs):
    engine, calls = load(models, "middle"), []
    memory = psutil.virtual_memory()._replace(available=free)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    engine.model.get_decoder().layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    assert engine.network.head._is_plain and calls.pop()
    fit(engine, "sft", labels_with([1.0, 0.0]), tmp_path / "sft", "sft.examples=4")
    assert len(calls) == runs


def test_the_estimate_of_a_tokens_activations_is_a_little_above_what_autograd_keeps():
    words = world.tokenizer()
    engine, kept = LoadedModel(build_qwen("steps-large", words), words), {}
    tokens = rows_of(engine, 1)[0]

    def keep(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        engine.adapted(lora.new_config(engine.model, Lora(rank=8, layers="decoder"))),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        states = engine.network.read(tokens, [()])
    measured = sum(kept.values()) / len(tokens[0])
    assert states.values.requires_grad
    assert 1 < hardware.activation_bytes(engine.model) / measured < 2
