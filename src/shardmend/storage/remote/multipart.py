"""Makes multipart uploads through botocore, to S3 and to Google Cloud Storage, which has the same API."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from mmap import mmap
from typing import Any

import botocore.loaders
import botocore.session
from botocore import UNSIGNED, exceptions, parsers
from botocore.config import Config

from shardmend.findings.errors import UnreadableError
from shardmend.storage.remote.bucket import MultipartClient, md5_of
from shardmend.storage.remote.failures import FailureCause, RequestError, network_failure
from shardmend.storage.remote.requests import MAX_CONCURRENT_REQUESTS, timeout_seconds

_CHECK_SETTINGS = "Check the AWS_ variables, and the profile in ~/.aws/config."
_loader = cache(botocore.loaders.create_loader)


def new_session(variables: Mapping[str, object] | None = None) -> Any:
    """Create a session, which reads the settings afresh. The API's description is slow to parse, so it is shared."""
    session = botocore.session.Session(variables)
    session.register_component("data_loader", _loader())
    return session


def new_client(session: Any, endpoint: str | None, region: str, *, signed: bool, addressing_style: str | None) -> Any:
    """Create an S3 client. Without an endpoint or an addressing style, it uses those of the session's settings."""
    s3_options: dict[str, object] = {"payload_signing_enabled": False}
    if addressing_style:
        s3_options["addressing_style"] = addressing_style
    config = Config(
        signature_version="s3v4" if signed else UNSIGNED,
        s3=s3_options,
        retries={"total_max_attempts": 1},
        connect_timeout=timeout_seconds(),
        read_timeout=timeout_seconds(),
        max_pool_connections=MAX_CONCURRENT_REQUESTS,
    )
    # Content-MD5, which is signed, guards the bytes. Many S3-compatible stores know no other checksum.
    # This is set on the session because older releases reject it in a Config.
    session.set_config_variable("request_checksum_calculation", "when_required")
    try:
        return session.create_client("s3", region_name=region, endpoint_url=endpoint, config=config)
    except exceptions.BotoCoreError as error:
        raise UnreadableError(f"The AWS settings are not valid ({type(error).__name__}).", _CHECK_SETTINGS) from None


@contextlib.contextmanager
def botocore_failures() -> Iterator[None]:
    """Turn botocore's errors into ours, without their text."""
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        raise RequestError(status, error.response.get("Error", {}).get("Code") or "") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, parsers.ResponseParserError) as error:
        raise network_failure(f"{type(error).__name__} {error}") from None
    except exceptions.ProfileNotFound as error:
        raise UnreadableError(f"The AWS profile {error.kwargs['profile']} does not exist.", _CHECK_SETTINGS) from None
    except exceptions.ConfigParseError as error:
        raise UnreadableError(f"{error.kwargs['path']} cannot be parsed as an AWS config file.") from None
    except (exceptions.ParamValidationError, exceptions.EndpointProviderError) as error:
        message = f"The bucket's name or the AWS settings are not valid ({type(error).__name__})."
        raise UnreadableError(message, _CHECK_SETTINGS) from None
    except (exceptions.SSOError, exceptions.TokenRetrievalError, RuntimeError):
        # botocore raises a bare RuntimeError when renewed credentials have expired too.
        raise RequestError(FailureCause.EXPIRED_CREDENTIALS) from None
    except (exceptions.BotoCoreError, AttributeError, KeyError, OSError, TypeError, ValueError):
        # A credential_process that is missing, or prints something else than credentials, raises any of these.
        raise RequestError(FailureCause.NO_CREDENTIALS) from None


class S3MultipartClient(MultipartClient):
    """Uploads parts with S3's multipart API."""

    def __init__(self, client: Any, bucket: str, encryption: Mapping[str, object]) -> None:
        self._client = client
        self._bucket = bucket
        self._encryption = encryption
        self._customer_key = {name: value for name, value in encryption.items() if name.startswith("SSECustomer")}
        """A customer-provided key has to be sent with every part too."""

    def _call(self, operation: str, key: str, **arguments: object) -> Any:
        with botocore_failures():
            return getattr(self._client, operation)(Bucket=self._bucket, Key=key, **arguments)

    def begin(self, key: str) -> str:
        return _field(self._call("create_multipart_upload", key, **self._encryption), "UploadId")

    def send(self, key: str, upload: str, number: int, data: mmap) -> str:
        data.seek(0)
        part = {"PartNumber": number, "Body": data, "ContentMD5": md5_of(data)}
        return _field(self._call("upload_part", key, UploadId=upload, **part, **self._customer_key), "ETag")

    def complete(self, key: str, upload: str, etags: Sequence[str]) -> None:
        parts = [{"PartNumber": number, "ETag": etag} for number, etag in enumerate(etags, 1)]
        self._call(
            "complete_multipart_upload",
            key,
            UploadId=upload,
            MultipartUpload={"Parts": parts},
            **self._customer_key,
        )

    def abort(self, key: str, upload: str) -> None:
        self._call("abort_multipart_upload", key, UploadId=upload)


def _field(response: Mapping[str, Any], name: str) -> str:
    if name not in response:
        raise RequestError(FailureCause.NOT_UNDERSTOOD)
    return str(response[name])
