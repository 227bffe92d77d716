"""What routers and nodes have in common: service discovery, authentication, logging and tracing."""

import re
from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, setting
from common_engine.config.model import ModelSettings
from common_engine.support.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "The lowest severity that is logged.")
    log_format: Literal["text", "json"] = setting("text", "The log format. json writes one object per line.")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(LogSettings, ModelSettings):
    host: str = setting("127.0.0.1", "The address to listen on.")
    directory: str | None = setting(
        None,
        "The service discovery backend in which nodes register, as file:///folder or redis://host:6379. "
        "The default is a private folder on this machine.",
    )
    directory_password_file: str | None = setting(
        None, "A file with the password of the directory's Redis. It is read again for each connection."
    )
    cluster_name: str = setting("baton", "A namespace that separates the clusters which share a directory or a store.")
    cluster_token: str | None = setting(
        None, "The secret with which callers authenticate to nodes. By default one is generated in the directory."
    )
    cluster_token_file: str | None = setting(
        None, "A file that holds the cluster token. It can be rotated while the processes run."
    )
    otlp_traces_endpoint: str | None = setting(
        None, "Where to send OpenTelemetry spans, as http://host:4318/v1/traces."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", self.cluster_name, re.ASCII):
            raise StartupError("--cluster-name must be at most 63 letters, digits, dots, dashes and underscores.")
        if self.otlp_traces_endpoint and not self.otlp_traces_endpoint.startswith(("http://", "https://")):
            raise StartupError("--otlp-traces-endpoint must be like http://host:4318/v1/traces. gRPC is not supported.")
        if self.cluster_token and self.cluster_token_file:
            raise StartupError("--cluster-token is given twice. Drop it or --cluster-token-file.")
        if self.directory_password_file and not (self.directory or "").startswith("redis"):
            raise StartupError("--directory-password-file is for Redis. Drop it, or add --directory redis://host:6379.")
        if self.cluster_token is not None and not re.fullmatch(r"[!-~]+", self.cluster_token):
            raise StartupError("--cluster-token must be printable ASCII with no spaces, and not empty.")
