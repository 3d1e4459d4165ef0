"""Connects to Amazon S3 and to S3-compatible stores.

botocore alone decides the bucket's URL, the region and the credentials, as the AWS CLI would. obstore, which reads,
is given those results and works nothing out for itself. So a read and a write cannot go to different places.
"""

import base64
import os
import re
import threading
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from botocore.awsrequest import AWSResponse
from botocore.exceptions import ClientError
from obstore.store import S3Store

from shardmend.findings.errors import UnreadableError
from shardmend.storage.remote.bucket import Bucket, MultipartClient
from shardmend.storage.remote.failures import FailureCause, RequestError
from shardmend.storage.remote.multipart import S3MultipartClient, botocore_failures, new_client, new_session
from shardmend.storage.remote.object_store import checked_endpoint, client_settings, first_variable, is_enabled

if TYPE_CHECKING:
    from obstore.store import S3Credential

_WRONG_REGION_CODES = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
"""The error codes with which HTTP 400 can mean a wrong region. A response to HEAD has no body, and so no code."""


def _requester_pays() -> bool:
    return is_enabled("AWS_REQUEST_PAYER") or os.environ.get("AWS_REQUEST_PAYER", "").lower() == "requester"


def _encryption() -> dict[str, object]:
    """Return botocore's arguments for the encryption that obstore's variables ask for."""
    kind = first_variable("AWS_SERVER_SIDE_ENCRYPTION")
    if kind is None:
        return {}
    if kind == "sse-c":
        key = base64.b64decode(os.environ["AWS_SSE_CUSTOMER_KEY_BASE64"])
        return {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
    arguments: dict[str, object] = {"ServerSideEncryption": kind}
    if key_id := first_variable("AWS_SSE_KMS_KEY_ID"):
        arguments["SSEKMSKeyId"] = key_id
    if first_variable("AWS_SSE_BUCKET_KEY_ENABLED"):
        arguments["BucketKeyEnabled"] = is_enabled("AWS_SSE_BUCKET_KEY_ENABLED")
    return arguments


def _is_bucket_endpoint(endpoint: str, bucket: str) -> bool:
    """Return whether a virtual-hosted endpoint is the bucket's own, so that no name goes in front of its host."""
    host = urlsplit(endpoint).hostname or ""
    has_no_subdomains = "." not in host or re.fullmatch(r"[\d.]+", host) is not None
    return has_no_subdomains or f"{host}.".startswith(f"{bucket}.")


def _resolve(client: Any, bucket: str) -> tuple[str, str]:
    """Return the URL and the signing region that a client uses for a bucket, without sending a request."""

    def intercept(params: dict[str, Any], context: dict[str, Any], **_: object) -> tuple[Any, dict[str, str]]:
        region = context.get("signing", {}).get("region", client.meta.region_name)
        return AWSResponse(params["url"], 200, {}, None), {"url": params["url"], "region": region}

    client.meta.events.register("before-call.s3.HeadBucket", intercept)
    response = client.head_bucket(Bucket=bucket)
    client.meta.events.unregister("before-call.s3.HeadBucket", intercept)
    return response["url"].rstrip("/"), response["region"]


class S3(Bucket):
    """A bucket in Amazon S3, or in an S3-compatible store."""

    credentials_advice = (
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE (for single sign-on, run: aws sso login). "
        "A public bucket needs AWS_SKIP_SIGNATURE=true, and a requester-pays bucket AWS_REQUEST_PAYER=true."
    )

    def __init__(self, root: str) -> None:
        self._is_signed = not is_enabled("AWS_SKIP_SIGNATURE")
        self._region_lock = threading.Lock()
        self._region_was_asked = False
        super().__init__(root)

    def _connect(self) -> None:
        with botocore_failures():
            self._session = new_session()
            region = first_variable("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"
        self._refresh_credentials()
        self._create_clients(region)

    def _create_clients(self, region: str) -> None:
        writer, url, signing_region = self._new_writer(region)
        options = {}
        if bundle := self._session.get_config_variable("ca_bundle") or first_variable("REQUESTS_CA_BUNDLE"):
            try:
                options["root_certificate"] = Path(bundle).read_bytes()
            except OSError as error:
                raise UnreadableError(f"Cannot read the CA bundle {bundle}: {error.strerror}.") from None
        self._writer = writer
        self._client = S3Store(
            self.name,
            aws_endpoint_url_s3=url,  # this one outranks obstore's other endpoint settings
            virtual_hosted_style_request=True,  # to obstore this means that the URL names the bucket already
            region=signing_region,
            skip_signature=not self._is_signed,
            credential_provider=lambda: self._keys,
            request_payer=_requester_pays(),
            disable_bulk_delete=True,  # some stores lack that request, and objects are deleted one by one anyway
            **client_settings(url, **options),
        )

    def _new_writer(self, region: str) -> tuple[Any, str, str]:
        """Return a botocore client, with the URL and the signing region that it uses for the bucket."""
        stated = first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        alias = None if stated else first_variable("AWS_ENDPOINT")  # botocore does not know this name
        if given := stated or alias:
            checked_endpoint(given, "AWS_ENDPOINT_URL")
        is_virtual = is_enabled("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")
        style = "virtual" if is_virtual else None
        client = new_client(self._session, alias, region, signed=self._is_signed, addressing_style=style)
        endpoint = checked_endpoint(client.meta.endpoint_url, "The profile's endpoint_url")
        with botocore_failures():
            url, signing_region = _resolve(client, self.name)
        bucket_url = endpoint if is_virtual and _is_bucket_endpoint(endpoint, self.name) else url

        def prepare(request: Any, **_: object) -> None:
            request.url = request.url.replace(url, bucket_url, 1)
            if _requester_pays():
                request.headers["x-amz-request-payer"] = "requester"

        client.meta.events.register("before-sign.s3", prepare)
        return client, bucket_url, signing_region

    def _refresh_credentials(self) -> None:
        if not self._is_signed:
            return
        with botocore_failures():
            credentials = self._session.get_credentials()
            if credentials is None:
                raise RequestError(FailureCause.NO_CREDENTIALS)
            keys = credentials.get_frozen_credentials()
        self._keys: S3Credential = {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(timezone.utc),  # so that obstore keeps no copy of its own
        }

    def _recover(self, failure: RequestError) -> bool:
        """Move to the bucket's own region, if the failure may mean that it is not the configured one."""
        if failure.status not in (301, 307) and not (failure.status == 400 and failure.code in _WRONG_REGION_CODES):
            return False
        with self._region_lock:
            if not self._region_was_asked:
                with botocore_failures():
                    try:
                        response = self._writer.head_bucket(Bucket=self.name)
                    except ClientError as error:
                        response = error.response
                if region := response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
                    self._create_clients(region)
                    self._region_was_asked = True
            return self._region_was_asked

    def multipart_client(self) -> MultipartClient:
        return S3MultipartClient(self._writer, self.name, _encryption())
