"""Classifies failed requests, and words the error for each kind.

A client's own error text can hold a signed URL, a key's id or a proxy's password. So only the HTTP status and the
service's error code are taken from it, and the rest is never shown.
"""

import contextlib
import re
from collections.abc import Iterator
from enum import Enum
from http import HTTPStatus

from obstore.exceptions import BaseError

from shardmend.findings.errors import ShardmendError, UnreadableError
from shardmend.storage.base import AccessDeniedError


class FailureCause(Enum):
    """A failure that has no HTTP status. The value is shown to the user."""

    UNTRUSTED = "its TLS certificate is not trusted"
    UNRESOLVED = "its name does not resolve"
    TIMED_OUT = "it timed out"
    NO_CONNECTION = "no connection could be made"
    NOT_UNDERSTOOD = "its response could not be parsed"
    DROPPED = "the connection was dropped"
    CUT_SHORT = "the response was truncated"
    NO_CREDENTIALS = "no usable credentials were found"
    EXPIRED_CREDENTIALS = "the credentials have expired and could not be renewed"
    INVALID_KEY = "a name in it has a control character, or an empty, `.` or `..` part"
    RANGE_IGNORED = "the service does not serve byte ranges of it, as happens with gzip transcoding"
    COMPRESSED = "it is stored compressed (Content-Encoding, such as gzip), so its byte ranges are not the file's"


_NETWORK_CAUSES = {
    "certificate": FailureCause.UNTRUSTED,
    "dns error|name or service|name resolution": FailureCause.UNRESOLVED,
    "timed out|timedout|timeout": FailureCause.TIMED_OUT,
    "refused|unreachable|could not connect": FailureCause.NO_CONNECTION,
    "xml|invalid .*response|not found in response|missing from response": FailureCause.NOT_UNDERSTOOD,
}
_TRANSIENT_CAUSES = (*_NETWORK_CAUSES.values(), FailureCause.DROPPED, FailureCause.CUT_SHORT)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_TRANSIENT_CODES = ("RequestTimeout", "InternalError", "SlowDown", "BadDigest", "IncompleteBody")
_NO_BUCKET_CODES = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName")
_INVALID_CREDENTIALS_CODE = re.compile(r"Token|Authentication|Signature|InvalidAccessKeyId")


class RequestError(Exception):
    """One attempt at a request failed, with an HTTP status and the service's error code, or with a `FailureCause`."""

    def __init__(self, reason: int | FailureCause, code: str = "", *, retry_after_seconds: float | None = None) -> None:
        super().__init__(reason)
        self.cause = reason if isinstance(reason, FailureCause) else None
        self.status = 0 if isinstance(reason, FailureCause) else int(reason)
        self.code = code if re.fullmatch(r"[A-Za-z]{0,48}", code) else ""
        self.retry_after_seconds = retry_after_seconds

    @property
    def is_transient(self) -> bool:
        """Return whether another attempt may succeed."""
        return self.cause in _TRANSIENT_CAUSES or self.status in _TRANSIENT_STATUSES or self.code in _TRANSIENT_CODES

    @property
    def is_not_found(self) -> bool:
        """Return whether the object is missing from a bucket that exists."""
        return self.status == HTTPStatus.NOT_FOUND and self.code not in _NO_BUCKET_CODES

    def __str__(self) -> str:
        return self.cause.value if self.cause else f"HTTP {self.status} {self.code}".rstrip()


class ServiceError(UnreadableError):
    """A failure that ends the command, even where an unreadable file would be skipped.

    An outage or an expired credential would otherwise make a checkpoint look incomplete.
    """


class OutageError(ServiceError):
    """The service failed for longer than the retries last, so asking again would only take as long."""


def error_code_in(body: str) -> str:
    """Return the error code in a service's XML answer, or an empty string."""
    match = re.search(r"<Code>(\w+)</Code>", body)
    return match[1] if match else ""


def network_failure(text: str) -> RequestError:
    """Classify a client's description of a request that got no answer."""
    words = re.sub(r"\S*/\S*", "", text)
    for pattern, cause in _NETWORK_CAUSES.items():
        if re.search(pattern, words, re.IGNORECASE):
            return RequestError(cause)
    return RequestError(FailureCause.DROPPED)


def _obstore_failure(error: Exception) -> RequestError:
    """Classify an error of obstore by its text, because its types do not tell these cases apart."""
    text = str(error)
    words = re.sub(r"\S*/\S*", "", text)
    match = re.search(r"status code: (\d{3})", text)
    status = int(match[1]) if match else 0
    if re.search(r"(?i)token ?request", words) or (not status and re.search(r"(?i)credential|azure ?cli", words)):
        return RequestError(status if status in _TRANSIENT_STATUSES else FailureCause.NO_CREDENTIALS)
    if status:
        return RequestError(status, error_code_in(text))
    if "redirect without LOCATION" in text:
        return RequestError(HTTPStatus.MOVED_PERMANENTLY)
    if re.search(r"(?i)non-partial|Content-Length header missing", words):
        return RequestError(FailureCause.RANGE_IGNORED)
    if re.search(r"InvalidPath|Could not parse path|EmptySegment|BadSegment", text):
        return RequestError(FailureCause.INVALID_KEY)
    if isinstance(error, FileNotFoundError):
        return RequestError(HTTPStatus.NOT_FOUND)
    return network_failure(text)


@contextlib.contextmanager
def obstore_failures() -> Iterator[None]:
    """Turn obstore's errors into `RequestError`."""
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        raise _obstore_failure(error) from None


def describe_failure(failure: RequestError, verb: str, url: str, root: str, credentials_advice: str) -> ShardmendError:
    """Return the error to show once a request is no longer retried."""
    lead = f"Cannot {verb} {url}"
    if failure.cause in (FailureCause.NO_CREDENTIALS, FailureCause.EXPIRED_CREDENTIALS):
        return ServiceError(f"{lead}: {failure}.", credentials_advice)
    if failure.cause in (FailureCause.RANGE_IGNORED, FailureCause.COMPRESSED):
        return ServiceError(f"{lead}: {failure}.", "Upload it again without compression, or download the folder first.")
    if failure.cause is FailureCause.INVALID_KEY:
        return UnreadableError(f"{lead}: {failure}.", "Rename that object.")
    if failure.code in _NO_BUCKET_CODES:
        return UnreadableError(f"{lead}: the bucket {root} does not exist.", "Check its name, and the endpoint.")
    if failure.code in ("InvalidObjectState", "BlobArchived"):
        return UnreadableError(f"{lead}: it is in archive storage.", "Restore it first.")
    if failure.code == "UserProjectMissing":
        return ServiceError(f"{lead}: the bucket is requester-pays.", "Set GOOGLE_CLOUD_QUOTA_PROJECT to your project.")
    if _INVALID_CREDENTIALS_CODE.search(failure.code):
        return ServiceError(f"{lead}: the credentials are wrong or expired ({failure}).", credentials_advice)
    if failure.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return AccessDeniedError(
            f"{lead}: the credentials are wrong or expired, or do not allow it ({failure}).", credentials_advice
        )
    if failure.retry_after_seconds is not None:
        return OutageError(f"{lead}: the service's rate limit is still exceeded ({failure}).", "Try again later.")
    if failure.is_transient:
        fix = "Check the endpoint and the network, and try again."
        return OutageError(f"{lead}: the service failed on every attempt ({failure}).", fix)
    return UnreadableError(f"{lead}: the service refused ({failure}).", "Check the path, the endpoint and the region.")
