"""A table of recorded outcomes to replay, and the override that gives its models' costs."""

import pandas as pd

COSTS = "costs={weak:0.1,idle:0.5,big:0.9}"


def recorded():
    """Weak is right on half, and knows it. Idle is never right. Big misses only one in ten."""
    rows = [
        {
            "query_id": f"{n:03}",
            "benchmark": ["a_&%", "[δοκιμή]"][n // 10 % 2],
            "split": "train" if n < 200 else "test",
            "question": "Why?",
            "model": model,
            "correct": int(right),
            "confidence": 0.9 if right else 0.1,
            "cost_usd": price * (1 + n % 2),
            "tokens_in": 10,
            "tokens_out": 5 + n % 2,
        }
        for n in range(400)
        for model, right, price in (
            ("weak", n % 2 == 0, 1e-6),
            ("idle", 0, 1e-5),
            ("big", n % 10 != 1, 1e-3),
        )
    ]
    return pd.DataFrame(rows)
