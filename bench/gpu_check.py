"""Checks the engine on the device at hand against the CPU, times it, and makes a small whole run.

It needs no network: its models have Qwen2.5's shapes and random weights. So it shows that the code
is right and how fast, and nothing of accuracy. Its sizes are chosen to take a card nine minutes.
"""

import argparse
import copy
import gc
import resource
import sys
import time
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import method_check
import numpy as np
import torch
from peft import get_peft_model
from plain import SAMPLES, TEMPERATURE, plain_samples, rendered
from shapes import build_qwen, build_tokenizer

from disrouter import config
from disrouter.agents import Seat
from disrouter.agents.calibrated import CalibratedAgent, asked_if_able
from disrouter.agents.paper import RlAgent, SftAgent
from disrouter.cli.composition import compose
from disrouter.engines import hardware, vllm
from disrouter.engines.base import in_order
from disrouter.engines.hf import lora
from disrouter.engines.hf import model as loaded
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.model import LoadedModel
from disrouter.engines.hf.sequence import SequenceState
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.memory import needed_bytes, weight_bytes
from disrouter.grading import answer_kind
from disrouter.routers import Signal
from disrouter.routers.chain import Chain, at_least
from disrouter.tasks import prompts
from disrouter.tasks.load import load_splits
from disrouter.tasks.synthetic import generate
from disrouter.training.fit import fit_adapter
from disrouter.training.imitation import imitate
from disrouter.training.labels import Label
from disrouter.types import Adapter, Finish, Request

# Tokens a second that the 0.5B shape should write on an H100, as "greedy replies" below.
TARGET = 30_000
LONGEST_REPLY = 512
# By shape: the greedy replies that are timed, and the rows for the other stages.
SIZES = {"tiny": (8, 8), "0.5b": (2000, 64), "7b": (600, 32), "14b": (300, 16)}


def main():
    started = time.monotonic()
    device = hardware.resolve_device("auto")
    dtype = hardware.resolve_dtype("auto", device)
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["0.5b", "7b", "14b"] if device == "cuda" else ["tiny"]
    parser.add_argument("--shapes", nargs="+", choices=list(SIZES), default=default)
    parser.add_argument("--replies", type=int, help="default: by the shape")
    parser.add_argument("--rows", type=int, help="default: by the shape")
    parser.add_argument("--new-tokens", type=int, default=128 if device == "cuda" else 16)
    parser.add_argument("--mirror", help="take the replies' prompts from the ten benchmarks here")
    parser.add_argument("--vllm", help="also time vLLM, with this engine.vllm, such as {}")
    options = parser.parse_args()

    most = options.replies or max(SIZES[shape][0] for shape in options.shapes)
    asked = [prompts.answering(query, "cot") for query in many_queries(most, options.mirror)]
    words = ["Yes", "No", "I don't know", "Reasoning:", "Answer:"] * 50
    # With a vocabulary this large, prompts are about as long as under a real tokenizer.
    tokenizer = build_tokenizer([prompt.text for prompt in asked] + words, size=32_000)
    print(f"{hardware.device_name(device)}, {dtype}, torch {torch.__version__}")
    check_against_the_cpu(tokenizer, device, dtype)
    for shape in options.shapes:
        time_shape(shape, tokenizer, asked, device, dtype, options)
        gc.collect()
        hardware.release_memory()
        print(f"  {time.monotonic() - started:.0f} s so far")
    if "0.5b" in options.shapes:
        print(f"\nThe target for 0.5b's greedy replies is {TARGET:,} tokens/s on an H100.")
    with TemporaryDirectory() as folder:
        method_check.main(["--folder", folder, "--seeds", "0", "--brief"])
    print(f"The check passed, in {time.monotonic() - started:.0f} s.")


def time_shape(shape, tokenizer, asked, device, dtype, options):
    parameters = build_qwen(shape, tokenizer, "meta").num_parameters()
    needed = needed_bytes(weight_bytes(parameters, dtype), trained=True)
    if device == "cuda" and needed > torch.cuda.mem_get_info()[0]:
        print(f"\n{shape} is left out: it needs a card with {needed / 1e9:.0f} GB free.")
        return
    engine = LoadedModel(build_qwen(shape, tokenizer, device, getattr(torch, dtype)), tokenizer)
    print(f"\n{shape}: {parameters / 1e6:,.1f}M parameters, a cache of {engine.cache_tokens():,}")
    replies, rows = SIZES[shape]
    asked = asked[: options.replies or replies]
    measure_replies(engine, asked)
    queries = long_queries(options.rows or rows)
    if shape in ("tiny", "0.5b"):
        measure_plain_generate(engine, queries, options.new_tokens)
    measure(engine, queries, options.new_tokens)
    require_fast_path(engine)
    if options.vllm:
        with TemporaryDirectory() as folder:
            engine.model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            del engine
            gc.collect()
            hardware.release_memory()
            measure_vllm(folder, asked, options.vllm)


