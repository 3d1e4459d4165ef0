"""Connects to Azure Blob Storage. A blob is uploaded in blocks, which are sent to a signed URL."""

import base64
import os
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from http import HTTPStatus
from http.client import HTTPException
from mmap import mmap
from typing import Any
from urllib.parse import quote, urlsplit

import obstore
from obstore.store import AzureStore

from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.remote.bucket import Bucket, MultipartClient, md5_of
from shardmend.storage.remote.failures import RequestError, error_code_in, network_failure
from shardmend.storage.remote.object_store import checked_endpoint, client_settings, first_variable, is_enabled
from shardmend.storage.remote.requests import timeout_seconds

_CONNECTION_STRING = "AZURE_STORAGE_CONNECTION_STRING"
_SIGNED_FOR = timedelta(hours=1)
_HEADERS = {"x-ms-version": "2021-08-06", "Content-Type": "application/octet-stream"}
_ERROR_BYTES = 4096


def _connection_string() -> dict[str, str]:
    """Return the fields of the connection string by their lower-case names, as Azure's SDKs ignore case."""
    fields = {}
    for field in os.environ.get(_CONNECTION_STRING, "").split(";"):
        name, _, value = field.partition("=")
        if value.strip():
            fields[name.strip().lower()] = value.strip()
    return fields


def _settings() -> dict[str, Any]:
    """Return obstore's settings. The connection string outranks the other variables, as in the Azure CLI."""
    fields = _connection_string()
    key = fields.get("accountkey")
    sas = fields.get("sharedaccesssignature")
    if not key and not sas:
        key = first_variable("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_KEY")
        sas = first_variable("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN")
    settings: dict[str, Any] = {}
    if key:
        settings = {"credential_type": "access_key", "account_key": key}
    elif sas:
        settings = {"credential_type": "sas_token", "sas_key": sas.strip().lstrip("?")}

    if fields.get("usedevelopmentstorage", "").lower() == "true" or is_enabled("AZURE_STORAGE_USE_EMULATOR"):
        emulator = first_variable("AZURITE_BLOB_STORAGE_URL") or "http://127.0.0.1:10000"
        return settings | {"use_emulator": True, "endpoint": f"{emulator.rstrip('/')}/devstoreaccount1"}
    return settings | _account_and_endpoint(fields)


def _account_and_endpoint(fields: Mapping[str, str]) -> dict[str, str]:
    """Return the account's name and its endpoint. Either may be derived from the other."""
    account = fields.get("accountname") or first_variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    endpoint = fields.get("blobendpoint") or first_variable(
        "AZURE_STORAGE_ENDPOINT", "AZURE_STORAGE_SERVICE_ENDPOINT", "AZURE_ENDPOINT"
    )
    if not endpoint:
        if not account and first_variable(_CONNECTION_STRING):
            fix = "Copy a connection string that allows the Blob service."
            raise UnreadableError(f"{_CONNECTION_STRING} has neither a BlobEndpoint nor an AccountName.", fix)
        if not account:
            raise UnreadableError("No Azure storage account is named.", Azure.credentials_advice)
        protocol = fields.get("defaultendpointsprotocol", "https")
        endpoint = f"{protocol}://{account}.blob.{fields.get('endpointsuffix', 'core.windows.net')}"
    endpoint = checked_endpoint(endpoint, "Azure's blob endpoint")
    url = urlsplit(endpoint)
    # The portal's connection string for a SAS has no AccountName. An emulator has the name in its path.
    account = account or url.path.strip("/") or url.netloc.partition(".")[0]
    return {"account_name": account, "endpoint": endpoint}


