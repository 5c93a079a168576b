"""A small world with known competence, and tiny real models trained to live in it.

A question asks for the digit that a word stands for. `small` knows the colours, `middle` also the
animals, and `large` also the metals. Nobody knows the trees. A model that does not know says 0.
"""

import csv
import random

import torch
from shapes import build_qwen, build_tokenizer
from transformers import (
    AutoTokenizer,
    DistilBertConfig,
    DistilBertModel,
    T5Config,
    T5ForConditionalGeneration,
)

from disrouter.agents import Seat
from disrouter.agents.calibrated import asked_if_able
from disrouter.agents.paper import SCENARIOS, in_scenario
from disrouter.engines.hf.batching import pad
from disrouter.engines.hf.codec import Codec
from disrouter.tasks import prompts
from disrouter.types import Query

TOPICS = {
    "colour": {"red": "1", "blue": "2"},
    "animal": {"goat": "3", "wolf": "4"},
    "metal": {"iron": "5", "zinc": "6"},
    "tree": {"oak": "7", "elm": "8"},
}
KNOWS = {
    "small": ["colour"],
    "middle": ["colour", "animal"],
    "large": ["colour", "animal", "metal"],
}
COSTS = {"small": 0.1, "middle": 0.3, "large": 0.9}


def questions(count, start=0):
    words = [(topic, *item) for topic, items in TOPICS.items() for item in items.items()]
    return [
        Query(str(n), topic, f"Box {n}: which digit is {word}?", "number", (digit,))
        for n in range(start, start + count)
        for topic, word, digit in [words[n % len(words)]]
    ]


def topic_of(text):
    return next(topic for topic, words in TOPICS.items() if any(f" {w}?" in text for w in words))


def write_questions(path, train=96, calibration=48, test=40):
    splits = ["train"] * train + ["calibration"] * calibration + ["test"] * test
    with path.open("w", newline="") as file:
        rows = [
            (q.question, q.golds[0], s) for q, s in zip(questions(len(splits)), splits, strict=True)
        ]
        csv.writer(file).writerows([("question", "answer", "split"), *rows])
    return path


def all_prompts(query, encoder_decoder):
    scenarios = [in_scenario(Seat("direct", 6, encoder_decoder, None, s), query) for s in SCENARIOS]
    return [prompts.answering(query, "direct"), *scenarios, asked_if_able(query).prompt]


def tokenizer(chat=True):
    texts = [
        f"user\n{prompt.text}\nassistant\n{prompt.lead}"
        for query in questions(8)
        for seq2seq in (False, True)
        for prompt in all_prompts(query, seq2seq)
    ]
    return build_tokenizer(
        [*texts, *["Answer: 1", "I don't know", "Yes", "No", "Reasoning:"] * 9], chat
    )


def build_t5(vocabulary, **overrides):
    torch.manual_seed(0)
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
    config = T5Config(
        vocab_size=vocabulary,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
        pad_token_id=0,
        eos_token_id=1,
        **sizes | overrides,
    )
    return T5ForConditionalGeneration(config).eval()


def save_model(name, folder):
    return save_encoder(folder) if name == "encoder" else save_member(name, folder)


def save_member(name, folder):
    """Trains with plain transformers, so that no test leans on the code that it checks."""
    seq2seq = name == "small"
    words = tokenizer(chat=not seq2seq)
    model = build_t5(len(words)) if seq2seq else build_qwen("tiny", words, initializer_range=0.08)
    model.get_output_embeddings().weight.data *= 1 if seq2seq else 4  # Room for sharp logits.
    # transformers picks the tokenizer's class by architecture, so train with what it will load.
    words = AutoTokenizer.from_pretrained(save(model, words, folder))
    codec, rng, pool = Codec(words, model, None), random.Random(0), questions(400)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 4e-3 * min(1, 2 - step / 100)
        inputs, outputs = [], []
        for query in rng.sample(pool, 12):
            digit = query.golds[0] if query.benchmark in KNOWS[name] else "0"
            plain, *scenarios, asked = all_prompts(query, seq2seq)
            prompt, reply = rng.choice(
                [(plain, f" {digit}")] * 3
                + [(rng.choice(scenarios), rng.choice([f"Answer: {digit}"] * 2 + ["I don't know"]))]
                * 2
                + [(asked, rng.choice(["Yes", "No"]))]
            )
            tokens, target = codec.encode(prompt), codec.target(reply)
            inputs.append(tokens.prompt if seq2seq else (*tokens.prompt, *tokens.lead, *target))
            outputs.append((*tokens.lead, *target) if seq2seq else (-100,) * len(tokens) + target)
        ids, mask = pad(inputs, "cpu")
        labels, filled = pad(outputs, "cpu")
        optimiser.zero_grad()
        labels = labels.masked_fill(filled == 0, -100)
        model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return save(model, words, folder)


def save_encoder(folder):
    words = tokenizer(chat=False)
    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=len(words), dim=48, hidden_dim=64, n_layers=2, n_heads=2)
    model = DistilBertModel(config)
    # As in a trained encoder, a word's identity outweighs its position.
    model.embeddings.position_embeddings.weight.data *= 0.1
    return save(model, words, folder)


def save(model, words, folder):
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
