"""Connects to Google Cloud Storage. google-auth provides one token for obstore's reads and botocore's uploads."""

import json
import os
import threading
import warnings
from datetime import datetime, timezone
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

import google.auth
from google.auth import exceptions
from google.auth.credentials import with_scopes_if_required
from google.auth.transport.requests import Request
from google.oauth2 import service_account
from obstore.store import GCSStore

from shardmend.storage.remote.bucket import Bucket, MultipartClient
from shardmend.storage.remote.failures import FailureCause, RequestError, network_failure
from shardmend.storage.remote.multipart import S3MultipartClient, new_client, new_session
from shardmend.storage.remote.object_store import checked_endpoint, client_settings, first_variable, is_enabled
from shardmend.storage.remote.requests import timeout_seconds

if TYPE_CHECKING:
    from obstore.store import GCSCredential

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_WITHOUT_AWS_SETTINGS = {
    "profile": (None, None, None, None),
    "config_file": (None, None, os.devnull, None),
    "credentials_file": (None, None, os.devnull, None),
}
"""For a botocore session: the user's AWS profile has no bearing on Google."""


def _find_credentials() -> Any:
    """Return the service account that obstore's variables name, or else the application default credentials."""
    if path := first_variable("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"):
        return service_account.Credentials.from_service_account_file(path, scopes=[_SCOPE])
    if key := first_variable("GOOGLE_SERVICE_ACCOUNT_KEY"):
        return service_account.Credentials.from_service_account_info(json.loads(key), scopes=[_SCOPE])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without a quota project")  # Cloud Storage needs none
        # Given scopes, this would also look up a project's id at another service, which we do not need.
        credentials, _ = google.auth.default()
    return with_scopes_if_required(credentials, [_SCOPE])


class Google(Bucket):
    """A bucket in Google Cloud Storage."""

    credentials_advice = (
        "Set GOOGLE_APPLICATION_CREDENTIALS, or GOOGLE_SKIP_SIGNATURE=true for a public bucket, or run: "
        "gcloud auth application-default login"
    )

    def __init__(self, root: str) -> None:
        endpoint = first_variable("GOOGLE_BASE_URL") or "https://storage.googleapis.com"
        self._endpoint = checked_endpoint(endpoint, "GOOGLE_BASE_URL")
        self._is_signed = not is_enabled("GOOGLE_SKIP_SIGNATURE")
        self._token = (first_variable("GOOGLE_BEARER_TOKEN") or "").strip()
        self._uses_google_auth = self._is_signed and not self._token
        self._credentials: Any = None
        self._rejected_token: str | None = None
        self._lock = threading.Lock()
        super().__init__(root)

    def _connect(self) -> None:
        self._refresh_credentials()
        if not (self._token.isascii() and self._token.isprintable()):  # it has to fit in a header
            raise RequestError(FailureCause.NO_CREDENTIALS)
        project = first_variable("GOOGLE_CLOUD_QUOTA_PROJECT") or getattr(self._credentials, "quota_project_id", None)
        self._billing_headers = {"x-goog-user-project": project} if project else {}
        self._client = GCSStore(
            self.name,
            base_url=self._endpoint,
            skip_signature=not self._is_signed,
            credential_provider=self._current_token,
            **client_settings(self._endpoint, default_headers=self._billing_headers),
        )

    def _current_token(self) -> "GCSCredential":
        """Return the token as one that expires at once, so that obstore keeps no copy of its own."""
        return {"token": self._token, "expires_at": datetime.now(timezone.utc)}

    def _refresh_credentials(self) -> None:
        if not self._uses_google_auth:
            return
        with self._lock:
            try:
                self._credentials = self._credentials or _find_credentials()
                if not self._credentials.valid or self._token == self._rejected_token:
                    self._credentials.refresh(partial(Request(), timeout=timeout_seconds()))
            except exceptions.TransportError as error:
                raise network_failure(str(error)) from None
            except exceptions.RefreshError as error:
                raise RequestError(
                    FailureCause.DROPPED if error.retryable else FailureCause.EXPIRED_CREDENTIALS
                ) from None
            except (exceptions.GoogleAuthError, AttributeError, KeyError, OSError, TypeError, ValueError):
                raise RequestError(FailureCause.NO_CREDENTIALS) from None  # a malformed key file raises any of these
            self._token = self._credentials.token
            self._rejected_token = None

    def _recover(self, failure: RequestError) -> bool:
        """Ask for a new token if the service rejects one that has not expired by this machine's clock."""
        if failure.status != HTTPStatus.UNAUTHORIZED or not self._uses_google_auth:
            return False
        self._rejected_token = self._token
        return True

    def _authorize(self, request: Any, **_: object) -> None:
        request.headers.update(self._billing_headers)
        if self._is_signed:
            request.headers["Authorization"] = f"Bearer {self._token}"

    def multipart_client(self) -> MultipartClient:
        session = new_session(_WITHOUT_AWS_SETTINGS)
        client = new_client(session, self._endpoint, "auto", signed=False, addressing_style="path")
        client.meta.events.register("before-send.s3", self._authorize)
        return S3MultipartClient(client, self.name, {})
