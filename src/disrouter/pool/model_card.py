"""An adapter's model card."""

import json

from disrouter.measure import worded_settings
from disrouter.store.adapters import Manifest


def model_card(manifest: Manifest, purpose: str) -> str:
    rows = worded_settings(manifest.settings) | {
        "tokens": manifest.tokens,
        "seconds": round(manifest.seconds),
    }
    table = "\n".join(f"| {name} | `{value}` |" for name, value in rows.items())
    return f"""---
library_name: peft
base_model: {json.dumps(manifest.model)}
tags: [lora, disrouter, routing]
---

# A self-aware routing agent ({manifest.method})

A LoRA adapter for `{manifest.model}`. {purpose}

It expects disrouter's prompts with `prompt={manifest.prompt}`. Its labels are the base model's own
graded samples on the benchmarks below, so its judgement may not carry to other kinds of question.
The licences of the base model and of those benchmarks apply.

| Training | |
|---|---|
{table}
"""
