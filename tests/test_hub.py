"""Benchmarks and models through the hub's real clients, in fresh processes, from a mock hub."""

import gzip
import json
import os
import shlex
import subprocess
import sys
from dataclasses import asdict

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from benchmark_rows import hub_row
from harness import dead_port
from mock_hub import LAYOUTS, Hub
from transformers import AutoModelForCausalLM

from disrouter.engines.identity import identify
from disrouter.tasks.catalogue import read_split

TOKEN = "hf_" + "secret" * 6
# The config and splits that a run reads, by their folder in a mirror.
NEEDED = {
    "gsm8k": ("main", "train", "test"),
    "arc/ARC-Easy": ("ARC-Easy", "train", "test"),
    "arc/ARC-Challenge": ("ARC-Challenge", "train", "test"),
    "mmlu": ("all", "validation", "dev", "test"),
    "race_high": ("high", "train", "test"),
    "openbookqa": ("main", "train", "test"),
    "drop": ("default", "train", "validation"),
    "cosmosqa": ("default", "train", "validation"),
    "squad": ("plain_text", "validation"),
    "hellaswag": ("default", "validation"),
    "headqa": ("en", "test"),
}
FILES = {
    f"{folder}/{split}.parquet": (folder.split("/")[0], config, split)
    for folder, (config, *splits) in NEEDED.items()
    for split in splits
}
SPLITS = sorted({(name, split) for name, _, split in FILES.values()})
# The clients swallow some errors, so a call to another host ends the process before it is made.
LOOPBACK_ONLY = """
import os, sys
def guard(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        print("Left loopback for", arguments[0], file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(guard)
"""
COMMAND = "from disrouter.cli import main; main()"
READ = """
import dataclasses, json
from disrouter.tasks.catalogue import read_split
from disrouter.engines.identity import download, identify
from disrouter.errors import InputError
results = []
for name, part in json.loads(sys.argv[1]):
    try:
        if "/" in name:
            results.append(download(identify(name, part)))
        else:
            results.append(list(map(dataclasses.asdict, read_split(name, part, None))))
    except InputError as error:
        results.append(str(error))
print(json.dumps(results))
"""


def rows(name, config, split):
    tag = f"{name} {config} {split}"
    return pa.Table.from_pylist(
        [hub_row(name, f"Question {n} of {tag}?", f"Passage {n} of {tag}.") for n in range(16)]
    )


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub():
    hub = Hub()
    for name in LAYOUTS:
        hub.push_benchmark(name, lambda config, split, name=name: rows(name, config, split))
    with hub.serving() as hub.address:
        yield hub


