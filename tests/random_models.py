"""Tiny models with random weights, each as our engine and as plain transformers."""

import copy

import torch
import transformers
import world
from shapes import build_qwen

from disrouter.config import Lora
from disrouter.engines.hf import lora
from disrouter.engines.hf.model import LoadedModel
from disrouter.types import Adapter, Prompt

PROMPTS = [Prompt(f"Which digit is red {n}?", "Box blue goat. " * n) for n in (0, 1, 2, 9, 40)]
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 8.0,
    "tie_word_embeddings": False,
}
# What sets apart the configs of OLMo-2-0425-1B, SmolLM3-3B, granite-3.3-2b and granite-4.0-350m.
OTHER_FAMILIES = {
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 1, 1, 0]},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["attention"] * 4,
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
        "position_embedding_type": "rope",
        "mamba_n_heads": 4,
    },
}


def build(family, device="cpu"):
    words = world.tokenizer(chat=family == "qwen2")
    torch.manual_seed(0)
    ids = {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    if family == "qwen2":
        model = build_qwen("tiny", words, initializer_range=0.2)
    elif family == "windowed":
        window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
        model = build_qwen("tiny", words, initializer_range=0.2, **window)
    elif family in ("llama", "qwen3"):
        sizes = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
        heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            family, initializer_range=0.2, tie_word_embeddings=True, **sizes, **heads, **ids
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    elif family in OTHER_FAMILIES:
        sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            family, initializer_range=0.2, **sizes, **heads, **ids, **OTHER_FAMILIES[family]
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
    elif family == "t5":
        model = world.build_t5(len(words), initializer_factor=3.0)
    elif family == "gpt2":
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.3, **ids)
        )
    else:
        sizes = {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
        }
        config = transformers.BartConfig(
            d_model=32,
            init_std=0.5,
            decoder_start_token_id=0,
            forced_eos_token_id=None,
            **sizes,
            **ids,
        )
        model = transformers.BartForConditionalGeneration(config)
    return LoadedModel(copy.deepcopy(model).to(device), words), model.eval()


def plain_inputs(engine, prompt):
    tokens = engine.codec.encode(prompt)
    if engine.codec.encoder_decoder:
        return {
            "input_ids": torch.tensor([tokens.prompt]),
            "decoder_input_ids": torch.tensor([(0, *tokens.lead)]),
        }
    return {"input_ids": torch.tensor([tokens.prompt + tokens.lead])}


def save_random_adapter(engine, folder, decoder_alone=False):
    shape = Lora(rank=4, layers="decoder" if decoder_alone else "all")
    with engine.adapted(lora.new_config(engine.model, shape)) as wrapper:
        for weight in wrapper.parameters():
            if weight.requires_grad:
                weight.data.normal_(0, 0.2)
        wrapper.save_pretrained(folder)
    return Adapter(folder, "random")
