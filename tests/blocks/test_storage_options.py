"""`storage_options` win over the environment, and reach the server."""

import json
import os
import pickle
import threading

import pytest

from ooc.blocks.io.remote import Remote
from tests.support import web_service
from tests.support.web_service import s3_error, serving

site, pauses = web_service.site, web_service.pauses
KEYS = {"key": "mine", "secret": "dummy"}


@pytest.fixture
def other(site, monkeypatch):
    """The server that the environment names, which no request may reach."""
    (site.folder / "b/x").write_bytes(b"data")
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")):
            monkeypatch.delenv(name)
    with serving(site.folder) as server:
        yield server
    assert server.requests == []


def sent(site, scheme, options):
    """The headers of a request that was answered with the object."""
    before = dict(os.environ)
    assert Remote(f"{scheme}://b/x", options).get(0, 9) == b"data"
    assert dict(os.environ) == before
    return site.requests[-1][1]


@pytest.mark.parametrize("spelling", ["endpoint_url", "endpoint", "AWS_ENDPOINT", "aws_endpoint_url_s3"])
def test_s3_arguments_beat_the_environment(spelling, site, other, monkeypatch):
    for name, value in {
        **dict.fromkeys(["ENDPOINT_URL_S3", "ENDPOINT_URL", "ENDPOINT"], other.url),
        **dict.fromkeys(["ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN", "TOKEN", "BUCKET"], "theirs"),
        **dict.fromkeys(["REGION", "DEFAULT_REGION"], "their-region"),
        **dict.fromkeys(["SKIP_SIGNATURE", "VIRTUAL_HOSTED_STYLE_REQUEST"], "true"),
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    where = {spelling: site.url}
    for region in ("region", "region_name", "aws_default_region"):
        headers = sent(site, "s3", KEYS | {"client_kwargs": where | {region: "my-region"}})
        assert "Credential=mine/" in headers["Authorization"] and "/my-region/" in headers["Authorization"]
        assert headers["X-Amz-Security-Token"] is None
    assert sent(site, "s3", KEYS | where | {"aws_token": "my token"})["X-Amz-Security-Token"] == "my token"
    assert "Credential=theirs/" in sent(site, "s3", where | {"anon": False})["Authorization"]
    role = {"role_arn": "mine", "web_identity_token_file": "token", "endpoint_url_sts": site.url}
    with pytest.raises(ValueError, match="AWS_ACCESS_KEY_ID"):
        sent(site, "s3", where | role)
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", "false")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert sent(site, "s3", where | {"anon": True})["Authorization"] is None


def test_the_environment_serves_where_there_is_no_argument_and_is_read_afresh(site, other, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", site.url)
    for turn in ("first", "second"):
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
            monkeypatch.setenv(f"AWS_{name}", turn)
        assert sent(site, "s3", None)["X-Amz-Security-Token"] == turn


def account(server):
    """A service account that needs no login, and shows that it was used by where its requests go."""
    fields = dict.fromkeys(["private_key", "private_key_id", "client_email"], "dummy")
    return fields | {"type": "service_account", "disable_oauth": True, "gcs_base_url": server.url}


@pytest.mark.parametrize(
    "variable", ["SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"]
)
def test_a_google_account_beats_the_environments(variable, site, other, monkeypatch, tmp_path):
    mine, theirs = tmp_path / "mine.json", tmp_path / "theirs.json"
    mine.write_text(json.dumps(account(site)))
    theirs.write_text(json.dumps(account(other)))
    monkeypatch.setenv(variable, theirs.read_text() if variable.endswith("KEY") else str(theirs))
    for options in ({"token": mine}, {"token": account(site)}, {"application_credentials": str(mine)}):
        sent(site, "gs", options)
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "theirs")
    with pytest.raises(ValueError, match="GOOGLE_BEARER_TOKEN"):
        sent(site, "gs", {"token": mine})


def test_google_arguments_beat_the_environment(site, other, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_BASE_URL", other.url)
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    for name in ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT"):
        monkeypatch.setenv(name, str(tmp_path / "absent.json"))
    where = {"endpoint_url": site.url}
    assert sent(site, "gs", where | {"token": "anon"})["Authorization"] is None
    assert sent(site, "gs", where | {"bearer_token": "mine"})["Authorization"] == "Bearer mine"


class Provider:
    def __init__(self):
        self.lock, self.calls = threading.Lock(), 0

    def __call__(self):
        self.calls += 1
        return {"access_key_id": "a", "secret_access_key": "b", "token": str(self.calls), "expires_at": None}


def test_a_provider_is_asked_again_when_its_token_has_expired(site, other, pauses):
    site.hook = lambda path: s3_error(400, "ExpiredToken") if len(site.requests) == 1 else None
    options = {"endpoint_url": site.url, "credential_provider": Provider()}
    assert sent(site, "s3", options)["X-Amz-Security-Token"] == "2"


def test_a_provider_goes_to_another_process_only_if_it_can(site, other):
    where = {"endpoint_url": site.url}
    remote = Remote("s3://b/x", where | {"credential_provider": lambda: Provider()()})
    assert pickle.loads(pickle.dumps(remote)).get() == b"data"
    with pytest.raises(TypeError, match=r"credential_provider.*this process only.*cluster"):
        pickle.dumps(Remote("s3://b/x", where | {"credential_provider": Provider()}))


def test_options_for_http(site, other, monkeypatch):
    client = {"user_agent": "me", "timeout": "1min 30s"}
    assert Remote(f"{site.url}/b/x", {"headers": {"X-Key": "k"}, "client_options": client}).get() == b"data"
    assert (site.requests[-1][1]["X-Key"], site.requests[-1][1]["User-Agent"]) == ("k", "me")
    site.hook = lambda path: (200, {}, path.encode())
    by_proxy = Remote(f"{other.url}/b/x", {"client_options": {"proxy_url": site.url}})
    assert by_proxy.get() == f"{other.url}/b/x".encode()
    for bad, named in [(KEYS, "key"), ({"retry_config": {"retry_timeout": 5}}, "retry_config")]:
        with pytest.raises(ValueError, match=named):
            Remote(site.url, bad)
