"""Each cloud's address and credentials, from its usual variables and files. Every process finds its own."""

import base64
import contextlib
import datetime
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from tilepipe.errors import AccessError, first_line, redacted
from tilepipe.storage.buckets import Bucket

_ANONYMOUS = "--anonymous is for a public bucket"
# botocore renews credentials a quarter of an hour before they lapse, and obstore asks five minutes early.
_CREDENTIALS_KEPT = datetime.timedelta(minutes=10)
_AZURE_KEYS = {
    "account_name": ("AccountName", "AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("AccountKey", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_KEY"),
    "sas_key": ("SharedAccessSignature", "AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN"),
    "endpoint": ("BlobEndpoint", "AZURE_STORAGE_ENDPOINT"),
}


class Service(NamedTuple):
    bucket: Bucket
    connect: Callable[..., Any]  # takes obstore's `client_options` and `retry_config`
    address: str  # for people: what says where requests go
    remedy: str  # for a request that is refused
    deleted_at_once: int = 1
    has_suffixes: bool = True

    def url_of(self, key: str) -> str:
        return f"{self.bucket}/{key}".removesuffix("/")


def service_of(bucket: Bucket) -> Service:
    return {"s3": _s3, "gs": _gcs, "az": _azure}.get(bucket.scheme, _web)(bucket)


def _s3(bucket: Bucket) -> Service:
    """botocore knows profiles, SSO and roles, and asks the metadata address only where that is allowed."""
    import botocore.session
    from botocore.exceptions import BotoCoreError, ClientError

    remedy = f"check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE; {_ANONYMOUS}"
    try:
        session = botocore.session.Session()
        profile = session.get_scoped_config()
        region = os.environ.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
        if bucket.signing == "if possible":
            session.get_component("credential_provider").remove("iam-role")
        credentials: Any = None if bucket.signing == "never" else session.get_credentials()
        keys = "".join(filter(None, credentials.get_frozen_credentials()[:3])) if credentials else ""
    except (BotoCoreError, ClientError) as error:
        raise AccessError(f"cannot get credentials for {bucket}: {first_line(error)}") from None
    if not (keys.isascii() and keys.isprintable() and re.fullmatch(r"[\w-]+", region, re.ASCII)):
        raise AccessError(f"the credentials or the region for {bucket} hold a stray character; {remedy}")
    if credentials is None and bucket.signing == "always":
        raise AccessError(f"there are no credentials for {bucket}; {remedy}")

    def provide() -> dict[str, Any]:
        now, until = credentials.get_frozen_credentials(), datetime.datetime.now(datetime.UTC) + _CREDENTIALS_KEPT
        keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key}
        return {**keys, "token": now.token, "expires_at": until}

    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    stated = (each.get("endpoint_url") for each in (services.get("s3") or {}, profile.get("s3") or {}, profile))
    endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or next(filter(None, stated), "")
    settings: dict[str, Any] = {"region": region, **({"endpoint": _address(endpoint)} if endpoint else {})}
    settings |= {"skip_signature": True} if credentials is None else {"credential_provider": provide}
    return Service(bucket, partial(S3Store, bucket.name, **settings), "AWS_ENDPOINT_URL", remedy, 1000)


def _gcs(bucket: Bucket) -> Service:
    remedy = f"check GOOGLE_APPLICATION_CREDENTIALS, or run 'gcloud auth application-default login'; {_ANONYMOUS}"
    has_keys = bool(
        _variable("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_KEY")
        or _variable("GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_BEARER_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN")
    )
    # obstore finds gcloud's login only through HOME, and would ask the metadata address in its place.
    folder = _variable("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")  # noqa: PTH111
    login = f"{folder}/application_default_credentials.json"
    settings: dict[str, Any] = {} if has_keys or not os.path.exists(login) else {"application_credentials": login}  # noqa: PTH110
    settings["skip_signature"] = _is_unsigned(bucket, has_keys or bool(settings), remedy)
    if token := _variable("GOOGLE_BEARER_TOKEN", "CLOUDSDK_AUTH_ACCESS_TOKEN"):
        settings["bearer_token"] = token
        _refuse_stray(bucket, token, remedy)
    if host := _variable("STORAGE_EMULATOR_HOST"):
        settings["base_url"] = _address(host if "://" in host else f"http://{host}")
    return Service(bucket, partial(GCSStore, bucket.name, **settings), "STORAGE_EMULATOR_HOST", remedy)


