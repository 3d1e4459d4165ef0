"""A toy cause: the server that streams the training data has refused the job's token."""

from shardmend.findings.causes import Signature, cause

DATA_TOKEN_EXPIRED = cause(
    "data-token-expired",
    "The data server rejected the job's access token, which has expired.",
    "Renew the token, and resume from the last checkpoint.",
    Signature(
        "data server*token has expired",
        example="PermissionError: data server at 10.0.0.5: token has expired",
    ),
    follow_up="env",
)
