"""Invented rows in each benchmark's own columns, and the splits that a run loads."""

import pandas as pd
from harness import compose

from disrouter.tasks.catalogue import BENCHMARKS
from disrouter.tasks.load import load_splits

OPTIONS = ["red", "None", "blue", "N/A"]


def hub_row(name, question, passage):
    """In every option row the right answer is "blue"."""
    return {
        "gsm8k": {"question": question, "answer": "2*600=<<2*600=1200>>1200\n#### 1,200"},
        "arc": {
            "question": question,
            "choices": {"text": OPTIONS, "label": list("1234")},
            "answerKey": "3",
        },
        "mmlu": {"question": question, "choices": OPTIONS, "answer": 2},
        "race_high": {"article": passage, "question": question, "options": OPTIONS, "answer": "C"},
        "openbookqa": {
            "question_stem": question,
            "choices": {"text": OPTIONS, "label": list("ABCD")},
            "answerKey": "C",
        },
        "drop": {
            "passage": passage,
            "question": question,
            "answers_spans": {"spans": ["sky", "blue", "sky"]},
        },
        "cosmosqa": {"context": passage, "question": question, "label": 2}
        | {f"answer{i}": o for i, o in enumerate(OPTIONS)},
        "squad": {"context": passage, "question": question, "answers": {"text": ["Blue", "Blue"]}},
        "hellaswag": {
            "activity_label": "Art",
            "ctx": f"[header] Paint [title] {question}",
            "endings": OPTIONS,
            "label": "2",
        },
        "headqa": {
            "qtext": question,
            "ra": 3,
            "answers": [{"aid": i + 1, "atext": o} for i, o in enumerate(OPTIONS)],
        },
    }[name]


def write_mirror(root):
    for name, benchmark in BENCHMARKS.items():
        for config in benchmark.configs:
            folder = root / name / (config if name == "arc" else "")
            folder.mkdir(parents=True)
            for split in {benchmark.eval_split, *benchmark.train_splits}:
                # Three questions share each passage, and every split repeats its first six rows.
                tags = [f"{name} {config} {'all' if n < 6 else split}" for n in range(90)]
                rows = [
                    hub_row(name, f"Question {n} of {tag}?", f"Passage {n // 3} of {tag}.")
                    for n, tag in enumerate(tags)
                ]
                pd.DataFrame(rows).to_parquet(folder / f"{split}.parquet")
    return root


def load(*overrides):
    settings = compose(*overrides)
    return load_splits(settings.benchmarks, settings.data, settings.task, settings.prompt)
