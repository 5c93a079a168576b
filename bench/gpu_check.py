"""Labels, trains and routes Qwen2.5-shaped models with random weights on the device at hand.

It needs no network, and of the project's packages only torch, transformers, peft, pandas, pydantic,
rich and scikit-learn. Random weights say nothing about accuracy: this checks that the code runs,
and how fast.
"""

import argparse
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import numpy as np
import torch
from plain import SAMPLES, TEMPERATURE, in_order, plain_samples, rendered
from shapes import QWEN, build_qwen, build_tokenizer
from transformers import AutoModelForCausalLM

from disrouter import config
from disrouter.agents import prompts
from disrouter.agents.agent import Agent
from disrouter.benchmarks.synthetic import generate
from disrouter.engines import hardware
from disrouter.engines.identity import ModelIdentity
from disrouter.engines.local import LocalEngine, load_pretrained
from disrouter.routers import Signal
from disrouter.routers.chain import Chain, at_least
from disrouter.training.fit import fit_adapter
from disrouter.training.labels import Label
from disrouter.types import Adapter, Request

# experiment=paper: rows at the default sizes, and assumed mean lengths in tokens.
TRAIN_ROWS, CALIBRATION_ROWS, EVALUATION_ROWS = 10_400, 2_100, 58_800
PROMPT_TOKENS, REPLY_TOKENS = 230, 200
POOL_BILLIONS = [0.494, 1.54, 3.09, 7.62, 14.77]


def main():
    device = hardware.resolve_device("auto")
    dtype = getattr(torch, hardware.resolve_dtype("auto", device))
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["0.5b", "7b"] if device == "cuda" else ["tiny"]
    parser.add_argument("--shapes", nargs="+", choices=list(QWEN), default=default)
    parser.add_argument("--rows", type=int, default=64 if device == "cuda" else 8)
    parser.add_argument("--new-tokens", type=int, default=128 if device == "cuda" else 16)
    options = parser.parse_args()

    queries = long_queries(options.rows)
    words = ["Yes", "No", "I don't know", "Reasoning:", "Answer:"] * 50
    tokenizer = build_tokenizer([prompts.answering(q, "cot").text for q in queries] + words)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, {dtype}, torch {torch.__version__}")
    check_agreement(tokenizer, queries, device)
    rates = {}
    for shape in options.shapes:
        engine = LocalEngine(build_qwen(shape, tokenizer, device, dtype), tokenizer)
        billions = engine.model.num_parameters() / 1e9
        print(f"\n{shape}: {billions * 1e3:,.1f}M parameters, {engine.batch_tokens} tokens a batch")
        rates[billions] = measure(engine, queries, options.new_tokens)
        del engine
        hardware.release_memory()
    if options.shapes != ["tiny"]:
        print(f"\nexperiment=paper would take roughly {estimate_hours(rates):.0f} hours here.")


def long_queries(count):
    """Passages of one to eight paragraphs, so that lengths vary as the benchmarks' do."""
    rows = generate("synthetic_passages")[0]
    return [
        type(row)(**vars(row) | {"context": " ".join(r.context for r in rows[i : i + 1 + i % 8])})
        for i, row in enumerate(rows[:count])
    ]


def check_agreement(tokenizer, queries, device):
    requests = [Request(prompts.answering(query, "cot"), 12) for query in queries[:16]]

    def texts(place, precision, size):
        # Through a folder, so that it is loaded as a pool's models are: over every card.
        with TemporaryDirectory() as folder:
            build_qwen("tiny", tokenizer, initializer_range=0.2).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            identity = ModelIdentity(folder, "", {}, is_folder=True)
            model, _ = load_pretrained(AutoModelForCausalLM, identity, place, precision)
        engine = LocalEngine(model, tokenizer)
        groups = [requests[start : start + size] for start in range(0, len(requests), size)]
        return np.array([reply.text for g in groups for reply in in_order(engine.generate(g))])

    reference = texts("cpu", "float32", 1)
    exact = (texts(device, "float32", len(requests)) == reference).mean()
    half = (texts(device, "bfloat16", len(requests)) == texts(device, "bfloat16", 1)).mean()
    print(f"Greedy text, tiny model: batched in fp32 against the CPU one by one, {exact:.0%} equal")
    print(f"Greedy text, tiny model: batched against one by one in bf16, {half:.0%} equal")
    if exact < 0.9:
        sys.exit("This device disagrees with the CPU in fp32.")


