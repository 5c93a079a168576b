"""Times the engine on Qwen2.5-shaped models with random weights, on the device at hand.

It needs no network. Random weights say nothing about accuracy: this checks that the code runs, and
how fast. It ends with one seed of method_check.py, whose models do know something.
"""

import argparse
import gc
import resource
import sys
import time
from contextlib import contextmanager
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import method_check
import numpy as np
import torch
from plain import SAMPLES, TEMPERATURE, plain_samples, rendered
from shapes import QWEN, build_qwen, build_tokenizer
from transformers import AutoModelForCausalLM

from disrouter import config
from disrouter.agents import Seat
from disrouter.agents.calibrated import CalibratedAgent, asked_if_able
from disrouter.agents.paper import RlAgent, SftAgent
from disrouter.cli.composition import compose
from disrouter.engines import hardware, vllm
from disrouter.engines.base import in_order
from disrouter.engines.hf import model as loaded
from disrouter.engines.hf.llama import Llama
from disrouter.engines.hf.model import LoadedModel, load_pretrained
from disrouter.engines.hf.sequence import SequenceState
from disrouter.engines.identity import ModelIdentity
from disrouter.routers import Signal
from disrouter.routers.chain import Chain, at_least
from disrouter.tasks import prompts
from disrouter.tasks.load import load_splits
from disrouter.tasks.synthetic import generate
from disrouter.training.fit import fit_adapter
from disrouter.training.labels import Label
from disrouter.types import Adapter, Finish, Request

# Tokens a second that the 0.5B shape should write on an H200, as "greedy replies" below.
TARGET = 25_000


def main():
    device = hardware.resolve_device("auto")
    dtype = getattr(torch, hardware.resolve_dtype("auto", device))
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["0.5b", "7b"] if device == "cuda" else ["tiny"]
    parser.add_argument("--shapes", nargs="+", choices=list(QWEN), default=default)
    parser.add_argument("--rows", type=int, default=64 if device == "cuda" else 8)
    parser.add_argument("--new-tokens", type=int, default=128 if device == "cuda" else 16)
    parser.add_argument("--replies", type=int, default=1000 if device == "cuda" else 8)
    parser.add_argument("--mirror", help="take the replies' prompts from the ten benchmarks here")
    parser.add_argument("--vllm", help="engine.vllm for the peer; a GPU runs it if installed")
    options = parser.parse_args()

    queries = long_queries(options.rows)
    words = ["Yes", "No", "I don't know", "Reasoning:", "Answer:"] * 50
    asked = [prompts.answering(q, "cot") for q in many_queries(options.replies, options.mirror)]
    # With a vocabulary this large, prompts are about as long as under a real tokenizer.
    tokenizer = build_tokenizer([prompt.text for prompt in asked] + words, size=32_000)
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, {dtype}, torch {torch.__version__}")
    check_agreement(tokenizer, queries, device)
    for shape in options.shapes:
        engine = LoadedModel(build_qwen(shape, tokenizer, device, dtype), tokenizer)
        millions = engine.model.num_parameters() / 1e6
        print(f"\n{shape}: {millions:,.1f}M parameters, {engine.batch_tokens} tokens in the cache")
        measure_replies(engine, asked)
        measure(engine, queries, options.new_tokens)
        if not isinstance(engine.network, Llama):
            sys.exit("The engine left its fast path; the warning above says why.")
        with TemporaryDirectory() as folder:
            if peer := (device == "cuda" and find_spec("vllm")) or options.vllm:
                engine.model.save_pretrained(folder)
                tokenizer.save_pretrained(folder)
            del engine
            gc.collect()
            hardware.release_memory()
            if peer:
                measure_vllm(folder, asked, options.vllm or "{}")
    if "0.5b" in options.shapes:
        print(f"\nThe target for 0.5b's greedy replies is {TARGET:,} tokens/s on an H200.")
    with TemporaryDirectory() as folder:
        method_check.main(["--folder", folder, "--seeds", "0", *["--brief"] * (device == "cpu")])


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


def check_agreement(tokenizer, queries, device):
    requests = [Request(prompts.answering(query, "cot"), 12) for query in queries[:16]]

    def texts(place, precision, size):
        # Through a folder, so that it is loaded as a pool's models are: over every card.
        with TemporaryDirectory() as folder:
            build_qwen("tiny", tokenizer, initializer_range=0.2).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            identity = ModelIdentity(folder, "", {}, is_folder=True)
            model, _ = load_pretrained(AutoModelForCausalLM, identity, place, precision)
        engine = LoadedModel(model, tokenizer)
        groups = [requests[start : start + size] for start in range(0, len(requests), size)]
        return np.array([reply.text for g in groups for reply in in_order(engine.generate(g))])

    reference = texts("cpu", "float32", 1)
    exact = (texts(device, "float32", len(requests)) == reference).mean()
    half = (texts(device, "bfloat16", len(requests)) == texts(device, "bfloat16", 1)).mean()
    print(f"Greedy text, tiny model: batched in fp32 against the CPU one by one, {exact:.0%} equal")
    print(f"Greedy text, tiny model: batched against one by one in bf16, {half:.0%} equal")
    if exact < 0.9:
        sys.exit("This device disagrees with the CPU in fp32.")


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
    requests = [Request(prompt, 512) for prompt in asked]
    for stage in ("warming up", "greedy replies"):
        with (
            patch.object(loaded, "SequenceState", Planted),
            stopwatch(engine.model.device, stage) as counts,
        ):
            counts += [reply.new_tokens for reply in in_order(engine.generate(requests))]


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
            replies = engine.generate([Request(prompt, 512) for prompt in asked])
            counts += [reply.new_tokens for reply in in_order(replies)]
    engine.unload()


def measure(engine, queries, limit):
    timed = partial(stopwatch, engine.model.device)
    asked = [prompts.answering(query, "cot") for query in queries]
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
