import pytest

from gpuflow.tasks import redact_argv, redact_text, secrets_in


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


def test_values_are_secret_by_their_names():
    named = {"token": "madeup-1", "n": "many", "storage_options": {"anon": "no", "client": [{"secret": "madeup-2"}]}}
    assert secrets_in(named.items()) == ("madeup-1", "madeup-2")