def measure(engine, queries, limit):
    rates = {}

    @contextmanager
    def timed(stage):
        on_gpu = engine.model.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        counts, started = [], time.perf_counter()
        yield counts
        if on_gpu:
            torch.cuda.synchronize()
        rates[stage] = sum(counts) / (time.perf_counter() - started)
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.cuda.max_memory_allocated() if on_gpu else resident
        print(f"  {stage:22}{rates[stage]:10,.0f} tokens/s   peak {peak / 1e9:5.1f} GB", flush=True)

    asked = [prompts.answering(query, "cot") for query in queries]
    in_order(engine.generate([Request(asked[0], 4)]))  # Warms the kernels.
    with timed("labelling") as counts:
        requests = [Request(p, limit, TEMPERATURE, 0, n) for p in asked for n in range(SAMPLES)]
        counts += [reply.new_tokens for reply in in_order(engine.generate(requests))]
    with timed("plain generate") as counts:
        tokenizer = engine.codec.tokenizer
        texts = [rendered(tokenizer, query) for query in queries]
        counts.append(plain_samples(engine.model, tokenizer, texts, limit, batch_size=16))

    # Random weights are never right, so the labels are planted.
    target = prompts.target(queries[0].context, "Paris", "cot")
    labels = [Label(query, index % 3 / 2, (target,)) for index, query in enumerate(queries)]
    with TemporaryDirectory() as scratch:
        adapters = {}
        for method in ("sft", "rl", "calibrated"):
            folder, start = Path(scratch, method), adapters["sft"] if method == "rl" else None
            with timed(f"training, {method}") as counts:
                settings = training_settings(len(queries), limit)
                checkpoint = Path(scratch, f"{method}.checkpoint")
                history = fit_adapter(engine, method, labels, settings, folder, checkpoint, start)
                counts += [step["tokens"] for step in history]
            adapters[method] = Adapter(folder, method)
        agent = Agent("cot", limit, False, adapters["calibrated"])
        with timed("verdicts") as counts:
            verdicts = in_order(engine.judge(list(map(agent.probe, queries)), agent.adapter))
            counts += [verdict.prompt_tokens for verdict in verdicts]
    confidence = np.array([[verdict.probability, np.nan] for verdict in verdicts])
    routes = Chain(((0, at_least(np.median(confidence[:, 0]))),), 1).route(Signal(confidence))
    with timed("cascade's answers") as counts:
        kept = [
            agent.request(q) for q, model in zip(queries, routes.model, strict=True) if model == 0
        ]
        counts += [reply.new_tokens for reply in in_order(engine.generate(kept))]
    print(f"  The agent answered {len(kept)} of {len(queries)} queries and passed the rest on.")
    return rates


def training_settings(rows, limit):
    schedule = {"learning_rate": 1e-4, "batch_size": 16}
    return config.Settings.model_construct(
        seed=0,
        gamma=0.5,
        prompt="cot",
        generation=config.Generation(max_new_tokens=limit, direct_max_new_tokens=limit),
        lora=config.Lora(rank=8, layers="all"),
        sft=config.Sft(examples=2 * rows, **schedule),
        rl=config.Rl(examples=min(rows, 32), rollouts=4, kl=0.02, **schedule),
        calibrated=config.Calibrated(epochs=2, **schedule),
        training=config.Training(checkpoint_every=4, gradient_checkpointing=None),
    )


def estimate_hours(rates):
    """Each stage's time per token is taken as linear in model size, through the measured shapes."""
    rows, whole = TRAIN_ROWS + CALIBRATION_ROWS + EVALUATION_ROWS, PROMPT_TOKENS + REPLY_TOKENS
    last = {"labelling": rows * REPLY_TOKENS}
    agent = {
        "labelling": (rows + SAMPLES * TRAIN_ROWS + 6 * EVALUATION_ROWS) * REPLY_TOKENS,
        "verdicts": (9 * EVALUATION_ROWS + 2 * CALIBRATION_ROWS) * PROMPT_TOKENS,
        "training, sft": 10_000 * whole,
        "training, rl": 4 * 10_000 * whole,
        "training, calibrated": 2 * TRAIN_ROWS * PROMPT_TOKENS,
    }
    seconds = 0.0
    for billions in POOL_BILLIONS:
        for stage, tokens in (last if billions == POOL_BILLIONS[-1] else agent).items():
            points = [(size, 1 / measured[stage]) for size, measured in rates.items()]
            points += [(0.0, 0.0)] * (len(points) == 1)
            seconds += tokens * np.polyval(np.polyfit(*zip(*points, strict=True), 1), billions)
    return seconds / 3600


if __name__ == "__main__":
    main()
