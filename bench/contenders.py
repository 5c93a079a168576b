"""The programs that `speed.py` times. Most take a model's name and queries."""

import logging
import resource
import time
from dataclasses import dataclass

import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from plain import SAMPLES, TEMPERATURE, plain_samples, rendered
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from disrouter.agents.calibrated import confidence_probe
from disrouter.engines import hardware
from disrouter.engines.base import in_order
from disrouter.engines.hf.codec import Codec
from disrouter.engines.hf.model import LoadedModel, load_pretrained
from disrouter.engines.identity import identify
from disrouter.tasks import prompts
from disrouter.types import Request

# What a reply that runs on into a new question would write; lm-eval adds the end token itself.
STOP_STRINGS = ["\nQuestion:"]


@dataclass
class Run:
    seconds: float
    peak_bytes: int
    result: object


def load(name):
    identity, device = identify(name), hardware.resolve_device("auto")
    kind = "AutoModelForSeq2SeqLM" if identity.encoder_decoder else "AutoModelForCausalLM"
    dtype = hardware.resolve_dtype("auto", device)
    model, tokenizer = load_pretrained(getattr(transformers, kind), identity, device, dtype)
    with torch.no_grad():  # Pages the weights in, so that no contender is timed on the disk.
        sum(weight.sum().item() for weight in model.parameters())
    return model.eval(), tokenizer


def timed(work):
    started = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        return Run(time.perf_counter() - started, torch.cuda.max_memory_allocated(), result)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Run(time.perf_counter() - started, peak, result)


def our_answers(name, queries, limit):
    engine = LoadedModel(*load(name))
    requests = [Request(prompts.answering(query, "cot"), limit) for query in queries]
    return timed(lambda: in_order(engine.generate(requests)))


def lm_eval_answers(name, queries, limit, batch_size):
    model, tokenizer = load(name)
    seq2seq, head = model.config.is_encoder_decoder, model.lm_head.weight
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    harness = HFLM(
        model,
        "seq2seq" if seq2seq else "causal",
        tokenizer=tokenizer,
        batch_size=batch_size,
        max_length=2048,
        add_bos_token=seq2seq,  # Its switch for special tokens, such as T5's end of input.
    )
    model.lm_head.weight = head  # lm-eval ties it to the embeddings, and Flan-T5's is its own.
    options = {"until": STOP_STRINGS, "max_gen_toks": limit, "do_sample": False}
    if seq2seq:
        # Otherwise it lets the decoder write as many more tokens as the prompt has.
        options["max_length"] = limit + 1
    requests = [
        Instance("generate_until", {}, (rendered(tokenizer, query), dict(options)), index)
        for index, query in enumerate(queries)
    ]
    return timed(lambda: [text.strip() for text in harness.generate_until(requests, True)])


def our_samples(name, queries, limit):
    """The result is the number of tokens written."""
    engine = LoadedModel(*load(name))
    requests = [
        Request(prompts.answering(query, "cot"), limit, TEMPERATURE, 0, sample)
        for query in queries
        for sample in range(SAMPLES)
    ]
    return timed(lambda: sum(reply.new_tokens for reply in in_order(engine.generate(requests))))


def generate_samples(name, queries, limit, batch_size):
    model, tokenizer = load(name)
    texts = [rendered(tokenizer, query) for query in queries]
    torch.manual_seed(0)
    return timed(lambda: plain_samples(model, tokenizer, texts, limit, batch_size))


def verdicts_and_products(name, queries, rounds):
    """Pairs of runs. Both rates are taken warm, as in a long job, and close together in time."""
    engine = LoadedModel(*load(name))
    pairs = []
    for _ in range(rounds):
        our_verdicts(engine, queries[: len(queries) // 4])  # Also clears the last encoder pass.
        pairs.append((timed(lambda: our_verdicts(engine, queries)), matrix_products()))
    return pairs


def our_verdicts(engine, queries):
    probes = [confidence_probe(query, "cot", engine.codec.encoder_decoder) for query in queries]
    return in_order(engine.verdicts(probes))


def verdict_operations(name, queries):
    """Operations in matrix products: of a plain pass over each prompt, and of our verdicts."""
    model, tokenizer = load(name)
    codec = Codec(tokenizer, model, None)

    @torch.no_grad()
    def one_by_one():
        for query in queries:
            tokens = codec.encode(confidence_probe(query, "cot", codec.encoder_decoder).prompt)
            if codec.encoder_decoder:
                lead = torch.tensor([(0, *tokens.lead)], device=model.device)
                model(torch.tensor([tokens.prompt], device=model.device), decoder_input_ids=lead)
            else:
                model(torch.tensor([tokens.prompt], device=model.device), logits_to_keep=1)

    plain, engine = operations(one_by_one), LoadedModel(model, tokenizer)
    return plain, operations(lambda: our_verdicts(engine, queries))


def operations(work):
    def attention(queries, keys, values, dropout=0.0, causal=False, **_):
        whole = sdpa_flop_count(queries, *[(*queries[:2], *shape[2:]) for shape in (keys, values)])
        return whole // 2 if causal else whole

    uncounted = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention}
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        work()
    return counter.get_total_flops()


def matrix_products(size=2048, seconds=5):
    """The result is the floating-point operations done."""
    device = hardware.resolve_device("auto")
    dtype = getattr(torch, hardware.resolve_dtype("auto", device))
    size *= 4 if device == "cuda" else 1
    left, right, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    once = min(timed(lambda: torch.mm(left, right, out=out)).seconds for _ in range(3))
    count = round(seconds / once)
    run = timed(lambda: [torch.mm(left, right, out=out) for _ in range(count)])
    run.result = count * 2 * size**3
    return run


def fitting(name, queries):
    """The queries whose prompts the model reads whole, so that every contender gets one text."""
    model, tokenizer = load(name)
    codec = Codec(tokenizer, model, 512)
    return [q for q in queries if not codec.encode(prompts.answering(q, "cot")).shortened]
