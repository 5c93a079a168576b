"""Models and a tokenizer built from configs, for checks that must run with no network."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

END = "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Width, feed-forward width, layers, heads, key-value heads, vocabulary, tied embeddings.
QWEN = {
    "tiny": (64, 128, 2, 4, 2, None, False),
    "steps-small": (48, 128, 2, 3, 3, None, False),
    "steps-middle": (64, 192, 3, 4, 2, None, False),
    "steps-large": (256, 640, 3, 4, 2, None, False),
    "0.5b": (896, 4864, 24, 14, 2, 151_936, True),
    "7b": (3584, 18_944, 28, 28, 4, 152_064, False),
    "14b": (5120, 13_824, 48, 40, 8, 152_064, False),
}


def build_tokenizer(texts, chat=True, size=800):
    """Byte-level BPE whose pad token is its end token, as in SmolLM2."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<|im_start|>", END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    if not chat:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {END}", special_tokens=[(END, 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        pad_token=END,
        chat_template=CHAT_TEMPLATE if chat else None,
        model_max_length=2048,
    )


def build_qwen(shape, tokenizer, device="cpu", dtype=torch.float32, seed=0, **overrides):
    width, feed_forward, layers, heads, cached_heads, vocabulary, tied = QWEN[shape]
    config = Qwen2Config(
        hidden_size=width,
        intermediate_size=feed_forward,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=cached_heads,
        vocab_size=vocabulary or len(tokenizer),
        tie_word_embeddings=tied,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
        bos_token_id=None,
        **{"max_position_embeddings": 2048, **overrides},
    )
    torch.manual_seed(seed)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