def _send(method: str, url: str, headers: Mapping[str, str], body: bytes | memoryview | None = None) -> None:
    """Send one request to a signed URL, and raise `RequestError` if it fails."""
    request = urllib.request.Request(url, body, {**_HEADERS, **headers}, method=method)
    try:
        try:
            urllib.request.build_opener().open(request, timeout=timeout_seconds()).close()
        except urllib.error.HTTPError as error:
            with error:
                raise RequestError(error.code, error_code_in(error.read(_ERROR_BYTES).decode("latin-1"))) from None
    except (OSError, HTTPException) as error:
        raise network_failure(str(error)) from None


class Azure(Bucket):
    """A container in Azure Blob Storage."""

    credentials_advice = (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT with one of AZURE_STORAGE_KEY, "
        "AZURE_STORAGE_SAS_TOKEN and AZURE_USE_AZURE_CLI=true."
    )
    _client: AzureStore

    def _connect(self) -> None:
        self._settings = _settings()
        self._client = AzureStore(self.name, **self._settings, **client_settings(self._settings["endpoint"]))

    def multipart_client(self) -> MultipartClient:
        if first_variable("AZURE_STORAGE_ENCRYPTION_KEY"):
            message = f"Cannot write to {self.root} with a customer-provided key (AZURE_STORAGE_ENCRYPTION_KEY)."
            raise ShardmendError(message, "Write to a local folder, and upload that.")
        return _BlockClient(self._client, self.name, self._sas_url)

    def _sas_url(self, key: str) -> str | None:
        """Return a blob's URL with the user's SAS, or None if they use other credentials."""
        if "sas_key" not in self._settings:
            return None
        return f"{self._settings['endpoint']}/{self.name}/{quote(key)}?{self._settings['sas_key']}"

    def _delete_object(self, key: str) -> None:
        """Delete a blob directly if there is a SAS, because not every SAS allows obstore's batch request."""
        if url := self._sas_url(key):
            _send("DELETE", url, {})
        else:
            super()._delete_object(key)


class _BlockClient(MultipartClient):
    max_parts = 50_000
    survives_deletion = False

    def __init__(self, client: AzureStore, container: str, sas_url: Callable[[str], str | None]) -> None:
        self._client = client
        self._container = container
        self._sas_url = sas_url
        self._urls: dict[str, tuple[float, str]] = {}

    def _url(self, key: str) -> str:
        """Return a signed URL for a blob: with the user's SAS, or with one that is made from their credentials."""
        if url := self._sas_url(key):
            return url
        if key not in self._urls or self._urls[key][0] < time.time():
            renewal = time.time() + _SIGNED_FOR.total_seconds() / 2
            self._urls[key] = renewal, obstore.sign(self._client, "PUT", key, _SIGNED_FOR)
        return self._urls[key][1]

    def begin(self, key: str) -> str:
        """Return a random id that separates these blocks from another attempt's. Azure needs no request for it."""
        return os.urandom(8).hex()

    def send(self, key: str, upload: str, number: int, data: mmap) -> str:
        block = base64.b64encode(f"{upload}-{number:07}".encode()).decode()
        url = f"{self._url(key)}&comp=block&blockid={quote(block, safe='')}"
        try:
            _send("PUT", url, {"Content-MD5": md5_of(data)}, memoryview(data))
        except RequestError as failure:
            # obstore 0.12 signs the escaped name, and the service checks the plain one.
            if failure.status == HTTPStatus.FORBIDDEN and key in self._urls and "%" in url.partition("?")[0]:
                raise ShardmendError(
                    f"Cannot write az://{self._container}/{key}: the service refused the signature for this name.",
                    "Choose a name of only letters, digits and `-_.=`, or set AZURE_STORAGE_SAS_TOKEN.",
                ) from None
            raise
        return block

    def complete(self, key: str, upload: str, etags: Sequence[str]) -> None:
        blocks = "".join(f"<Latest>{block}</Latest>" for block in etags)
        _send("PUT", f"{self._url(key)}&comp=blocklist", {}, f"<BlockList>{blocks}</BlockList>".encode())

    def abort(self, key: str, upload: str) -> None:
        """Do nothing. Azure has no such request, and drops blocks that are not committed within a week."""
