"""A live cascade meets a target as its run did, where that is by a mix of members."""

from collections import Counter
from contextlib import ExitStack

import pytest
import world
from harness import serving
from live_cascade import load

from disrouter import Cascade
from disrouter.serving.app import create_app

ROUTERS = ["disrouter_calibrated", "disrouter_relay", "disrouter_mesh", "disrouter_sft"]


@pytest.mark.long
def test_a_mix_of_members_asks_no_agent_and_gives_the_base_models_answers(finished, monkeypatch):
    # The tiny agents know themselves too well to lose to the mix.
    monkeypatch.setattr("disrouter.routers.tradeoff.Tradeoff._beats", lambda *_: False)
    (job,) = finished.sweep(f"routers=[{','.join(ROUTERS)}]", "alpha=0.5", "budget=0.45")
    targets = job.table("targets").set_index("router")
    # 0.3 × 3/4 + 0.9 × 1/4 = 0.45, and those two know half and three quarters of the words.
    for column, expected in {"share.middle": 0.75, "cost": 0.45, "accuracy": 0.5625}.items():
        assert list(targets[column]) == pytest.approx([expected] * 4)
    finished.command("export", "to=mixed", f"run={job.run_id}", "router=disrouter_sft")
    with ExitStack() as servers:
        relay = {"run_id": job.run_id, "router": "disrouter_relay"}
        address = None
        for member in ("large", "middle"):
            process = load(finished, **relay, member=member, successor=address)
            address = servers.enter_context(serving(create_app(process)))
        cascades = [load(finished, run_id=job.run_id, router=name) for name in ROUTERS]
        cascades.append(load(finished, **relay, member="small", successor=address))
        cascades.append(Cascade.from_folder(finished.root / "mixed"))
        for cascade in cascades:
            aim = cascade.aim({"budget": 0.45})
            sides = Counter(
                cascade.live_router.weights(aim, str(n))[1].only_member for n in range(400)
            )
            assert sides["large"] == 400 - sides["middle"] == pytest.approx(100, abs=20)
            for query in world.questions(8):
                answer = cascade.ask(query.question, budget=0.45, kind="number")
                knows = query.benchmark in world.KNOWS[answer.model]
                assert answer.text.strip() == (query.golds[0] if knows else "0")
                assert (answer.path, answer.confidences) == ([answer.model], {})
                assert answer.cost == pytest.approx(world.COSTS[answer.model])
