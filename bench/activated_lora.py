"""Does the calibrated agent assess as well with PEFT's activated LoRA as with ordinary LoRA?

An activated adapter acts only on a question that follows the answer's prompt, so the two could
share that prompt's KV cache. Both are trained as the calibrated agent is, on whether each greedy
answer is right, and scored on the other fitting rows.

activated_lora.py ROWS pool.use=[A,B] ...   # the rows to train on, and then a run's overrides
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from disrouter.agents.calibrated import asked_if_able
from disrouter.cli.launch import compose
from disrouter.engines.hf import lora
from disrouter.engines.hf.decoder_only import DecoderOnly
from disrouter.metrics.assessment import auroc
from disrouter.metrics.scopes import Scopes
from disrouter.stages import Stages
from disrouter.training.log_score import predict
from disrouter.training.loop import optimise

INVOCATION = "Can you answer this question correctly? Reply Yes or No."


def confidences(trainer, taught, right, held_out, activated):
    settings, loaded = trainer.settings, trainer.model.engine.loaded()
    config, network = lora.new_config(loaded.model, settings.lora.rank, False), loaded.network
    if activated:
        config.alora_invocation_tokens = list(loaded.codec.plain(INVOCATION))

    def probe(query):
        after_the_prompt = replace(trainer.seat.request(query).prompt, lead=INVOCATION)
        usual = asked_if_able(query)
        return replace(usual, prompt=after_the_prompt) if activated else usual

    torch.manual_seed(settings.seed)
    with loaded.adapted(config) as wrapper, TemporaryDirectory() as folder:
        if activated:  # PEFT finds the invocation in its wrapper's forward pass.
            loaded.network = DecoderOnly(wrapper, network.pass_tokens)
        schedule = dict(settings.calibrated) | {"seed": settings.seed}
        objective = predict(loaded, list(map(probe, taught)), right.tolist(), **schedule)
        weights = [weight for weight in wrapper.parameters() if weight.requires_grad]
        optimise(weights, objective, Path(folder, "state"), 10**9, lambda *_: None, "training")
        probes = list(map(probe, held_out))
        with torch.no_grad():
            said = loaded.margins([loaded.codec.encode(p.prompt) for p in probes], probes)
        loaded.network = network
    return said.numpy()


def outcomes(trainer, queries):
    replies = trainer.model.generate("answers", list(map(trainer.seat.request, queries)))
    grades = trainer.model.grade([reply.text for reply in replies], queries)
    return np.array([right for _, right in grades])


def main(count, overrides):
    _, _, trainers = Stages(compose([*overrides, "routers=[best_single]"]), Path()).prepare()
    for trainer in trainers[:-1]:
        fitting, rng = trainer.splits.train + trainer.splits.calibration, np.random.default_rng(0)
        taught, held_out = fitting[:count], fitting[count:]
        labels, right = outcomes(trainer, taught).astype(float), outcomes(trainer, held_out)
        said = [confidences(trainer, taught, labels, held_out, on) for on in (False, True)]
        benchmarks = list(Scopes([query.benchmark for query in held_out]).benchmarks.values())
        drawn = [[rng.choice(rows, len(rows)) for rows in benchmarks] for _ in range(1000)]
        areas = np.array(
            [
                [np.nanmean([auroc(own[rows], right[rows]) for rows in each]) for own in said]
                for each in (benchmarks, *drawn)
            ]
        )
        low, high = np.percentile(np.diff(areas[1:]), [2.5, 97.5])
        print(
            f"{trainer.model.name}: AUROC within benchmarks {areas[0, 0]:.3f} with LoRA, "
            f"{areas[0, 1]:.3f} activated; difference {np.diff(areas[0])[0]:+.3f} "
            f"({low:+.3f}, {high:+.3f})"
        )
        trainer.model.engine.unload()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
