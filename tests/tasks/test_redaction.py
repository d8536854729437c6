import json
import pickle
import shlex
from dataclasses import dataclass
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from dask._task_spec import Task, TaskRef

from gpuflow.tasks import redact_argv, redact_inputs, redact_row, redact_text, secrets_in
from gpuflow.tasks.fingerprints import own_fingerprints


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:hunter2@db/x", "postgresql://db/x"),
        ("ftp://me:hun/ter2@example.org/x", "ftp://example.org/x"),
        ("GET https://example.org/a.nc?X-Amz-Signature=abc failed", "GET https://example.org/a.nc failed"),
        ("connect(user='me', password='hunter 2')", "connect(user='me', password=***)"),
        ('{"apiKey": "hunter2", "n": 3}', '{"apiKey": ***, "n": 3}'),
        ("AWS_SECRET_ACCESS_KEY=hunter2 run", "AWS_SECRET_ACCESS_KEY=*** run"),
        ("Authorization: Basic aHVudGVyMg==", "Authorization: ***"),
        ("tool --token hunter2 -n 3", "tool --token *** -n 3"),
        ("tool -password madeup", "tool -password ***"),
        ("Command '['tool', '--token', 'madeup']' failed", "Command '['tool', '--token', ***]' failed"),
        ("curl -s -u alice:madeup host", "curl -s -u alice:*** host"),
        ("mysql -h db -pmadeup -e x", "mysql -h db -p*** -e x"),
        ("bad ghp_" + "A1" * 18, "bad ***"),
    ],
)
def test_secrets_are_hidden(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=512 tokenizer=bpe author=me",
        "KeyError: key='x-12' is missing",
        "tcp://127.0.0.1:8786/a@b",
        "/data/sk-learn/results.csv",
        "mkdir -pv out; docker run -u 1000:1000 image; mysql -p db; ['mysql', '-p', 'db']",
        "a" * 200_000,
        "://" * 3000,
    ],
    ids=lambda text: text[:20],
)
def test_other_text_is_kept(text):
    assert redact_text(text) == text


def test_command_lines():
    given = ["x", "--password", "a b", "--api-key=k", "TOKEN=t", "--n", "3", "--auth", "--fast", "s3://a:b@c/d"]
    kept = ["x", "--password", "***", "--api-key=***", "TOKEN=***", "--n", "3", "--auth", "--fast", "s3://c/d"]
    assert redact_argv(given) == kept
    assert redact_argv(["curl", "-u", "alice:made up", "x"]) == ["curl", "-u", "alice:***", "x"]
    assert redact_argv(["mysql", "-pmadeup", "-p", "db"]) == ["mysql", "-p***", "-p", "db"]


def test_values_are_secret_by_their_names():
    named = {"token": "madeup-1", "n": "many", "storage_options": {"anon": "no", "client": [{"secret": "madeup-2"}]}}
    assert secrets_in(named.items()) == ("madeup-1", "madeup-2")


@dataclass(slots=True)
class Login:
    user: str
    password: str


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("apiKey", "made-up"),
        ("WANDB_KEY", "made-up"),
        ("password", b"made-up"),
        ("storage_options", {"key": "made-up"}),
        ("headers", {"Authorization": "Bearer made-up"}),
        ("headers", [("X-Api-Key", "made-up")]),
        ("auth", ("alice", "made-up")),
        ("credentials", {"database": "made-up"}),
        ("login", Login("alice", "made-up")),
        ("session", SimpleNamespace(_token="made-up")),
        ("argv", ["tool", "--token", "made-up"]),
        ("argv", ["sshpass", "-p", "made-up", "ssh"]),
        ("line", "tool --password='made-up' -n 3"),
        ("url", "postgres://alice:made%2Dup@db/x"),
    ],
)
def test_a_secret_is_found_wherever_it_is_named(name, value):
    assert "made-up" in secrets_in([(name, value)])


def test_keys_of_data_and_what_surrounds_a_secret_are_no_secrets():
    named = {
        "key": "temperature",
        "sort_key": "sample_000123",
        "s3_key": "a1b2c3d4e5f6/scene.tif",
        "signature": "(i),(i)->()",
        "pad_token": 50256,
        "low_pass": "butterworth",
        "PWD": "/home/alice",
        "password_file": "/run/password",
        "credentials": {"user": "alice", "region": "us-east-1"},
    }
    assert secrets_in(named.items()) == ()


@pytest.mark.parametrize("spell", [str, repr, json.dumps, quote, shlex.quote, lambda text: repr(text.encode())])
def test_a_secret_of_the_environment_is_hidden_however_it_is_spelt(monkeypatch, spell):
    monkeypatch.setenv("DB_PASSWORD", secret := "m4de'u\\p é\"zq")
    hidden = redact_text(f"refused:{spell(secret)}!")
    assert "***" in hidden and "m4de" not in hidden and "zq" not in hidden
    assert b"m4de" not in pickle.dumps(own_fingerprints())


@pytest.mark.parametrize("value", ["1", "a", "the", "true", "data", "anon", "1234", "...."])
def test_short_and_common_values_shred_nothing(monkeypatch, value):
    monkeypatch.setenv("API_TOKEN", value)
    row = {"key": "load-1-a", "kind": "data", "error": "the data of 12345 is not true.... anon"}
    assert redact_row(row, [value]) == row


def test_a_word_is_hidden_only_where_it_stands_alone_and_leaves_the_kind():
    row = {"kind": "fold-3a", "error": "unfolded: tool -pfold 'fold'", "status": "fold", "features": {"n": 1.0}}
    assert redact_row(row, ["fold"]) == {**row, "error": "unfolded: tool -p*** '***'"}


def test_a_secret_that_a_shortened_error_cuts_through_is_hidden():
    assert redact_row({"error": "refused: long0made0"}, ["long0made0up0value"]) == {"error": "refused: ***"}


def test_a_worker_hides_the_secrets_among_a_tasks_inputs():
    def connect(options, password, host): ...

    task = Task("connect", connect, TaskRef("a"), TaskRef("b"), TaskRef("c"))
    values = {"a": {"token": "from-a-task"}, "b": "was-scattered", "c": "db-host"}
    row = {
        "error": "db-host refused from-a-task, was-scattered",
        "input_files": [{"path": "http://host/from-a-task/x"}],
    }
    hidden = {"error": "db-host refused ***, ***", "input_files": [{"path": "http://host/***/x"}]}
    assert redact_inputs(row, task, values) == hidden
