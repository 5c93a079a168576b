"""Loads the finished run's cascade, and asks its server as a client would."""

import openai

from disrouter import Cascade

QUESTIONS = [f"Box 900: which digit is {word}?" for word in ("red", "goat", "iron", "oak")]


def load(finished, **options):
    run_id = options.pop("run_id", None) or finished.first.run_id
    store = finished.root / options.pop("store", "live")
    return Cascade.from_run(run_id, tracking_uri=finished.uri, store_dir=store, **options)


def chat(url, question, key="none", alpha=0.2, **options):
    client = openai.OpenAI(base_url=url, api_key=key, max_retries=0)
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model="disrouter",
        messages=messages,
        extra_body={"alpha": alpha, "kind": "number"},
        **options,
    )
