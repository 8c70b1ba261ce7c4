"""Make `storage_options` win over the `AWS_*` and `GOOGLE_*` environment variables.

obstore reads the environment first and then applies its arguments, one setting at a time, and no argument can
unset a setting. So a variable still wins if it fills another setting that ranks higher, as
AWS_ENDPOINT_URL_S3 does over `endpoint`. Each function here also gives a value to those other settings.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ooc.blocks.io.storage_options import StorageSettings, is_true

_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
}
# obstore's sources of S3 credentials. It takes the first of which the environment or the arguments give all.
_AWS_SOURCES = (
    ("access_key_id", "secret_access_key"),
    ("web_identity_token_file", "role_arn"),
    ("container_credentials_relative_uri",),
    ("container_credentials_full_uri", "container_authorization_token_file"),
    ("metadata_endpoint",),
)
_GOOGLE_FILES = ("SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")
_NO_ACCOUNT = {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}


def variables() -> tuple[tuple[str, str], ...]:
    """The variables that obstore may read."""
    prefixes = ("AWS_", "GOOGLE_", "SERVICE_ACCOUNT")
    return tuple(sorted((name, os.environ[name]) for name in os.environ if name.startswith(prefixes)))


def endpoint_of(scheme: str, settings: StorageSettings) -> str:
    """The service that requests go to; empty for Amazon's or Google's own."""
    given = settings.config.get("endpoint" if scheme == "s3" else "base_url")
    return str(given or next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), ""))


@contextmanager
def outranking(scheme: str, settings: StorageSettings) -> Iterator[StorageSettings]:
    """The settings to build a store from, within the `with` block."""
    if scheme == "s3":
        yield _for_s3(settings)
        return
    settings = _for_google(settings)
    if "service_account_key" not in settings.config or not any(name in os.environ for name in _GOOGLE_FILES):
        yield settings
        return
    # obstore refuses an account's file together with an account's text, so a file must replace a file.
    # Only this user can enter the folder.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "account.json")
        path.write_text(settings.config.pop("service_account_key"))
        yield replace(settings, config=settings.config | {"service_account": str(path)})


def _for_s3(settings: StorageSettings) -> StorageSettings:
    config, provider = dict(settings.config), settings.provider
    if "endpoint" in config:
        config["aws_endpoint_url_s3"] = config["endpoint"]
        # With either of these, the bucket's name would be left out of the path, or the endpoint ignored.
        config.setdefault("virtual_hosted_style_request", False)
        config.setdefault("s3_express", False)
    if "default_region" in config:
        config.setdefault("region", config["default_region"])
    chosen = next((source for source in _AWS_SOURCES if config.keys() & source), None)
    if chosen or provider:
        config.setdefault("skip_signature", False)
    if provider is None and (is_true(config.get("skip_signature")) or config.keys() >= set(_AWS_SOURCES[0])):
        # Beside a provider, obstore looks at no other credentials: neither at a session token that belongs
        # to other keys, nor at half a pair of keys, which would be an error even for public data.
        keys = {name: config.get(name, "") for name in _AWS_SOURCES[0]}
        provider = (keys | {"token": config.get("session_token"), "expires_at": None}).copy
    if provider is None and chosen:
        for source in _AWS_SOURCES[: _AWS_SOURCES.index(chosen)]:
            if all(f"AWS_{name.upper()}" in os.environ for name in source):
                raise _conflict(f"AWS_{source[0].upper()}", min(config.keys() & chosen))
    return replace(settings, config=config, provider=provider)


def _for_google(settings: StorageSettings) -> StorageSettings:
    config = dict(settings.config)
    accounts = config.keys() & {"service_account", "service_account_key", "application_credentials"}
    if accounts or settings.provider or "bearer_token" in config:
        config.setdefault("skip_signature", False)
    if settings.provider or "bearer_token" in config or is_true(config.get("skip_signature")):
        if not accounts:
            # obstore opens the environment's account even when it has no use for it, and fails if it cannot.
            config["service_account_key"] = json.dumps(_NO_ACCOUNT)
    elif accounts and "GOOGLE_BEARER_TOKEN" in os.environ:
        raise _conflict("GOOGLE_BEARER_TOKEN", min(accounts))
    elif accounts == {"application_credentials"}:
        for name in (*_GOOGLE_FILES, "GOOGLE_SERVICE_ACCOUNT_KEY"):
            if name in os.environ:
                if _read_account(config["application_credentials"]).get("type") != "service_account":
                    raise _conflict(name, "application_credentials")
                config["service_account"] = config["application_credentials"]
    if "service_account" in config and "GOOGLE_SERVICE_ACCOUNT_KEY" in os.environ:
        config["service_account_key"] = json.dumps(_read_account(config.pop("service_account")))
    return replace(settings, config=config)


def _read_account(path: str) -> dict[str, Any]:
    return json.loads(Path(path).read_bytes())


def _conflict(variable: str, option: str) -> ValueError:
    return ValueError(
        f"The environment variable {variable} would be used in place of {option!r} in storage_options. "
        "Unset it, or pass a credential_provider."
    )
