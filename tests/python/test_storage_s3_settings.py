"""Where a bucket's address and credentials come from."""

import json
import re

import pytest

from harness import eventually, raises
from s3_servers import KEYS, Reply, error

CREDENTIALS = """# A comment
[default]
aws_access_key_id = DEFAULT
aws_secret_access_key = secret
[ work ]
AWS_ACCESS_KEY_ID=WORK
aws_secret_access_key : secret
aws_session_token = abc+/==
"""
CONFIG = """[profile work]
s3 =
  region = nested
region = eu-west-1
[profile assumed]
role_arn = arn:aws:iam::0:role/x
"""


@pytest.fixture
def agent(new_node, mock_s3, monkeypatch, tmp_path):
    (tmp_path / ".aws").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_CONFIG_FILE")
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock_s3.url)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"{mock_s3.url}/imds/")
    return new_node("keeper").agent


def signer(bucket, mock_s3):
    bucket.remove(["kv"])
    headers = mock_s3.requests[-1].headers
    key, region = re.search(r"Credential=(.*?)/\d+/(.*?)/", headers["authorization"]).groups()
    return key, region, headers.get("x-amz-security-token")


@pytest.mark.parametrize(("encoding", "newline"), [("ascii", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_options_beat_variables_which_beat_files(agent, mock_s3, monkeypatch, tmp_path, encoding, newline):
    for name, text in (("credentials", CREDENTIALS), ("config", CONFIG)):
        (tmp_path / ".aws" / name).write_text(text, encoding, newline=newline)
    signed = lambda **options: signer(agent.open_bucket("bucket", **options), mock_s3)  # noqa: E731
    assert signed() == ("DEFAULT", "us-east-1", None)
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert signed() == ("WORK", "eu-west-1", "abc+/==")
    for name, value in {"ACCESS_KEY_ID": "SET\n", "SECRET_ACCESS_KEY": "s", "DEFAULT_REGION": "ap-east-1"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert signed() == ("SET", "ap-east-1", None)
    assert signed(profile="default")[0] == "DEFAULT"
    assert signed(**KEYS, region="auto", session_token="t") == ("tester", "auto", "t")
    with raises("INVALID_ARGUMENT", 'profile "typo" is in neither'):
        signed(profile="typo")
    with raises("DENIED", "uses role_arn, which is not supported"):
        signed(profile="assumed")


def test_rotated_keys_are_picked_up(agent, mock_s3, tmp_path):
    (tmp_path / ".aws/credentials").write_text(CREDENTIALS)
    bucket = agent.open_bucket("bucket")
    assert signer(bucket, mock_s3)[0] == "DEFAULT"
    (tmp_path / ".aws/credentials").write_text(CREDENTIALS.replace("DEFAULT", "NEW"))
    mock_s3.fault = lambda request, _: (
        error(400, "ExpiredToken") if "DEFAULT" in request.headers["authorization"] else None
    )

    def signs_anew():
        try:
            return signer(bucket, mock_s3)[0] == "NEW"
        except Exception:
            return False

    eventually(signs_anew)


def serve_credentials(request, honest):
    keys = Reply(body=json.dumps({"AccessKeyId": "LENT", "SecretAccessKey": "s", "Token": "a/b"}).encode())
    if request.key == "/imds/latest/api/token":
        return Reply(body=b"proof")
    if request.key.startswith("/imds/"):
        assert request.headers["x-aws-ec2-metadata-token"] == "proof"
        return keys if request.key.endswith("/security-credentials/role") else Reply(body=b"role\n")
    if request.key == "/container":
        return keys if request.headers["authorization"] == "pod" else Reply(403)
    return None


def test_the_instance_metadata_service_is_asked_only_when_told(agent, mock_s3, monkeypatch):
    mock_s3.fault = serve_credentials
    with raises("DENIED", "no credentials: pass keys, set AWS_ACCESS_KEY_ID"):
        agent.open_bucket("bucket")
    assert mock_s3.requests == []
    assert signer(agent.open_bucket("bucket", instance_metadata=True), mock_s3) == ("LENT", "us-east-1", "a/b")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with raises("DENIED", "no credentials"):
        agent.open_bucket("bucket", instance_metadata=True)


def test_a_pods_identity_is_used(agent, mock_s3, monkeypatch, tmp_path):
    mock_s3.fault = serve_credentials
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{mock_s3.url}/container")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", str(tmp_path / "token"))
    bucket = agent.open_bucket("bucket")
    (tmp_path / "token").write_text("wrong")
    with raises("DENIED", "no credentials came from .*HTTP 403"):
        bucket.remove(["kv"])
    (tmp_path / "token").write_text("pod\n")
    assert signer(bucket, mock_s3)[0] == "LENT"


@pytest.mark.parametrize(
    ("options", "host", "path"),
    [
        ({"endpoint": "HTTP://Localhost:{}/"}, "localhost", "kv"),
        ({"endpoint": "http://localhost:{}/below"}, "localhost", "/below/bucket/kv"),
        ({"endpoint": "http://localhost:{}", "virtual_hosted": True}, "bucket.localhost", "/kv"),
    ],
)
def test_spellings_of_an_endpoint(agent, mock_s3, options, host, path):
    options = {**options, "endpoint": options["endpoint"].format(mock_s3.server_port)}
    agent.open_bucket("bucket", **options, **KEYS).remove(["kv"])
    assert (mock_s3.requests[0].headers["host"], mock_s3.requests[0].key) == (f"{host}:{mock_s3.server_port}", path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": ""}, "not a bucket's name"),
        ({"name": "s3://bucket"}, "not a bucket's name"),
        ({"name": ".."}, "not a bucket's name"),
        ({"region": "us east"}, "not a region"),
        ({"endpoint": "file:///etc"}, "not an endpoint"),
        ({"endpoint": "http://user:hidden@127.0.0.1"}, "a URL with a user is not an endpoint"),
        ({"secret_key": ""}, "the secret key is missing"),
        ({"session_token": "a\r\nb: c"}, "holds a blank"),
    ],
)
def test_bad_options_are_named(agent, options, cause):
    with raises("INVALID_ARGUMENT|DENIED", cause):
        agent.open_bucket(**{"name": "bucket", **KEYS, **options})
