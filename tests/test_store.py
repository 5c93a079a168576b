import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from harness import compose
from random_models import save_random_adapter
from safetensors.torch import load_file, save_file

from disrouter.cli import main
from disrouter.config import Member
from disrouter.engines import keys
from disrouter.engines.cached import CachedModel
from disrouter.engines.stats import RunStats
from disrouter.errors import StoreError
from disrouter.store import Store
from disrouter.support.files import PARTIAL_PREFIX, atomic
from disrouter.types import Prompt, Request

REQUEST = Request(Prompt("Which digit is red?"), 4, 5.0)


@pytest.fixture
def opened(models, tmp_path):
    defaults = compose().engine

    def open_model(folder=models["middle"], **engine):
        member = Member(model=str(folder), cost=0.1)
        return CachedModel(
            "m", member, defaults.model_copy(update=engine), Store(tmp_path / "store"), RunStats()
        )

    return open_model


def calls(model, request=REQUEST, adapter=None):
    before = model.stats.model_calls
    model.generate("test", [request], adapter)
    return model.stats.model_calls - before


def test_a_rerun_gives_the_same_four_samples_and_loads_no_model(opened):
    requests = [replace(REQUEST, sample=n) for n in range(4)]
    first, again = opened().generate("test", requests), opened()
    assert len({reply.text for reply in first}) == 4
    assert again.generate("test", requests) == first
    assert (again.stats.stored_calls, again.stats.model_calls, again.stats.models_loaded) == (
        4,
        0,
        0,
    )


def test_anything_that_could_change_a_reply_is_a_miss(opened, models, tmp_path, monkeypatch):
    model = opened()
    assert (calls(model), calls(model)) == (1, 0)
    for change in (
        {"temperature": 0.9},
        {"max_new_tokens": 5},
        {"seed": 1},
        {"sample": 1},
        {"prompt": replace(REQUEST.prompt, lead="A")},
    ):
        assert calls(model, replace(REQUEST, **change)) == 1
    assert (
        calls(model, adapter=save_random_adapter(model.engine.loaded(), tmp_path / "adapter")) == 1
    )
    assert (
        calls(opened(models["large"]))
        == calls(opened(dtype="bfloat16"))
        == calls(opened(max_prompt_tokens=99))
        == 1
    )
    moved = shutil.copytree(models["middle"], tmp_path / "moved")
    assert calls(opened(moved)) == 0
    (moved / "notes.txt").write_text("Nothing that loading reads.")
    assert calls(opened(moved)) == 0
    weights = load_file(moved / "model.safetensors")
    save_file({name: 2 * own for name, own in weights.items()}, moved / "model.safetensors")
    assert calls(opened(moved)) == 1
    monkeypatch.setattr(keys, "STOP_RULE", 99)
    assert calls(opened()) == 1


def test_cached_grades_last_only_as_long_as_their_replies(opened):
    built = []

    def table():
        model = opened()

        def build():
            built.append(model.generate("test", [REQUEST])[0].text)
            return pd.DataFrame({"response": built[-1:]})

        return model.cached_table(["table"], build, [])["response"][0]

    first, path = table(), opened().store.replies.path
    calls(opened(), replace(REQUEST, seed=1))
    assert (table(), len(built)) == (first, 1)
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE replies SET value = json_set(value, '$.text', 'another')")
    assert table() == "another"
    path.unlink()
    assert (table(), len(built)) == (first, 3)


def test_an_interruption_keeps_the_finished_batches(opened):
    requests = [Request(Prompt(f"Box {n}?"), 2) for n in range(6)]
    model = opened(batch_tokens=1)
    passes = []

    def interrupt(*_):
        passes.append(1)
        if model.stats.model_calls == 4:
            raise KeyboardInterrupt

    model.engine.loaded().model.lm_head.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.generate("test", requests)
    resumed = opened()
    resumed.generate("test", requests)
    assert (resumed.stats.stored_calls, resumed.stats.model_calls) == (4, 2)


def test_the_store_avoids_write_ahead_mode_and_refuses_a_newer_format(tmp_path):
    with sqlite3.connect(Store(tmp_path).replies.path) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("delete",)
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="Upgrade disrouter"):
        Store(tmp_path)


