"""No secret is in the settings or in what Hydra saves, and no server gets another's key."""

import json
from pathlib import Path

import pytest
import yaml
from remote_model import settings

from disrouter import Cascade
from disrouter.cli import main
from disrouter.cli.overrides import checked
from disrouter.config import validate
from disrouter.errors import InputError

KEY, PLAIN = "sk-madeup0123456789abcdef", "hunter2"
URL, OTHER = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"


def validated(**changes):
    return validate(settings().model_dump() | changes)


def with_server(**fields):
    return {"server": {"url": URL} | fields}


def pool_of(**servers):
    members = {
        name: {"model": "m", "cost": 1, "server": server} for name, server in servers.items()
    }
    return {"name": "mine", "members": members}


@pytest.mark.parametrize(
    "changes",
    [
        with_server(key_env=KEY),
        with_server(key_env=PLAIN),
        with_server(key_env="MADEUP0123456789ABCDEF"),
        with_server(api_key=PLAIN),
        with_server(extra=PLAIN),
        with_server(extra={"access_token": PLAIN}),
        with_server(extra={"user": KEY}),
        with_server(extra={KEY: 1}),
        with_server(extra={"providers": [{"headers": {"X-Api-Key": PLAIN}}]}),
        with_server(extra={"credentials": {"user": PLAIN}}),
        with_server(extra={"note": "from the-environment-madeup"}),
        with_server(url=f"http://127.0.0.1:1/{KEY}/v1"),
        {"judge": {"chat_template_kwargs": {"clientSecret": PLAIN}}},
        {"engine": {"vllm": {"hf_token": PLAIN}}},
        {"router": {"mine": {"vendor_key": "madeup0123456789abcdef"}}},
        {"agent": {"mine": {"database": {"password": PLAIN}}}},
        {"tracking": {"uri": f"postgresql://me:{PLAIN}@127.0.0.1/db"}},
        {"tracking": {"uri": f"postgresql://127.0.0.1/db?user=me&password={PLAIN}"}},
    ],
)
def test_a_secret_is_refused_wherever_it_is_and_never_quoted(changes, monkeypatch):
    monkeypatch.setenv("VENDOR_API_KEY", "the-environment-madeup")
    with pytest.raises(InputError, match=r"reach the logs|extra: Input should be") as refused:
        validated(**changes)
    assert not any(part in str(refused.value).lower() for part in ("madeup", PLAIN))


def test_innocent_fields_are_kept(monkeypatch):
    monkeypatch.setenv("my_key", KEY)
    extra = {
        "max_tokens": 9,
        "stop_token_ids": [2],
        "eos_token": "<|im_end|>",
        "skip_special_tokens": False,
        "prompt_cache_key": "study2025abcdef0123456789",
        "answer_key": "gold",
        "hf_token": True,
        "api_key": None,
        "author": "someone/sk-bert-base-2024",
        "system": "Never give a password or an api_key: say so instead.",
    }
    pool = pool_of(auth={"url": URL, "extra": extra, "key_env": "my_key"})
    assert validated(pool=pool).pool.members["auth"].server.extra == extra
    assert validated(**with_server(key_env="VENDOR_2_API_KEY")).server.key_env == "VENDOR_2_API_KEY"


@pytest.mark.parametrize(
    "override",
    [
        f"+server.extra.api_key=a,{PLAIN}",
        f"+server={{url:'{URL}',key_env:'{PLAIN}'}}",
        f"+server={{url:x,api_key:{PLAIN}",
        f"+hydra.job.env_set.DISROUTER_SERVER_KEY={PLAIN}",
    ],
)
def test_an_override_is_refused_before_hydra_can_quote_it(override):
    with pytest.raises(InputError) as refused:
        checked(override)
    assert PLAIN not in str(refused.value)


@pytest.mark.parametrize(
    ("words", "preset"),
    [
        ("experiment=mine", {"judge": with_server(keyy=PLAIN)}),
        ("experiment=mine", {"hydra": {"job": {"env_set": {"HF_TOKEN": PLAIN}}}}),
        ("-m experiment=demo,mine", {"judge": with_server(extra={"access_token": PLAIN})}),
        ("-m experiment=demo,mine", {"hydra": {"job": {"env_set": {"HF_TOKEN": PLAIN}}}}),
    ],
)
@pytest.mark.long
def test_what_a_file_holds_is_refused_before_anything_is_written(
    tmp_path, monkeypatch, capsys, words, preset
):
    path = tmp_path / "conf/experiment/mine.yaml"
    path.parent.mkdir(parents=True)
    path.write_text("# @package _global_\n" + yaml.safe_dump(preset))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"keyy is not a setting|a credential") as stopped:
        main(["plan", "--config-dir", "conf", *words.split()])
    assert PLAIN not in "".join(capsys.readouterr()) + str(stopped.value)
    assert [entry.name for entry in tmp_path.iterdir()] == ["conf"]


@pytest.mark.parametrize(
    "changes",
    [
        {"pool": pool_of(a=URL, b=OTHER)},
        {"pool": pool_of(a=URL), "judge": {"model": "m", "server": OTHER}},
        {"server": URL, "judge": {"model": "m", "server": OTHER}},
    ],
)
def test_the_default_key_goes_to_one_host_only(changes, monkeypatch):
    monkeypatch.delenv("DISROUTER_SERVER_KEY", raising=False)
    validated(**changes)
    monkeypatch.setenv("DISROUTER_SERVER_KEY", KEY)
    with pytest.raises(InputError, match=r"at 127.0.0.1:\d and .* one would get another's key"):
        validated(**changes)
    validated(pool=pool_of(a=URL, b=f"{URL}/b", c={"url": OTHER, "key_env": "OTHER_KEY"}))


@pytest.mark.long
def test_the_default_key_is_not_swept_over_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("DISROUTER_SERVER_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="one would get another's key"):
        main(["train", "-m", "model=m", f"server={URL},{OTHER}"])


@pytest.mark.parametrize("last", ["member", "successor"])
def test_a_live_cascade_does_not_share_the_default_key(tmp_path, monkeypatch, last):
    stored = json.loads((Path(__file__).parent / "formats/v4/job/cascade.json").read_bytes())
    first, second = stored["members"]
    stored["adapters"], stored["revisions"] = {first: {}, second: {}}, {first: "", second: ""}
    stored["members"][first] |= {"model": "m", "server": {"url": URL}}
    stored["members"][second] |= {"model": "m", "server": OTHER if last == "member" else URL}
    (tmp_path / "cascade.json").write_text(json.dumps(stored))
    where = {"member": first, "successor": OTHER} if last == "successor" else {}
    monkeypatch.delenv("DISROUTER_SERVER_KEY", raising=False)
    Cascade.from_folder(tmp_path, **where)
    monkeypatch.setenv("DISROUTER_SERVER_KEY", KEY)
    with pytest.raises(InputError, match="one would get another's key"):
        Cascade.from_folder(tmp_path, **where)


@pytest.mark.parametrize("address", ["postgresql://me@localhost/db", "ssh://git@host/repo"])
def test_an_address_with_only_a_user_name_is_no_secret(address):
    assert settings(f"tracking.uri='{address}'").tracking.uri == address
