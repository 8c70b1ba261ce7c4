"""Read `storage_options`, in fsspec's spellings or obstore's, into one form."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

_CLIENT = {"allow_http": True, "timeout": "10m", "read_timeout": "60s"}
# Other names for a setting, after the prefix "aws_" or "google_" has been taken off.
_ALIASES = {
    "s3": {
        "key": "access_key_id",
        "username": "access_key_id",
        "secret": "secret_access_key",
        "password": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "endpoint_url_s3": "endpoint",
        "region_name": "region",
        "anon": "skip_signature",
        "requester_pays": "request_payer",
    },
    "gs": {"endpoint_url": "base_url", "anon": "skip_signature", "service_account_path": "service_account"},
}
# These tune fsspec's own caches and pools, which have no counterpart here.
_FSSPEC_ONLY = {"use_ssl", "config_kwargs", "skip_instance_cache", "use_listings_cache", "project"}


@dataclass
class StorageSettings:
    """obstore's arguments `config`, `client_options`, `retry_config` and `credential_provider`."""

    config: dict[str, Any]
    client: dict[str, Any]
    retry: Mapping[str, Any]
    provider: Callable[[], Any] | None

    def __getstate__(self) -> dict[str, Any]:
        try:
            return self.__dict__ | {"provider": cloudpickle.dumps(self.provider)}
        except Exception as error:
            raise TypeError(
                f"The credential_provider in storage_options, a {type(self.provider).__name__}, works in "
                f"this process only ({error}). For a cluster or another process, pass key= and secret=, give "
                "the workers credentials of their own, or pass a function that makes its session when called"
            ) from None

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, provider=cloudpickle.loads(state["provider"]))


def parse_storage_options(scheme: str, options: Mapping[str, Any]) -> StorageSettings:
    if not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    layers = (options.get("client_kwargs") or {}, options.get("config") or {}, options)
    given = {name: value for layer in layers for name, value in layer.items() if value is not None}
    client = _CLIENT | dict(given.pop("client_options", {}))
    retry, provider = given.pop("retry_config", {}), given.pop("credential_provider", None)
    config: dict[str, Any] = {}
    for spelling, value in given.items():
        name = spelling.lower().removeprefix("google_" if scheme == "gs" else "aws_")
        if name in _FSSPEC_ONLY or name in ("client_kwargs", "config"):
            continue
        if name == "headers":
            client["default_headers"] = dict(value)
        elif name == "verify" and isinstance(value, str | os.PathLike):
            client["root_certificate"] = Path(value).read_bytes()
        elif name == "verify":
            client["allow_invalid_certificates"] = value is False
        elif name == "allow_http":
            client[name] = value
        elif name == "token" and scheme == "gs":
            config |= _google_token(value)
        else:
            config[_ALIASES.get(scheme, {}).get(name, name)] = value
    return StorageSettings(config, client, retry, provider)


def is_true(value: object) -> bool:
    """As obstore reads a flag, which may be text."""
    return str(value).lower() in ("1", "true", "on", "yes", "y")


def _google_token(token: Any) -> dict[str, Any]:
    if isinstance(token, Mapping):
        return {"service_account_key": json.dumps(dict(token))}
    if token == "anon":
        return {"skip_signature": True}
    return {} if token in ("google_default", "cloud") else {"service_account": os.fspath(token)}
