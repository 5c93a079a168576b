"""Each place that leans on the insides of torch, transformers or PEFT, by name.

When one fails after an upgrade, its name says what to look at.
"""

import pytest
import torch
import world
from random_models import build
from shapes import build_qwen
from transformers import DynamicCache

from disrouter.config import Lora
from disrouter.engines.hf import lora, t5
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.padded import _merge
from disrouter.engines.hf.self_test import mismatch
from disrouter.engines.hf.training_passes import _checkpointing


def test_t5_encode_packed_calls_block_layer_self_attention_and_compute_bias():
    encoder, prompts = build("t5")[1].get_encoder(), [(5, 6, 7, 8), (9, 3)]
    for prompt, states in zip(prompts, t5.encode_packed(encoder, prompts), strict=True):
        plain = encoder(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(states, plain, atol=1e-3, rtol=1e-3)


def test_t5_streamline_replaces_the_forward_of_enc_dec_attention():
    (engine, plain), projected = build("t5"), []
    keys = engine.model.decoder.block[0].layer[1].EncDecAttention.k
    keys.register_forward_hook(lambda *_: projected.append(1))
    ids, mask = torch.tensor([[5, 6, 7], [8, 9, 0]]), torch.tensor([[1, 1, 1], [1, 1, 0]])
    ours, theirs = (
        m(ids, mask, decoder_input_ids=ids[:, :2]).logits for m in (engine.model, plain)
    )
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=1e-3)
    assert not projected


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_the_batcher_calls_embed_tokens_rotary_emb_layers_and_norm_with_an_attention_fn(family):
    engine, _ = build(family)
    assert mismatch(Llama(engine.model, 100), engine.codec) is None


def test_kv_cache_gives_aten_flash_attention_forward_its_arguments_in_order():
    names = [a.name for a in torch.ops.aten._flash_attention_forward.default._schema.arguments]
    assert " ".join(names[:10]) == (
        "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask"
    )
    assert {"scale", "seqused_k"} <= set(names)


def test_padded_merge_reads_the_keys_and_values_of_a_caches_layers():
    short, long = DynamicCache(), DynamicCache()
    short.update(torch.full((1, 1, 1, 1), 1.0), torch.full((1, 1, 1, 1), 2.0), 0)
    long.update(torch.full((1, 1, 2, 1), 3.0), torch.full((1, 1, 2, 1), 4.0), 0)
    (layer,) = _merge([short, long], torch.tensor([1, 0]), 2).layers
    assert (layer.keys.flatten().tolist(), layer.values.flatten().tolist()) == (
        [3, 3, 0, 1],
        [4, 4, 0, 2],
    )


@pytest.mark.parametrize(("family", "ending"), [("qwen2", "down_proj"), ("t5", "wo")])
def test_the_readout_uses_pefts_lora_a_lora_b_and_out_features(family, ending):
    engine, _ = build(family)
    with engine.adapted(lora.new_config(engine.model, Lora(rank=4, layers="decoder"))):
        names = {m: n for n, m in engine.model.named_modules() if n.endswith(ending)}
        layer = lora.last_writer(engine.model)
        assert layer is list(names)[-1]
        reads, writes = (factor.weight for factor in lora.factors(layer))
        state = torch.randn(reads.shape[1])
        before = layer(state)
        writes.data[:, 0] = 1
        assert (layer(state) - before).detach() == pytest.approx(
            2 * (reads[0] @ state).item(), abs=1e-3
        )


def test_recomputing_sets_training_on_each_gradient_checkpointing_layer_without_dropout():
    model, passes = build_qwen("tiny", world.tokenizer(), attention_dropout=0.5).eval(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1))
    ids = torch.tensor([[5, 6, 7]])
    with _checkpointing(model):
        logits = model(ids, use_cache=False).logits
        logits.sum().backward()
    assert len(passes) == 2
    assert logits.equal(model(ids, use_cache=False).logits)