def require_fast_path(engine):
    """A card with no bf16 runs in fp32, and has no fast path to leave."""
    if not isinstance(engine.network, Llama) and not Llama.obstacle(engine.model):
        sys.exit("The engine left its fast path; the warning above says why.")


def many_queries(count, mirror):
    if mirror is None:
        return long_queries(count, most_paragraphs=16)
    settings = compose([f"data.root={mirror}", f"data.eval_size={-(-count // 10)}"])
    return load_splits(None, settings.data).evaluation[:count]


def long_queries(count, most_paragraphs=8):
    """Passages of one or more paragraphs, so that lengths vary as the benchmarks' do."""
    rows = generate("synthetic_passages")[0]
    return [
        type(row)(
            **vars(row)
            | {"context": " ".join(r.context for r in rows[i : i + 1 + i % most_paragraphs])}
        )
        for i, row in enumerate(rows[:count])
    ]


def check_against_the_cpu(tokenizer, device, dtype):
    """Compares the path that a run takes, and a LoRA gradient, with plain fp32 on the CPU."""
    requests = [Request(prompts.answering(q, "cot"), 20, logprobs=True) for q in long_queries(8, 2)]
    with TemporaryDirectory() as folder:
        reference = build_qwen("tiny", tokenizer, initializer_range=0.1)
        reference.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        # From a folder, so that it is loaded as a pool's models are.
        engine = LoadedModel.load(ModelIdentity(folder, "", {}, is_folder=True), device, dtype)
    require_fast_path(engine)
    gap = logprob_gap(in_order(engine.write(requests)), reference)
    print(f"By {engine.network.path}, log-probabilities are {gap:.4f} from the CPU's, on average")
    cosine = gradient_cosine(engine, reference, [request.prompt for request in requests])
    print(f"A LoRA gradient has a cosine of {cosine:.4f} to the CPU's")
    if not (gap < 0.05 and cosine > 0.99):
        sys.exit("This device disagrees with the CPU. Do not trust a run on it.")


@torch.no_grad()
def logprob_gap(sequences, reference):
    """Given the same tokens, so that one near tie does not make all the later ones differ."""
    gaps = []
    for sequence in sequences:
        count = len(sequence.tokens)
        logits = reference(torch.tensor([sequence.row[:-1]])).logits[0, -count:]
        plain = logits.log_softmax(-1)[range(count), sequence.tokens]
        gaps.append((plain - torch.tensor(sequence.logprobs)).abs())
    return float(torch.cat(gaps).mean())


def gradient_cosine(engine, reference, asked):
    """Of one SFT step here, and of transformers' own loss on the CPU, at the same LoRA weights."""
    shape = lora.new_config(engine.model, config.Lora(rank=8, layers="all"))
    peer = get_peft_model(reference, copy.deepcopy(shape))
    theirs = [weight for weight in peer.parameters() if weight.requires_grad]
    with engine.adapted(shape):
        ours = [weight for weight in engine.model.parameters() if weight.requires_grad]
        for weight, twin in zip(ours, theirs, strict=True):
            twin.data.normal_(0, 0.05)
            weight.data.copy_(twin.data)
        imitate(engine, [(prompt, "Answer: Paris") for prompt in asked]).step(0)
        gradient = torch.cat([weight.grad.flatten().cpu() for weight in ours])
    target = engine.codec.target("Answer: Paris")
    for prompt in map(engine.codec.encode, asked):
        ids = torch.tensor([prompt.followed_by(target)])
        labels = torch.tensor([(-100,) * len(prompt) + target])
        peer(input_ids=ids, labels=labels).loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in theirs])
    return float(torch.cosine_similarity(gradient, expected, dim=0))


@contextmanager
def stopwatch(device, stage):
    """Yields a list to which the stage adds its counts of tokens."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    counts, started = [], time.perf_counter()
    yield counts
    if on_gpu:
        torch.cuda.synchronize()
    rate = sum(counts) / (time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if on_gpu else resident
    print(f"  {stage:22}{rate:10,.0f} tokens/s   peak {peak / 1e9:5.1f} GB", flush=True)


class Planted(SequenceState):
    """Random weights never finish, so a reply's length is drawn: about 190 tokens on average."""

    @cached_property
    def length(self):
        drawn = Random(self.request.prompt.text).lognormvariate(5.1, 0.55)
        return min(self.request.max_new_tokens, max(8, int(drawn)))

    def _ending(self, token):
        super()._ending(token)  # Its cost is part of the engine's.
        return Finish.END if len(self.tokens) >= self.length else None