def _azure(bucket: Bucket) -> Service:
    remedy = f"check AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT and its key or token; {_ANONYMOUS}"
    stated = dict(each.partition("=")[::2] for each in _variable("AZURE_STORAGE_CONNECTION_STRING").split(";"))
    found = {key: stated.get(part) or _variable(*names) for key, (part, *names) in _AZURE_KEYS.items()}
    settings: dict[str, Any] = {key: value for key, value in found.items() if value}
    if named := re.match(r"https?://([a-z0-9]+)\.blob\.", found["endpoint"]):  # a SAS's string has no other name
        settings.setdefault("account_name", named[1])
    if not (account := settings.get("account_name")):
        raise AccessError(f"{bucket} needs its account; set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING")
    _refuse_stray(bucket, "".join([*settings.values(), _variable("AZURE_STORAGE_TOKEN")]), remedy)
    if suffix := stated.get("EndpointSuffix"):
        settings.setdefault("endpoint", f"https://{account}.blob.{suffix}")
    if "endpoint" in settings:
        _address(settings["endpoint"])
    has_keys = bool(found["account_key"] or found["sas_key"] or _has_azure_login())
    has_keys &= _variable("AZURE_CREDENTIAL_TYPE").lower() != "managed_identity"
    connect = partial(AzureStore, bucket.name, skip_signature=_is_unsigned(bucket, has_keys, remedy), **settings)
    return Service(bucket, connect, "the account and its endpoint", remedy, 256, has_suffixes=False)


def _has_azure_login() -> bool:
    """With only a part of one, obstore goes on to the metadata address."""
    principal = (
        _variable("AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID"),
        _variable("AZURE_TENANT_ID", "AZURE_STORAGE_TENANT_ID", "AZURE_AUTHORITY_ID", "AZURE_STORAGE_AUTHORITY_ID"),
        _variable("AZURE_CLIENT_SECRET", "AZURE_STORAGE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"),
    )
    uses_cli = _variable("AZURE_USE_AZURE_CLI").lower() in ("1", "true", "on", "yes", "y")
    keys = _variable("AZURE_STORAGE_TOKEN", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY")
    return all(principal) or uses_cli or bool(keys)


def _web(bucket: Bucket) -> Service:
    user, query = bucket.secrets

    def connect(client_options: Any, retry_config: Any) -> HTTPStore:
        if user:
            basic = base64.b64encode(unquote(user).encode()).decode()
            client_options = {**client_options, "default_headers": {"authorization": f"Basic {basic}"}}
        url = f"{bucket}/" + f"?{query}" * bool(query)
        with contextlib.suppress(ValueError):
            return HTTPStore(url, client_options=client_options, retry_config=retry_config)
        raise AccessError(f"{bucket} is no address of a server")

    return Service(bucket, connect, "the address", "give the URL with its signed query, if it needs one")


def _address(endpoint: str) -> str:
    """obstore panics at what is none."""
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./~-]*)?", endpoint, re.ASCII):
        raise AccessError(f"the endpoint {redacted(endpoint)!r} is no address such as https://host:9000")
    return endpoint


def _refuse_stray(bucket: Bucket, credentials: str, remedy: str) -> None:
    """obstore panics at what no header can carry, such as a line's end."""
    if not (credentials.isascii() and credentials.isprintable()):
        raise AccessError(f"the credentials for {bucket} hold a stray character; {remedy}")


def _is_unsigned(bucket: Bucket, has_keys: bool, remedy: str) -> bool:
    """With no keys, obstore would ask the metadata address whatever this variable says."""
    if bucket.signing == "always" and not has_keys and _variable("AWS_EC2_METADATA_DISABLED").lower() == "true":
        raise AccessError(f"there are no credentials for {bucket}; {remedy}")
    return bucket.signing == "never" or (bucket.signing == "if possible" and not has_keys)


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
