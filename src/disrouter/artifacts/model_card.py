"""An adapter's model card."""

import json
import re
from pathlib import Path

from disrouter.artifacts.score_name import written_settings
from disrouter.store.adapters import Manifest
from disrouter.support.files import atomic

CARD = "README.md"
# The heading, with the verdict that follows it if there is one.
_HEADING = re.compile(r"(?m)^(# .*)(\n\n\*\*Verdict: .*)?")


def card_with_verdict(folder: Path, verdict: str | None) -> str:
    """The card of the adapter in `folder`. A `verdict` takes the place of any earlier one."""
    card = (folder / CARD).read_text(encoding="utf-8")
    if verdict is None:
        return card
    return _HEADING.sub(lambda heading: f"{heading[1]}\n\n{verdict}", card, count=1)


def write_verdict(folder: Path, verdict: str) -> None:
    """Puts the verdict on the card, which is no part of the adapter's digest."""
    path = folder / CARD
    if not path.exists():
        return
    card = card_with_verdict(folder, verdict)
    if card != path.read_text(encoding="utf-8"):
        with atomic(path) as scratch:
            scratch.write_text(card, encoding="utf-8")


def model_card(manifest: Manifest, purpose: str) -> str:
    rows = written_settings(manifest.settings) | {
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
