"""Runs the paper's full recipe, with chain of thought, on three tiny Qwen2 models trained from
scratch, and checks what the method predicts. Needs no network.

Overrides go to `disrouter run`. Work is kept in --folder, so an interrupted check goes on.
"""

import argparse
import contextlib
import json
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import pandas as pd
from steps_pool import POOL, teach, write_questions

from disrouter.agents.paper import SCENARIOS
from disrouter.cli import main as disrouter
from disrouter.engines import hardware
from disrouter.support.files import atomic

AGENTS = ["disrouter_sft", "disrouter_rl", "disrouter_calibrated"]
GAMMA = 0.5
# The defaults, but for learning rates, which suit models a thousand times as wide.
RECIPE = [
    f"routers=[{','.join(AGENTS)},by_operations,oracle,best_single,smallest,largest]",
    "+router.by_operations._target_=by_operations.ByOperations",
    "data.file=questions.csv",
    "data.train_size=null",
    "data.calibration_size=null",
    "data.forced_size=null",
    "generation.max_new_tokens=24",
    "sft.learning_rate=2e-3",
    "rl.learning_rate=5e-4",
    "calibrated.learning_rate=5e-4",
    "control=false",
]
ROWS = {"train": 4000, "calibration": 1000, "test": 2000}
BRIEF_ROWS = {"train": 32, "calibration": 16, "test": 16}
BRIEF = ["sft.examples=32", "rl.examples=16", "labels.samples=2"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("outputs/method_check"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--brief", action="store_true", help="only check that it runs")
    options = parser.parse_args(arguments)
    folder = options.folder / "brief" if options.brief else options.folder
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
        write_questions(Path("questions.csv"), **BRIEF_ROWS if options.brief else ROWS)
        for name, pupil in POOL.items():
            if not Path(name).exists():
                with atomic(Path(name)) as scratch:
                    steps = 10 if options.brief else pupil.steps
                    teach(pupil, scratch, steps, hardware.resolve_device("auto"))
        overrides = [*RECIPE, *BRIEF * options.brief, *options.overrides]
        jobs = [run(seed, overrides) for seed in options.seeds]
        learned = report(jobs)
    if options.brief:
        print("It ran. These models were barely trained, so the figures above mean nothing.")
    elif not learned:
        sys.exit("Training failed: the agents ignore α, or their answers changed.")


def run(seed, overrides):
    members = [f"+pool.members.{name}={{model:{name},cost:{p.cost}}}" for name, p in POOL.items()]
    pool = [*members, "pool.name=steps", f"pool.use=[{','.join(POOL)}]"]
    disrouter(["run", *pool, *overrides, f"seed={seed}", f"launch=seed{seed}"])
    return Path("outputs", f"seed{seed}")


def outcomes_of(job):
    """Problems with as many sums and as many products look alike; p is the share right in them."""
    outcomes = pd.read_parquet(job / "outcomes.parquet").query("split == 'test'")
    counts = [outcomes["question"].str.count(sign) for sign in (r"\+", r"\*")]
    outcomes["p"] = outcomes.groupby([outcomes["model"], *counts])["correct"].transform("mean")
    return outcomes.pivot(index="query_id", columns="model", values=["correct", "p"]).astype(float)


def threshold_utility(outcomes, alpha):
    """What agents would earn that knew p, and answered exactly where p > (1 − α)^γ."""
    earned = None
    for model, pupil in reversed(POOL.items()):
        own = outcomes["correct", model] - alpha * pupil.cost
        answers = outcomes["p", model] > (1 - alpha) ** GAMMA
        earned = own if earned is None else own.where(answers, earned)
    return earned.mean()


def agent_rows(job):
    """For each agent and scenario: its verdicts, its own reward, and how it treats look-alikes."""
    assessed = pd.read_csv(job / "self_assessment.csv").query("scope == 'all'")
    assessed = assessed.set_index(["model", "agent"])
    decisions = pd.read_parquet(job / "decisions.parquet")
    for model in list(POOL)[:-1]:
        p = outcomes_of(job)["p", model]
        for method in ("sft", "rl"):
            for scenario in SCENARIOS:
                own = assessed.loc[model, f"{method}/{scenario.slug}"]
                threshold, rate = (1 - scenario.alpha) ** GAMMA, own["answer_rate"]
                right = rate * own["accuracy_when_answering"] if rate else 0.0
                routed = decisions[
                    (decisions["router"] == f"disrouter_{method}")
                    & (decisions["alpha"] == scenario.alpha)
                ].set_index("query_id")
                reached = routed[[model in path for path in routed["path"]]]
                agrees = (reached["model"] == model) == (p[reached.index] > threshold)
                yield {
                    "model": model,
                    "method": method,
                    "alpha": scenario.alpha,
                    "answer_rate": rate,
                    "above_threshold": (p > threshold).mean(),
                    "agreement": agrees.mean(),
                    "right_if_answered": own["accuracy_when_answering"],
                    "right_if_rejected": (own["forced_accuracy"] - right) / (1 - rate or math.nan),
                    "reward": right + (1 - rate) * threshold,
                    "always_answering": own["forced_accuracy"],
                    "always_rejecting": threshold,
                    "forced_change": own["forced_accuracy_change"],
                }


def report(jobs):
    """Prints the figures, and says whether the agents learned at all."""
    agents = pd.concat({job.name: pd.DataFrame(agent_rows(job)) for job in jobs}, names=["seed"])
    results = pd.concat(
        {job.name: pd.read_csv(job / "results.csv").query("scope == 'all'") for job in jobs},
        names=["seed"],
    )
    models = pd.read_csv(jobs[0] / "models.csv").query("scope == 'all'")
    print(f"\nAccuracy: {json.dumps(dict(zip(models['model'], models['accuracy'], strict=True)))}")
    print(f"\nMeans over {len(jobs)} seeds")
    print(agents.groupby(["model", "method", "alpha"]).mean().round(3).to_string())
    table = results.groupby(["router", "alpha"])[["utility", "spend"]].agg(["mean", "std"])
    print(table.unstack().round(3).to_string())
    exact = [f"{threshold_utility(outcomes_of(jobs[0]), s.alpha):.3f}" for s in SCENARIOS]
    print(f"The paper's threshold on known p would earn {', '.join(exact)}")

    rates = agents.pivot_table("answer_rate", ["seed", "model", "method"], "alpha")
    rewards = agents.pivot_table("reward", ["seed", "model"], "method")
    utility = results.pivot_table("utility", ["seed", "alpha"], "router")
    rise = rates.diff(axis=1).min(axis=None)
    agreement = agents.query("method == 'rl'").groupby(["seed", "model"])["agreement"].mean().min()
    gain = (rewards["rl"] - rewards["sft"]).min()
    change = agents["forced_change"].abs().max()
    leads = utility[AGENTS].sub(utility["best_single"], axis=0).min()
    spends = results.groupby("router")["spend"].max()
    expectations = {
        f"answer rates rise with α (least rise {rise:+.3f})": rise > 0,
        f"RL answers about where p > (1−α)^γ (least agreement {agreement:.3f})": agreement >= 0.8,
        f"RL earns more reward than SFT (least gain {gain:+.4f})": gain > 0,
        f"forced accuracy holds (largest change {change:.3f})": change <= 0.02,
    }
    for router in AGENTS:
        lead, spend = leads[router], spends[router]
        expectations[f"{router} beats the best single model (least lead {lead:+.3f})"] = lead > 0
        expectations[f"{router} spends less than 1 (most {spend:.2f})"] = spend < 1
    ahead = (utility[AGENTS].max(axis=1) - utility["by_operations"]).min()
    expectations[f"some agent beats counting the operations (least lead {ahead:+.3f})"] = ahead > 0
    print("\nIn every seed:")
    for expectation, holds in expectations.items():
        print(f"  {'yes' if holds else 'NO '} {expectation}")
    return rise > 0 and change <= 0.02


if __name__ == "__main__":
    main()
