"""An adapter's model card."""

import json

from disrouter.store.adapters import Manifest

_PURPOSES = {
    "sft": "It answers, or says \"I don't know\", under three scenarios: DiSRouter's SFT stage.",
    "rl": (
        'It answers, or says "I don\'t know", under three scenarios: '
        "DiSRouter's SFT and RL stages."
    ),
    "calibrated": (
        "It gives the probability that the base model will answer rightly, as the odds of Yes "
        "against No in the reply's first token. Turn it off to get the answer itself."
    ),
}


def model_card(manifest: Manifest) -> str:
    rows = manifest.settings | {"tokens": manifest.tokens, "seconds": round(manifest.seconds)}
    table = "\n".join(f"| {name} | `{value}` |" for name, value in rows.items())
    return f"""---
library_name: peft
base_model: {json.dumps(manifest.model)}
tags: [lora, disrouter, routing]
---

# A self-aware routing agent ({manifest.method})

A LoRA adapter for `{manifest.model}`. {_PURPOSES[manifest.method]}

It expects disrouter's prompts with `prompt={manifest.prompt}`. Its labels are the base model's own
graded samples on the benchmarks below, so its judgement may not carry to other kinds of question.
The licences of the base model and of those benchmarks apply.

| Training | |
|---|---|
{table}
"""