def measure_replies(engine, asked):
    """The time covers all that a run's stage does: tokenising, prefill and capturing graphs."""
    requests = [Request(prompt, LONGEST_REPLY) for prompt in asked]
    with (
        patch.object(loaded, "SequenceState", Planted),
        stopwatch(engine.model.device, "greedy replies") as counts,
    ):
        counts += [reply.new_tokens for reply in in_order(engine.generate(requests))]


def measure_plain_generate(engine, queries, limit):
    with stopwatch(engine.model.device, "plain generate") as counts:
        tokenizer = engine.codec.tokenizer
        texts = [rendered(tokenizer, query) for query in queries[:16]]
        counts.append(plain_samples(engine.model, tokenizer, texts, limit, batch_size=16))


def measure_vllm(folder, asked, arguments):
    """The same replies, ended at the same drawn lengths. Its memory is in another process."""
    member = config.Member(model=folder, cost=0)
    engine = vllm.VllmEngine(member, compose([f"++engine.vllm={arguments}"]).engine)
    engine.hold(None)
    for stage in ("vLLM warming up", "vLLM greedy replies"):
        with (
            patch.object(vllm, "SequenceState", Planted),
            stopwatch(torch.device("cpu"), stage) as counts,
        ):
            replies = engine.generate([Request(prompt, LONGEST_REPLY) for prompt in asked])
            counts += [reply.new_tokens for reply in in_order(replies)]
    engine.unload()


def measure(engine, queries, limit):
    timed = partial(stopwatch, engine.model.device)
    asked = [prompts.answering(query, "cot") for query in queries]
    with timed("labelling") as counts:
        requests = [Request(p, limit, TEMPERATURE, 0, n) for p in asked for n in range(SAMPLES)]
        counts += [reply.new_tokens for reply in in_order(engine.generate(requests))]

    # Random weights are never right, so the labels are planted.
    target = answer_kind("span").training_target(queries[0].context, "Paris", "cot")
    labels = [Label(query, index % 3 / 2, (target,)) for index, query in enumerate(queries)]
    with TemporaryDirectory() as scratch:
        adapters, seat = {}, Seat("cot", limit, False)
        agents = {"sft": SftAgent(), "rl": RlAgent(), "calibrated": CalibratedAgent()}
        for method, agent in agents.items():
            folder, start = Path(scratch, method), adapters.get(agent.starts_from)
            with timed(f"training, {method}") as counts:
                settings = training_settings(len(queries), limit)
                objective = partial(agent.objective, engine, seat, labels, settings)
                checkpoint = Path(scratch, f"{method}.checkpoint")
                history = fit_adapter(engine, objective, settings, folder, checkpoint, start)
                counts += [step["tokens"] for step in history]
            adapters[method] = Adapter(folder, method)
        with timed("verdicts") as counts:
            probes = list(map(asked_if_able, queries))
            verdicts = in_order(engine.verdicts(probes, adapters["calibrated"]))
            counts += [verdict.prompt_tokens for verdict in verdicts]
    confidence = np.array([[verdict.probability, np.nan] for verdict in verdicts])
    routes = Chain(((0, at_least(np.median(confidence[:, 0]))),), 1).route(Signal(confidence))
    with timed("cascade's answers") as counts:
        kept = [
            seat.request(q) for q, model in zip(queries, routes.model, strict=True) if model == 0
        ]
        counts += [reply.new_tokens for reply in in_order(engine.generate(kept))]
    print(f"  The agent answered {len(kept)} of {len(queries)} queries and passed the rest on.")


def training_settings(rows, limit):
    schedule = {"learning_rate": 1e-4, "batch_size": 16}
    return config.Settings.model_construct(
        seed=0,
        gamma=0.5,
        prompt="cot",
        generation=config.Generation(max_new_tokens=limit, direct_max_new_tokens=limit),
        lora=config.Lora(rank=8, layers="all"),
        sft=config.SftSettings(examples=2 * rows, **schedule),
        rl=config.RlSettings(examples=min(rows, 32), rollouts=None, kl=0.02, **schedule),
        calibrated=config.CalibratedSettings(epochs=2, **schedule),
        training=config.Training(checkpoint_every=4, gradient_checkpointing=None),
    )


if __name__ == "__main__":
    main()
