"""Configuration and its errors."""

import os
import re
import subprocess
import sys

import pytest
from harness import compose, dead_port

from disrouter.cli import main
from disrouter.config import CONF_DIR
from disrouter.engines import hardware


def test_import_and_help_load_neither_torch_nor_mlflow():
    script = (
        "import contextlib, sys, disrouter.cli\n"
        "from disrouter import compute_metrics, extract_answer, is_correct\n"
        "for words in (['--help'], ['run', '--help']):\n"
        "    with contextlib.suppress(SystemExit): disrouter.cli.main(words)\n"
        "print(sorted({'torch', 'mlflow'} & set(sys.modules)))"
    )
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert "replay" in output
    assert output.endswith("[]\n")


@pytest.mark.parametrize(
    "path", [*CONF_DIR.glob("pool/*"), *CONF_DIR.glob("experiment/*")], ids=lambda p: p.stem
)
def test_every_preset_composes_into_a_pool_in_order_of_cost(path):
    costs = [
        member.cost for member in compose(f"{path.parent.name}={path.stem}").pool.chosen.values()
    ]
    assert len(costs) > 1
    assert costs == sorted(set(costs))


@pytest.mark.parametrize(
    ("words", "question", "context"),
    [
        (["alpha=2 and beta=3. What is their sum?"], "alpha=2 and beta=3. What is their sum?", ""),
        (["model=x, so what is x?", "context=It is 3."], "model=x, so what is x?", "It is 3."),
        (["--context", "run=5", "budget=5 and I spend 2"], "budget=5 and I spend 2", "run=5"),
        (["--", "context=a b"], "context=a b", ""),
    ],
)
def test_a_question_that_starts_like_an_option_is_a_question(monkeypatch, words, question, context):
    asked = []
    monkeypatch.setattr("disrouter.cli.live.ask", asked.append)
    main(["ask", "alpha=0.2", *words])
    assert (asked[0].question, asked[0].context, asked[0].alpha) == (question, context, 0.2)


def test_the_defaults_are_the_papers():
    settings = compose()
    assert [member.cost for member in settings.pool.chosen.values()] == [0.1, 0.2, 0.4, 0.7, 0.9]
    assert (settings.alpha, settings.utility, settings.prompt) == ([0.2, 0.5, 0.8], "paper", "cot")


def test_a_new_member_takes_its_place_by_cost_and_a_subset_keeps_its_costs():
    pool = compose(
        "pool=flan_t5", "+pool.members.mine={model:a/b,cost:0.2}", "pool.use=[large,mine,small]"
    ).pool
    assert pool.label == "flan_t5:small+mine+large"
    assert pool.chosen["large"].cost == 0.9
    assert compose("alpha=0.30000000000000004").alpha == [0.3]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("alhpa=0.5", "alhpa is not a setting"),
        ("+data.size=5", "data.size is not a setting"),
        ("alpha=1.5", "alpha=1.5: Input should be less than or equal to 1"),
        ("alpha=0.2,0.5", "Add -m"),
        ("-m alpha=0.2,1.5", "alpha=1.5"),
        ("data.eval_size=0", "data.eval_size=0"),
        ("utility=best", "'paper' or 'blend'"),
        ("pool=gpt", "Choose from"),
        ("pool.use=[huge]", "pool.use names 'huge'; choose from"),
        ("+pool.members.free={model:a/b}", "pool.members.free.cost is missing"),
        ("routers=[psychic]", "routers names 'psychic'"),
        ("router.automix.bins=0", "router.automix.bins=0"),
        ("+router.mine._target_=no.Such routers=[mine]", "Cannot build router.mine"),
        ("benchmarks=[gsm9k]", "'gsm9k' is unknown"),
        (
            "+agent.mine._target_=pathlib.Path routers=[disrouter_mine]",
            "subclass of disrouter.agents.Agent",
        ),
        ("+agent.base._target_=a.B", "'base' has a meaning of its own"),
        ("+task.mine.kind=span", "task.mine has no rows"),
        ("+task.gsm8k.file=q.csv", "task.gsm8k is built in"),
        ("+task.digits.grader=no.such", "Cannot use the grader no.such"),
        ("+pool.members.large.chat_template_kwargs.thinks=true", "does not read 'thinks'"),
        ("+pool.members.a={model:b,cost:0.1,cost:0.2}", "names 'cost' twice"),
        ("data.file=données(1).csv", "needs quotes"),
        ("model=a/b", "Use `disrouter train`"),
        ("+pool.members.small.adapter=nowhere", "not an adapter made by"),
        ("tracking.uri=./mlruns", "Write sqlite:///"),
        ("tracking.uri=postgresql://me:hunter2@127.0.0.1/db", "holds a credential"),
    ],
)
def test_a_wrong_setting_fails_before_a_model_loads(workspace, capsys, overrides, message):
    with pytest.raises(SystemExit, match=re.escape(message)) as stopped:
        workspace.run(*overrides.split())
    printed = "".join(capsys.readouterr()) + str(stopped.value)
    assert "Loading" not in printed
    assert "hunter2" not in printed


def test_a_pool_that_cannot_fit_is_refused_without_the_network(workspace, monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda device: 16e9)
    with pytest.raises(SystemExit, match=r"q14b needs about 61 GB.*Use experiment=cpu"):
        workspace.command("run", "engine.device=cpu")


def test_a_file_that_a_packaged_one_would_shadow_is_refused(workspace):
    (workspace.root / "conf/pool/flan_t5.yaml").write_text("name: mine")
    with pytest.raises(SystemExit, match="Rename it"):
        workspace.run()


@pytest.mark.long
def test_an_unreachable_tracking_server_is_named_without_its_password(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with dead_port() as port:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
        with pytest.raises(SystemExit, match=r"Cannot use MLflow.*Start the server") as stopped:
            workspace.run("routers=[smallest]")
    assert "hunter2" not in str(stopped.value)


def test_a_cluster_without_its_extra_names_the_extra(workspace):
    # An empty package hides any launcher that is installed.
    script = (
        "import sys, types\n"
        "sys.modules['hydra_plugins'] = types.ModuleType('hydra_plugins')\n"
        "sys.modules['hydra_plugins'].__path__ = []\n"
        "from disrouter.cli import main\n"
        "main(['run', '-m', 'cluster=slurm'])"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=workspace.root, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "needs an extra: pip install '.[submitit]'" in result.stderr


@pytest.mark.long
def test_mlflows_telemetry_is_off_by_default(tmp_path):
    script = (
        "from disrouter import api, pipeline\n"
        "from disrouter.tracking.connection import Connection\n"
        "import sys; assert 'mlflow' not in sys.modules\n"
        f"Connection('sqlite:///{tmp_path}/mlflow.db')\n"
        "from mlflow.environment_variables import MLFLOW_DISABLE_TELEMETRY\n"
        "from mlflow.telemetry import get_telemetry_client\n"
        "print(MLFLOW_DISABLE_TELEMETRY.get(), get_telemetry_client())"
    )
    plain = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    said = subprocess.run([sys.executable, "-c", script], env=plain, capture_output=True, text=True)
    assert said.stdout == "True None\n", said.stderr
