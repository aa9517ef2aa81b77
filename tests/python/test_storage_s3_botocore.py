"""The endpoints and credentials that only botocore finds, and the process that asks it."""

import hashlib
import json
import os
import re
import signal
import sys
import threading
import urllib.parse

import pytest

from harness import PATIENCE, eventually, raises
from s3_servers import KEYS, Reply, error, signer
from storing import whole

ROLE = "arn:aws:iam::000000000000:role/kv"
LATER = "2099-01-01T00:00:00Z"
OWN_STORE = "services = own\n[services own]\ns3 =\n  endpoint_url = https://store.example\n"


@pytest.fixture
def node(botocore, aws_home, new_node):
    return new_node("keeper")


def configure(aws_home, profile):
    (aws_home / "config").write_text(f"[default]\n{profile}")


def made_keys(name):
    fields = {"AccessKeyId": name, "SecretAccessKey": "s", "SessionToken": "lent", "Expiration": LATER}
    return "<Credentials>" + "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items()) + "</Credentials>"


def serve_roles(request, honest):
    """STS and IAM Identity Center. The access key tells who asked."""
    if request.key == "/federation/credentials":
        name = request.headers["x-amz-sso_bearer_token"] + request.query["role_name"]
        keys = {"accessKeyId": name, "secretAccessKey": "s", "sessionToken": "lent", "expiration": 4 * 10**12}
        return Reply(body=json.dumps({"roleCredentials": keys}).encode())
    if request.action != "post":
        return None
    form = dict(urllib.parse.parse_qsl(request.body.decode()))
    asker = form.get("WebIdentityToken") or re.search("Credential=(.*?)/", request.headers["authorization"])[1]
    if form["RoleArn"] != ROLE or asker == "stranger":
        return Reply(403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>")
    result = f"{form['Action']}Result"
    return Reply(body=f"<Response><{result}>{made_keys(f'{asker}-in-role')}</{result}></Response>".encode())


def test_a_web_identity_works_once_sts_accepts_it(node, mock_s3, monkeypatch, tmp_path):
    mock_s3.fault = serve_roles
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", ROLE)
    (tmp_path / "token").write_text("stranger")
    bucket = node.agent.open_bucket("bucket")
    with raises("DENIED", "AccessDenied.*AssumeRoleWithWebIdentity"):
        bucket.remove(["kv"])
    (tmp_path / "token").write_text("service-account")
    assert signer(bucket, mock_s3) == ("service-account-in-role", "us-east-1", "lent")


def test_an_assumed_role(node, mock_s3, aws_home):
    mock_s3.fault = serve_roles
    base = "[profile base]\naws_access_key_id = base\naws_secret_access_key = s\n"
    configure(aws_home, f"role_arn = {ROLE}\nsource_profile = base\n{base}")
    assert signer(node.agent.open_bucket("bucket"), mock_s3) == ("base-in-role", "us-east-1", "lent")


def test_single_sign_on(node, mock_s3, aws_home):
    mock_s3.fault = serve_roles
    session = "[sso-session firm]\nsso_region = us-east-1\nsso_start_url = https://firm.example/start\n"
    configure(aws_home, f"sso_session = firm\nsso_account_id = 000000000000\nsso_role_name = -reader\n{session}")
    (cache := aws_home / "sso/cache").mkdir(parents=True)
    token = {"accessToken": "login", "expiresAt": LATER}
    (cache / f"{hashlib.sha1(b'firm').hexdigest()}.json").write_text(json.dumps(token))
    assert signer(node.agent.open_bucket("bucket"), mock_s3) == ("login-reader", "us-east-1", "lent")


def test_a_credential_process(node, mock_s3, aws_home):
    (aws_home / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": "printed", "SecretAccessKey": "s"}))
    configure(aws_home, f"credential_process = cat {aws_home}/keys\n")
    assert signer(node.agent.open_bucket("bucket"), mock_s3)[0] == "printed"


@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        (f"role_arn = {ROLE}\ncredential_source = Ec2InstanceMetadata\ndefaults_mode = auto\n", "instance_metadata"),
        (f"role_arn = {ROLE}\nsource_profile = default\nmfa_serial = phone\n", "mfa_serial, which is not supported"),
    ],
    ids=["instance", "second factor"],
)
def test_a_role_that_cannot_be_had_is_refused_without_asking_anyone(node, mock_s3, aws_home, profile, cause):
    configure(aws_home, profile)
    with raises("DENIED", cause):
        node.agent.open_bucket("bucket")
    assert mock_s3.requests == []