def test_a_damaged_store_names_its_repair_which_keeps_what_is_readable(tmp_path):
    replies = Store(tmp_path).replies
    values = {f"{n:032}": {"text": f"reply {n}" * 20} for n in range(1000)}
    replies.put("model", values)
    replies.path.write_bytes(replies.path.read_bytes()[: replies.path.stat().st_size * 3 // 4])
    damaged = replies.path.read_bytes()
    with pytest.raises(StoreError, match="disrouter store repair"):
        Store(tmp_path).replies.get(list(values))
    main(["store", "repair", f"store.dir={tmp_path}"])
    kept = Store(tmp_path).replies.get(list(values))
    assert 600 < len(kept) < 1000
    assert kept.items() <= values.items()
    main(["store", "repair", f"store.dir={tmp_path}"])
    assert (tmp_path / "replies.damaged").read_bytes() == damaged


def test_repair_reads_past_a_bad_page_and_across_the_gaps_that_pruning_leaves(tmp_path):
    replies = Store(tmp_path).replies
    values = {f"kept {n}": {"text": f"reply {n:03} " * 20} for n in range(300)}
    replies.put("gone", {f"gone {n}": {} for n in range(20_000)})
    replies.put("model", values)
    replies.delete("gone")
    data = bytearray(replies.path.read_bytes())
    start = data.index(b"reply 150") // 4096 * 4096
    page, data[start : start + 4096] = data[start : start + 4096], bytes(4096)
    replies.path.write_bytes(data)
    main(["store", "repair", f"store.dir={tmp_path}"])
    elsewhere = {key: value for key, value in values.items() if value["text"].encode() not in page}
    assert 250 < len(elsewhere) < 300
    assert Store(tmp_path).replies.get(list(values)) == elsewhere


@pytest.fixture
def released(tmp_path):
    return Store(shutil.copytree(Path(__file__).parent / "formats/v2/store", tmp_path / "store"))


def prune(store, *words):
    main(["store", "prune", f"store.dir={store.root}", *words])


def test_pruning_spares_what_a_job_is_writing_and_clears_up_after_a_killed_one(released):
    killed = released.adapter_dir(f"{PARTIAL_PREFIX}{'0' * 32}")
    killed.mkdir()
    os.utime(killed, (0, 0))
    state, adapter = released.states_dir("model") / "state", released.adapter_dir("new")
    with atomic(state) as new_state:
        new_state.write_text("state")
        with released.lock("new", "training"), atomic(adapter) as weights:
            weights.write_text("weights")
            os.utime(weights, (0, 0))
            prune(released)
            for words in (
                "what=checkpoints",
                "what=failed",
                f"model={released.replies.sizes()[0][0]}",
            ):
                with pytest.raises(SystemExit, match="A job is working"):
                    prune(released, words)
        prune(released)
    assert (state.read_text(), adapter.read_text(), killed.exists()) == ("state", "weights", False)


def test_one_adapter_is_pruned_by_its_listed_name_and_every_reply_stays(released, capsys):
    gone, *kept = sorted(released.root.glob("adapters/*"))
    replies = released.replies.sizes()
    main(["store", f"store.dir={released.root}"])
    assert gone.name in capsys.readouterr().out
    for words in (["adapter=.."], ["adapter="], ["what=graded", f"model={replies[0][0]}"]):
        with pytest.raises(SystemExit, match=r"has no adapter|Give one of"):
            prune(released, *words)
    prune(released, f"adapter={gone.name}")
    assert (sorted(released.root.glob("adapters/*")), released.replies.sizes()) == (kept, replies)


def test_listing_and_pruning(finished, tmp_path, capsys):
    root = shutil.copytree(finished.root / "store", tmp_path / "store")
    small, middle = (str(finished.models[name]) for name in ("small", "middle"))

    def listing():
        capsys.readouterr()
        main(["store", f"store.dir={root}"])
        return capsys.readouterr().out

    assert all(word in listing() for word in ("states", "adapter (rl)", small, middle))
    main(["store", "prune", f"store.dir={root}"])
    main(["store", "prune", f"store.dir={root}", f"model={small}"])
    assert [word in listing() for word in ("states", small, middle)] == [False, False, True]


def test_a_store_under_the_home_folder_is_found_by_its_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert Store(Path("~/store")).root == tmp_path / "store"
