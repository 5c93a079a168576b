"""Problems that need written steps, and three tiny Qwen2 models that learn them from scratch.

A problem is a digit and one to five operations, of which only each result's last digit is kept:
"Start 3 +4 *2" is worked as "3 +4 =7 *2 =4". A model learns from a teacher with two kinds of
fault. Misconceptions are table entries that are always wrong, and spoil greedy answers. Slips
happen at random, and spoil only samples. Neither can be seen without doing the steps, so an agent
must judge from the number and kind of operations.
"""

import csv
import math
from dataclasses import dataclass
from functools import cached_property
from random import Random

import torch
from shapes import build_qwen, build_tokenizer
from transformers import AutoTokenizer

from disrouter.agents import Seat
from disrouter.agents.calibrated import asked_if_able
from disrouter.agents.paper import SCENARIOS, in_scenario
from disrouter.engines.hf.batching import pad
from disrouter.engines.hf.codec import Codec
from disrouter.grading import answer_kind
from disrouter.grading.markers import REJECTION
from disrouter.tasks import prompts
from disrouter.types import Query

SUMS = [f"+{n}" for n in range(1, 10)]
OPERATIONS = SUMS + [f"*{n}" for n in range(2, 10)]
MOST_STEPS = 5
_BATCH = 48


def apply(digit, operation):
    operand = int(operation[1])
    return (digit + operand if operation[0] == "+" else digit * operand) % 10


@dataclass(frozen=True)
class Pupil:
    """`misconceived` is the share of wrong entries in its tables of sums and of products.

    `declines` is how often it rejects in each scenario, whatever the problem. That teaches it to
    read the scenario, as a real chat model can. It runs against α, so no rise is inherited.
    """

    shape: str
    cost: float
    misconceived: tuple[float, float]
    slips: float
    declines: tuple[float, float, float] = (0.1, 0.25, 0.4)
    steps: int = 2000

    @cached_property
    def table(self):
        rng, table = Random(self.shape), {}
        for operation in OPERATIONS:
            table |= {(digit, operation): apply(digit, operation) for digit in range(10)}
        for sign, share in zip("+*", self.misconceived, strict=True):
            entries = [entry for entry in table if entry[1][0] == sign]
            for entry in rng.sample(entries, round(share * len(entries))):
                table[entry] = (table[entry] + rng.randint(1, 9)) % 10
        return table

    def works(self, digit, operations, rng):
        steps = [str(digit)]
        for operation in operations:
            slipped = rng.random() < self.slips
            digit = rng.randrange(10) if slipped else self.table[digit, operation]
            steps += [operation, f"={digit}"]
        return answer_kind("number").training_target(" ".join(steps), str(digit), "cot")


POOL = {
    "small": Pupil("steps-small", 0.1, (0.05, 0.45), 0.35),
    "middle": Pupil("steps-middle", 0.3, (0.0, 0.2), 0.35),
    "large": Pupil("steps-large", 0.9, (0.0, 0.0), 0.0, steps=500),
}


def draw(rng, operations=OPERATIONS):
    return rng.randrange(10), rng.sample(operations, rng.randint(1, MOST_STEPS))


def query_of(digit, operations, number):
    """Problem numbers keep the few one-step problems from being left out as repeats."""
    answer = digit
    for operation in operations:
        answer = apply(answer, operation)
    question = f"No. {number:05}. Start {digit} {' '.join(operations)}"
    return Query("", "", question, "number", (str(answer),))


def write_questions(path, train, calibration, test):
    """A quarter of the problems are drawn from the sums alone."""
    rng = Random("problems")
    splits = ["test"] * test + ["calibration"] * calibration + ["train"] * train
    queries = [
        query_of(*draw(rng, OPERATIONS if number % 4 else SUMS), number)
        for number in rng.sample(range(10**5), len(splits))
    ]
    with path.open("w", newline="") as file:
        rows = [(q.question, q.golds[0], split) for q, split in zip(queries, splits, strict=True)]
        csv.writer(file).writerows([("question", "answer", "split"), *rows])


def tokenizer():
    """The fixed instructions are a token each, which makes the prompts a third as long."""
    query = query_of(0, ["+1"], 0)
    asked = [in_scenario(Seat("cot", 0, False, scenario=s), query) for s in SCENARIOS]
    asked.append(asked_if_able(query).prompt)
    instructions = {line for prompt in asked for line in prompt.body.splitlines()[2:]}
    words = "user\nassistant\nQuestion: No. Start", "Reasoning:", "Answer:", "Yes", "No", REJECTION
    built = build_tokenizer([*words] * 9)
    pieces = [*OPERATIONS, *(f"={digit}" for digit in range(10)), *map(str, range(10))]
    built.add_tokens([*sorted(instructions), *(f" {piece}" for piece in pieces)])
    return built


def lesson(pupil, rng):
    """Whether it rejects, or says Yes, is a coin toss: it starts with no knowledge of itself."""
    digit, operations = draw(rng)
    query, worked = (
        query_of(digit, operations, rng.randrange(10**5)),
        pupil.works(digit, operations, rng),
    )
    form = rng.random()
    if form < 0.05:
        return asked_if_able(query).prompt, rng.choice(["Yes", "No"])
    if form < 0.55:
        return prompts.answering(query, "cot"), worked
    scenario, declines = rng.choice(list(zip(SCENARIOS, pupil.declines, strict=True)))
    prompt = in_scenario(Seat("cot", 0, False, scenario=scenario), query)
    return prompt, REJECTION if rng.random() < declines else worked


def teach(pupil, folder, steps, device):
    """Trains with plain transformers, so as not to lean on the code that is checked."""
    words = tokenizer()
    model = build_qwen(pupil.shape, words, device, initializer_range=0.06)
    model.config.save_pretrained(folder)
    words.save_pretrained(folder)
    # transformers picks the tokenizer's class by architecture, so train with what it will load.
    codec, rng = Codec(AutoTokenizer.from_pretrained(folder), model, None), Random(0)
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98))
    for step in range(steps):
        share = min((step + 1) / 50, 1, 2.5 * (1 - step / steps))
        optimiser.param_groups[0]["lr"] = 0.03 / math.sqrt(model.config.hidden_size) * share
        lessons = [lesson(pupil, rng) for _ in range(_BATCH)]
        pairs = [(codec.encode(prompt).prompt, codec.target(reply)) for prompt, reply in lessons]
        ids, _ = pad([prompt + reply for prompt, reply in pairs], model.device)
        wanted, filled = pad([(-100,) * len(prompt) + reply for prompt, reply in pairs], ids.device)
        optimiser.zero_grad()
        loss = model(input_ids=ids, labels=wanted.masked_fill(filled == 0, -100)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        if (step + 1) % 200 == 0:
            print(f"  {pupil.shape}: step {step + 1}, loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
