"""Chooses the store for a URL, and lists the settings that another machine needs to reach the same one."""

import os
from collections.abc import Mapping
from importlib import import_module

from shardmend.storage.remote.object_store import Store
from shardmend.storage.urls import missing_extra

_CLASSES = {"s3": ("s3", "S3"), "gs": ("google", "Google"), "az": ("azure", "Azure"), "hf": ("hub", "Hub")}

# Workers get each group whole: one machine's key with another machine's session token would be refused.
_VARIABLE_GROUPS = {
    "s3": [
        "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_CREDENTIAL_EXPIRATION AWS_SKIP_SIGNATURE",
        "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL AWS_ENDPOINT AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
        "AWS_REGION AWS_DEFAULT_REGION",
        "AWS_REQUEST_PAYER",
        "AWS_SERVER_SIDE_ENCRYPTION AWS_SSE_KMS_KEY_ID AWS_SSE_BUCKET_KEY_ENABLED AWS_SSE_CUSTOMER_KEY_BASE64",
    ],
    "gs": [
        "GOOGLE_BEARER_TOKEN GOOGLE_SERVICE_ACCOUNT_KEY GOOGLE_SKIP_SIGNATURE",
        "GOOGLE_BASE_URL",
        "GOOGLE_CLOUD_QUOTA_PROJECT",
    ],
    "az": [
        "AZURE_STORAGE_ACCOUNT_NAME AZURE_STORAGE_ACCOUNT",
        "AZURE_STORAGE_ENDPOINT AZURE_STORAGE_SERVICE_ENDPOINT AZURE_ENDPOINT",
        "AZURE_STORAGE_CONNECTION_STRING AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCESS_KEY AZURE_STORAGE_KEY "
        "AZURE_STORAGE_SAS_KEY AZURE_STORAGE_SAS_TOKEN",
    ],
    "hf": ["HF_TOKEN", "HF_ENDPOINT"],
}


def open_store(root: str) -> Store:
    """Connect to a bucket or a repository. Only its own service's libraries are imported."""
    module_name, class_name = _CLASSES[root[:2]]
    try:
        module = import_module(f"{__package__}.{module_name}")
    except ImportError:
        raise missing_extra(root) from None
    store: Store = getattr(module, class_name)(root)
    return store


def settings_for(root: str) -> dict[str, str | None]:
    """Return the environment variables with a store's endpoint and credentials. Files and roles are not included."""
    groups = [group.split() for group in [*_VARIABLE_GROUPS[root[:2]], "SHARDMEND_TIMEOUT"]]
    return {name: os.environ.get(name) for names in groups if any(map(os.environ.get, names)) for name in names}


def apply_settings(settings: Mapping[str, str | None]) -> None:
    """Set this process's environment to what `settings_for` returned on the driver."""
    for name, value in settings.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
