"""Tokens a second from `disrouter serve`, with one client and with sixteen.

throughput.py [options of serve, such as run=ID]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

from serving import served

TOPICS = "rivers bread trains bees chess glass maps tides paper owls salt clocks wool ice bells tea"
TOKENS = 96


def rate(client, topics, clients):
    def ask(topic):
        messages = [{"role": "user", "content": f"Write a long story about {topic}."}]
        options = {"max_tokens": TOKENS, "extra_body": {"kind": "chat"}}
        return client.chat.completions.create(model="disrouter", messages=messages, **options)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        replies = list(threads.map(ask, topics))
    speed = sum(r.usage.completion_tokens for r in replies) / (time.perf_counter() - started)
    return speed, [reply.choices[0].message.content for reply in replies]


if __name__ == "__main__":
    with served(*sys.argv[1:]) as client:
        rate(client, ["warming up"], 1)
        alone, texts = rate(client, TOPICS.split()[:4], 1)
        together, others = rate(client, TOPICS.split(), 16)
    print(
        f"1 client: {alone:.0f} tokens/s; 16: {together:.0f}, or {together / alone:.1f} times that"
    )
    print(f"{sum(map(str.__eq__, texts, others))} of {len(texts)} replies are the same either way")