@pytest.mark.parametrize(
    ("profile", "bucket", "host", "needs"),
    [
        ("", "kv", "kv.s3.us-east-1.amazonaws.com", None),
        ("region = cn-north-1\n", "k.v", "s3.cn-north-1.amazonaws.com.cn", None),
        ("s3 =\n  addressing_style = path\n", "cache", "s3.us-east-1.amazonaws.com", None),
        (OWN_STORE, "cache", "store.example", "services"),
        ("use_fips_endpoint = true\n", "cache", "cache.s3-fips.us-east-1.amazonaws.com", "use_fips_endpoint"),
        ("use_dualstack_endpoint = true\n", "cache", "cache.s3.dualstack.us-east-1.amazonaws.com", "use_dualstack"),
        ("s3 =\n  use_accelerate_endpoint = true\n", "cache", "cache.s3-accelerate.amazonaws.com", "use_accelerate"),
    ],
    ids=["plain", "dotted", "path style", "services", "fips", "dual stack", "accelerated"],
)
def test_which_host_is_asked(node, new_node, mock_s3, aws_home, monkeypatch, profile, bucket, host, needs):
    """The mock is the proxy, and refuses."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    mock_s3.fault = lambda request, honest: Reply(403)
    configure(aws_home, f"max_attempts = 1\n{profile}")

    def hosts_asked_by(agent):
        mock_s3.requests.clear()
        opened = agent.open_bucket(bucket, **KEYS)
        with raises("UNAVAILABLE|DENIED"):
            opened.remove(["kv"])
        return [request.key for request in mock_s3.requests]

    assert hosts_asked_by(node.agent) == [f"{host}:443"]
    without = new_node("without", botocore_python="none").agent
    if needs is None:
        assert hosts_asked_by(without) == [f"{host}:443"]
    else:
        with raises("INVALID_ARGUMENT", f"{needs}.* needs botocore; set TENSORFERRY_BOTOCORE_PYTHON"):
            hosts_asked_by(without)


@pytest.mark.parametrize("setting", ["role_arn", "credential_process", "sso_session"])
def test_without_botocore_its_kinds_of_credentials_are_refused_by_name(new_node, aws_home, setting):
    configure(aws_home, f"{setting} = x\naws_access_key_id = other\naws_secret_access_key = s\n")
    with raises("DENIED", f'{setting} in the AWS profile "default" needs botocore'):
        new_node("without").agent.open_bucket("bucket")


def test_a_directory_bucket_signs_with_the_keys_of_its_session(node, mock_s3):
    session = Reply(body=f"<CreateSessionResult>{made_keys('session')}</CreateSessionResult>".encode())
    mock_s3.fault = lambda request, honest: session if request.action == "session" else None
    bucket = node.agent.open_bucket("kv--use1-az4--x-s3", **KEYS)
    assert mock_s3.requests == []
    whole(node.agent, "write", node.add("dram", 10, seed=1), bucket.register_object("kv")).wait(PATIENCE)
    made, put = (request.headers for request in mock_s3.requests)
    assert re.search(r"Credential=tester/\d+/us-east-1/s3express/", made["authorization"])
    assert re.search(r"Credential=session/\d+/us-east-1/s3express/.*s3session-token", put["authorization"])
    assert (put["x-amz-s3session-token"], put.get("x-amz-security-token")) == ("lent", None)

    mock_s3.fault = lambda request, honest: error(404, "NoSuchBucket")
    with raises("NOT_FOUND", "NoSuchBucket"):
        node.agent.open_bucket("no--use1-az4--x-s3", **KEYS).query(["kv"])


def test_settings_without_effect_are_named(node, mock_s3, aws_home, capfd):
    configure(aws_home, "use_fips_endpoint = true\nsignature_version = s3\ns3 =\n  payload_signing_enabled = true\n")
    assert signer(node.agent.open_bucket("bucket", **KEYS), mock_s3)[0] == "tester"
    warned = capfd.readouterr().err
    assert all(name in warned for name in ("use_fips_endpoint", "signature_version", "s3.payload_signing_enabled"))


def test_a_python_that_lacks_botocore(new_node, mock_s3, tmp_path, monkeypatch, botocore, capfd):
    with raises("NO_PATH", "cannot start .*no-python.*No such file"):
        new_node("missing", botocore_python=tmp_path / "no-python").agent.open_bucket("bucket", **mock_s3.options)
    (tmp_path / "botocore.py").write_text("raise ImportError('not here')")
    monkeypatch.chdir(tmp_path)
    named = new_node("named", botocore_python=sys.executable).agent
    named.open_bucket("bucket", **mock_s3.options)  # The working directory is not searched.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with raises("NO_PATH", "cannot run botocore 1.36 or later: .*not here"):
        named.open_bucket("bucket", **mock_s3.options)
    assert signer(new_node("by default").agent.open_bucket("bucket", **mock_s3.options), mock_s3)[0] == "tester"
    assert "S3 goes without botocore" in capfd.readouterr().err


def test_ctrl_c_ends_the_wait_and_all_processes(cleanup, node, aws_home):
    # A shell starts a background job with SIGINT ignored.
    cleanup.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    pid_file = aws_home / "pid"
    configure(aws_home, f"credential_process = sh -c 'echo $$ >{pid_file}; exec sleep 600'\n")

    def interrupt():
        eventually(lambda: pid_file.exists() and pid_file.read_text())
        os.kill(os.getpid(), signal.SIGINT)

    (interrupter := threading.Thread(target=interrupt)).start()  # It also shows that the GIL is free.
    with pytest.raises(KeyboardInterrupt):
        node.agent.open_bucket("bucket")
    interrupter.join()
    command_line = f"/proc/{int(pid_file.read_text())}/exe"
    eventually(lambda: not os.path.exists(command_line))