@pytest.fixture
def fresh(hub, tmp_path):
    """Runs a script in a new process, whose Hugging Face cache starts empty and lasts the test."""

    def run(script, *arguments, **more):
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith("HF_") and not key.lower().endswith("_proxy")
        } | {
            "HF_HOME": str(tmp_path / "home"),
            "HF_ENDPOINT": hub.address,
            "HF_TOKEN": TOKEN,
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        result = subprocess.run(
            [sys.executable, "-c", LOOPBACK_ONLY + script, *arguments],
            env=environment | more,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr
        assert TOKEN not in result.stdout + result.stderr
        return result.stdout

    return run


@pytest.mark.long
def test_the_hub_gives_a_mirrors_queries_online_and_then_offline(hub, fresh, tmp_path):
    root = tmp_path / "by_hand"
    for path, source in FILES.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(rows(*source), root / path)
    mirrored = [list(map(asdict, read_split(*split, root))) for split in SPLITS]
    expected = json.loads(json.dumps(mirrored))
    last = expected[SPLITS.index(("arc", "test"))][-1]
    assert last["id"] == "arc/ARC-Challenge/test/15"
    assert last["question"] == "Question 15 of arc ARC-Challenge test?"

    assert json.loads(fresh(READ, json.dumps(SPLITS))) == expected
    # Two shards of each needed split, and nothing else.
    assert sum(path.endswith(".parquet") for _, path in hub.downloads) == 2 * len(FILES)
    hub.requests = 0
    assert json.loads(fresh(READ, json.dumps(SPLITS), HF_HUB_OFFLINE="1")) == expected
    assert hub.requests == 0


@pytest.mark.long
def test_a_users_hub_task_loads_and_is_mirrored_for_use_offline(hub, fresh, workspace, tmp_path):
    task = "{hub:allenai/ai2_arc,subset:ARC-Easy,splits:{train:train,test:validation}}"
    overrides = (f"+task.science={task}", "data.file=null", "pool.use=[large]", "routers=[largest]")
    hub.push("datasets/lab/quiz", {"test.csv": b"prompt,A,B,label\nWhich?,None,tin,A\n"})
    overrides += ("+task.quiz={hub:lab/quiz,domain:out}", "alpha=0.5")
    fresh(COMMAND, *workspace.arguments("mirror", "dir=copy", *overrides))
    hub.requests = 0
    offline = {"HF_HOME": str(tmp_path / "node"), "HF_HUB_OFFLINE": "1"}
    fresh(COMMAND, *workspace.arguments("run", "data.root=copy", "launch=x", *overrides), **offline)
    outcomes = pd.read_parquet(tmp_path / "outputs/x/outcomes.parquet").query("split == 'test'")
    assert outcomes.groupby("benchmark").size().to_dict() == {"quiz": 1, "science": 16}
    right = [f"({row.gold}) blue" in row.question for row in outcomes.itertuples()]
    assert (outcomes["gold"].iloc[0], right[1:]) == ("A", [True] * 16)
    assert "(A) None" in outcomes["question"].iloc[0] and hub.requests == 0


@pytest.mark.long
def test_a_compressed_hub_set_over_the_size_limit_is_refused_and_not_kept(hub, fresh, tmp_path):
    row = json.dumps({"question": "Why?", "answer": "x", "context": "red " * 1000})
    hub.push("datasets/lab/big", {"test.jsonl.gz": gzip.compress(f"{row}\n".encode() * 100)})
    script = """
from disrouter.errors import InputError
from disrouter.tasks import hub_splits
hub_splits.MOST_BYTES = 100_000
try:
    hub_splits.HubSplit("big", "lab/big", None, "test", None, "big.parquet").locate(None)
except InputError as error:
    print(error)
"""
    assert "lab/big (test) is over the limit" in fresh(script)
    assert not files_in(tmp_path / "home/datasets/disrouter")


def test_a_template_is_found_behind_a_proxy_that_drops_the_hubs_error_codes(hub, fresh):
    settings = json.dumps({"chat_template": "{{ enable_thinking }}"}).encode()
    hub.push("models/lab/tiny", {"config.json": b"{}", "tokenizer_config.json": settings})
    answer = hub.answer

    def proxied(*request):
        status, headers, body = answer(*request)
        return status, {} if status == 404 else headers, body

    hub.answer = proxied
    script = """
from disrouter.engines.identity import identify
from disrouter.engines.template import template_arguments
print(template_arguments(identify("lab/tiny"), {}))
"""
    assert fresh(script).strip() == "{'enable_thinking': False}"


@pytest.mark.long
def test_each_failure_is_told_as_what_it_is(hub, fresh, tmp_path):
    hub.push_benchmark("squad", lambda *_: pa.table({"question": ["Why?", "How?"]}))
    del hub.refs["datasets/ucinlp/drop", "main"]
    hub.push("datasets/Rowan/hellaswag", {"README.md": b"# H", "hellaswag.py": b"raise SystemExit"})
    mmlu = hub.commits["datasets/cais/mmlu", hub.refs["datasets/cais/mmlu", "main"]]
    hub.push("datasets/ehovy/race", mmlu)
    hub.push("datasets/cais/mmlu", mmlu | {"all/test-00000-of-00002.parquet": b"cut"})
    hub.push("models/lab/tiny", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    online = {
        ("squad", "validation"): "not as disrouter expects it (row 0, KeyError: 'context')",
        ("drop", "train"): "ucinlp/drop from the Hugging Face hub (the hub answered 401",
        ("hellaswag", "validation"): "not as disrouter expects it (Dataset scripts are no longer",
        ("race_high", "test"): "not as disrouter expects it (BuilderConfig 'high' not found",
        ("mmlu", "test"): "cais/mmlu (all, test) is not as disrouter expects it (Parquet",
        ("gsm8k", "dev"): "(it has no such split, only train, test)",
        ("lab/absent", None): "(the hub answered 401 RepoNotFound)",
        ("lab/tiny", "v9"): "(the hub answered 404 RevisionNotFound)",
        ("lab/tiny", None): "lab/tiny has no model.safetensors",
        ("./no/such/folder", None): "is not a folder",
    }
    cold = [("squad", "validation"), ("cosmosqa", "train"), ("lab/cold", None)]

    def check(reasons, script=READ, **environment):
        messages = json.loads(fresh(script, json.dumps(list(reasons)), **environment))
        for message, reason in zip(messages, reasons.values(), strict=True):
            assert reason in message
            assert "\n" not in message and len(message) < 450

    setup = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n"
    check(online, setup + "datasets.load_dataset('allenai/ai2_arc', 'ARC-Easy')" + READ)
    offline = dict.fromkeys(cold, "not in the cache, and HF_HUB_OFFLINE is set")
    check(offline | {("arc", "test"): "not in the cache"}, HF_HUB_OFFLINE="1")
    # What the user's own `load_dataset` had cached, ARC-Easy alone, did serve offline.
    assert "disrouter/arc/ARC-Easy/test.parquet" in files_in(tmp_path / "home/datasets")
    check({("lab/cold", None): "check HF_TOKEN"}, HF_TOKEN=f"{TOKEN}\vx")
    with dead_port() as port:
        check(
            dict.fromkeys(cold, "no answer from the hub"),
            HF_ENDPOINT=f"http://me:{TOKEN}@127.0.0.1:{port}",
        )


@pytest.mark.parametrize("error", [AttributeError("ours"), OSError(28, "No space left on device")])
def test_an_error_that_is_not_the_hubs_is_not_blamed_on_it(error, monkeypatch, tmp_path):
    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.load_dataset_builder", fail)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", fail)
    for call in (lambda: read_split("gsm8k", "test", None), lambda: identify("lab/tiny")):
        with pytest.raises(type(error)) as caught:
            call()
        assert caught.value is error


@pytest.mark.long
def test_a_run_works_offline_after_mirror(hub, fresh, workspace, models, tmp_path):
    def contents(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    sharded = tmp_path / "sharded"
    AutoModelForCausalLM.from_pretrained(models["large"]).save_pretrained(
        sharded, max_shard_size="200KB"
    )
    wanted = {name: contents(models[name]) for name in ("small", "large", "encoder")}
    del wanted["large"]["model.safetensors"]
    wanted["large"] |= contents(sharded)
    wanted["scorer"] = wanted["encoder"]
    assert "model.safetensors.index.json" in wanted["large"]
    spare = ["pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model", "m.py"]
    for name, files in wanted.items():
        hub.push(f"models/lab/{name}", files | dict.fromkeys(spare, b"spare"))
    hub.refs["models/lab/large", "v1"] = hub.refs["models/lab/large", "main"]
    hub.push("models/lab/large", {"config.json": b"{}"})
    folder = tmp_path / "my data, v2"
    overrides = [
        f"dir='{folder}'",
        "data.file=null",
        "benchmarks=[arc,cosmosqa,synthetic_numbers]",
        *(f"data.{split}_size=4" for split in ("train", "calibration", "eval")),
        "alpha=0.5",
        "routers=[routellm,forc]",
        "router.routellm.encoder=lab/encoder",
        "router.graphrouter.encoder=lab/unused",
        "scorer.model=lab/scorer",
        "pool.members.small.model=lab/small",
        "pool.members.large.model=lab/large",
        "+pool.members.large.revision=v1",
        "+pool.members.unused={model:lab/unused,cost:1}",
        "pool.use=[small,middle,large]",
    ]
    printed = fresh(COMMAND, *workspace.arguments("mirror", *overrides))
    assert files_in(folder) == {path for path in FILES if path.startswith(("arc", "cosmosqa"))}
    for path in files_in(folder):
        assert pq.read_table(folder / path).to_pylist() == rows(*FILES[path]).to_pylist()
    fetched = {pair for pair in hub.downloads if pair[0].startswith("models/")}
    assert fetched == {(f"models/lab/{name}", path) for name in wanted for path in wanted[name]}

    # A rerun keeps the pinned commit, needs nothing for a served member, and restores a lost file.
    hub.push("models/lab/small", {"config.json": b"{}"})
    hub.downloads.clear()
    (folder / "cosmosqa/train.parquet").unlink()
    written = {path: (folder / path).stat().st_mtime_ns for path in files_in(folder)}
    served = ["+pool.members.unused.server=http://127.0.0.1/v1", "pool.use=[small,unused]"]
    fresh(COMMAND, *workspace.arguments("mirror", *overrides[:-1], *served))
    assert not hub.downloads
    assert files_in(folder) == {*written, "cosmosqa/train.parquet"}
    assert written == {path: (folder / path).stat().st_mtime_ns for path in written}

    offline, cache, _, *arguments = shlex.split(printed.splitlines()[-1])
    environment = dict(word.split("=") for word in (offline, cache))
    hub.requests = 0
    fresh(COMMAND, *arguments, HF_HOME=str(tmp_path / "node"), **environment)
    assert hub.requests == 0
    (decisions,) = map(pd.read_parquet, tmp_path.glob("outputs/*/decisions.parquet"))
    assert decisions.groupby(["router", "benchmark"]).size().to_dict() == {
        (router, benchmark): 4
        for router in ("routellm", "forc")
        for benchmark in ("arc", "cosmosqa", "synthetic_numbers")
    }
    assert not any(TOKEN in log.read_text() for log in tmp_path.glob("outputs/*/*.log"))


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["mirror"], "disrouter mirror dir=DIR"),
        (["mirror", "dir=data", "benchmarks=[gsm9k]"], "'gsm9k' is unknown"),
        (["mirror", "dir=digits.csv/data"], "Cannot write to dir=digits.csv/data"),
        (["run", "dir=data"], "disrouter mirror"),
    ],
)
def test_mirror_refuses_bad_input_before_it_fetches(workspace, arguments, reason):
    with pytest.raises(SystemExit, match=reason):
        workspace.command(*arguments)
    assert not (workspace.root / "data").exists()


def test_mirror_copies_from_data_root_and_keeps_no_bad_file(workspace):
    source, target = workspace.root / "old/gsm8k", workspace.root / "new/gsm8k"
    source.mkdir(parents=True)
    pq.write_table(rows("gsm8k", "main", "test"), source / "test.parquet")
    (source / "train.parquet").write_bytes(b"cut short")
    arguments = workspace.arguments("mirror", "dir=new", "data.root=old", "benchmarks=[gsm8k]")
    with pytest.raises(SystemExit, match=r"old/gsm8k/train\.parquet cannot be read as Parquet"):
        workspace.command(*arguments)
    assert [path.name for path in target.iterdir()] == ["test.parquet"]
    assert (target / "test.parquet").read_bytes() == (source / "test.parquet").read_bytes()
