"""The settings of a router."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from common_engine.config import ClusterSettings, InputSettings, ServedNameSettings
from common_engine.config.fields import Settings, flag, parse_size, setting
from common_engine.config.model import CARD_SETTINGS
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size

PlacementMode = Literal["auto", "remote", "local"]
_MIN_REQUEST_MEMORY = 128 << 20
_MIN_STATE_SIZE = 1 << 20
# With several processes behind one port, this label of a metric says whose it is.
PROCESS_LABEL = "api_server"
# A router that discovers its models has none of its own for these to describe.
OWN_MODEL_SETTINGS = frozenset({*CARD_SETTINGS, "revision", "load_format", "weights_digest", "lora_modules"}) - {
    "trust_remote_code"
}


class ProcessSlot(NamedTuple):
    """A router process's place among the `--api-server-count` that share a port."""

    number: int
    socket_folder: str
    is_restart: bool = False


@dataclass(frozen=True, kw_only=True)
class ApiKeySettings(Settings):
    api_key: list[str] | None = setting(None, "An API key of the router. Repeat the flag for several.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_key or ()):
            raise StartupError("--api-key must be printable ASCII with no spaces.")


@dataclass(frozen=True, kw_only=True)
class SloSettings(Settings):
    slo_ttft_ms: float | None = setting(None, "The SLO for the time to first token (TTFT).", minimum=0.001, maximum=1e9)
    slo_ttft_ms_per_1k_tokens: float = setting(
        0.0, "The milliseconds that every 1,000 prompt tokens add to the TTFT SLO.", minimum=0, maximum=1e9
    )
    slo_tpot_ms: float | None = setting(
        None, "The SLO for a request's mean time per output token (TPOT).", minimum=0.001, maximum=1e9
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slo_ttft_ms_per_1k_tokens and not self.slo_ttft_ms:
            raise StartupError("--slo-ttft-ms-per-1k-tokens needs a limit to add to. Set --slo-ttft-ms.")

    def require_slo(self, feature: str) -> None:
        if not (self.slo_ttft_ms or self.slo_tpot_ms):
            raise StartupError(f"{feature} needs an SLO. Set --slo-ttft-ms, --slo-tpot-ms or both.")


@dataclass(frozen=True, kw_only=True)
class StateSettings(Settings):
    state_store: str | None = setting(
        None,
        "Where responses, files and batches are kept, as file:///folder or redis://host:6379. "
        "By default `baton up` uses a private folder that ends with it, and `baton router` stores nothing.",
    )
    state_store_password_file: str | None = setting(
        None, "A file with the password of the state store's Redis. It is read again for each connection."
    )
    state_days: float = setting(
        30.0, "Days for which a file is kept, or a conversation after its last turn.", minimum=0.00001, maximum=36500
    )
    state_size: str | int = setting("1GiB", "What each API key may store in responses, and as much again in files.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.state_bytes < _MIN_STATE_SIZE:
            raise StartupError(f"--state-size must be at least {format_size(_MIN_STATE_SIZE)}.")
        if self.state_store_password_file and not (self.state_store or "").startswith("redis"):
            raise StartupError("--state-store-password-file is for Redis. Drop it, or give --state-store one.")

    @property
    def state_bytes(self) -> int:
        return parse_size(self.state_size, "state_size")

    @property
    def state_seconds(self) -> float:
        return self.state_days * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class PolicySettings(SloSettings):
    """How one model's requests are placed. `--models-file` can set these for each model."""

    placement: PlacementMode = setting(
        "auto",
        "Where prefill runs: on a prefill node (remote, disaggregated), on the decode node (local, aggregated), "
        "or wherever is predicted to be best for each request (auto).",
    )


@dataclass(frozen=True, kw_only=True)
class HttpSettings(Settings):
    root_path: str | None = setting(None, "The path prefix under which a proxy serves the router, such as /llm.")
    ssl_certfile: str | None = setting(None, "Serve HTTPS with this PEM certificate. It is read again when it changes.")
    ssl_keyfile: str | None = setting(None, "The certificate's private key, unless that is in the same file.")
    ssl_ca_certs: str | None = setting(None, "A PEM file of the authorities that complete the certificate's chain.")
    ssl_ciphers: str | None = setting(None, "The ciphers of TLS 1.2, in OpenSSL's notation.")
    allowed_origins: list[str] | None = setting(
        None, "An origin whose pages may call the API (CORS), or * for any. By default none may."
    )
    allowed_methods: list[str] | None = setting(None, "An HTTP method that those pages may use. By default any is.")
    allowed_headers: list[str] | None = setting(None, "A header that those pages may send. By default any is.")
    allow_credentials: bool = setting(False, "Let those pages send cookies.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.root_path is not None and not re.fullmatch(r"(/[\w.~-]+)*/?", self.root_path, re.ASCII):
            raise StartupError("--root-path must begin with a slash, as in /llm, and need no percent-encoding.")
        if self.path_prefix in ("/v1", "/v2", "/console", "/health", "/livez", "/readyz", "/metrics"):
            raise StartupError(f"--root-path cannot be {self.path_prefix}, with which routes of the router begin.")
        for name in ("ssl_keyfile", "ssl_ca_certs", "ssl_ciphers"):
            if getattr(self, name) and not self.ssl_certfile:
                raise StartupError(f"{flag(name)} needs --ssl-certfile.")
        for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
            if getattr(self, name) and not self.allowed_origins:
                raise StartupError(f"{flag(name)} needs --allowed-origins, since CORS is off by default.")
        for origin in self.allowed_origins or ():
            if not re.fullmatch(r"\*|[\w+.-]+://[^/*\s]+", origin):
                raise StartupError(f"--allowed-origins takes * or an origin such as https://a.example, not {origin!r}.")

    @property
    def scheme(self) -> str:
        return "https" if self.ssl_certfile else "http"

    @property
    def path_prefix(self) -> str:
        return (self.root_path or "").rstrip("/")


@dataclass(frozen=True, kw_only=True)
class RouterSettings(
    StateSettings, PolicySettings, HttpSettings, ApiKeySettings, InputSettings, ServedNameSettings, ClusterSettings
):
    port: int = setting(8000, "The HTTP port. 0 picks a free one.", minimum=0, maximum=65535)
    api_server_count: int = setting(
        1, "The number of router processes behind the port. Each has its own --request-memory.", minimum=1, maximum=64
    )
    api_keys_file: str | None = setting(
        None, "A YAML file of named API keys, with their models and limits. It is read again when it changes."
    )
    discover_models: bool = setting(
        False, "Serve every model that the nodes run, instead of MODEL. Its tokeniser and template come from them."
    )
    models_file: str | None = setting(
        None, "A YAML file with each model's SLO and its versions' shares of traffic. It is read again when it changes."
    )
    weights_digest: str | None = setting(
        None, "Route only to nodes that log this weights digest. It is needed if the MODEL folder holds no weights."
    )
    lora_modules: list[str] | None = setting(
        None, "The same LoRA adapters as the nodes have. A node with other weights under one of the names is excluded."
    )
    failover_timeout: float = setting(60.0, "Seconds that a request waits for a decode node to come back.", minimum=0)
    max_failovers: int = setting(
        3, "A request fails once this many decode nodes have died while running it.", minimum=1
    )
    request_memory: str | int = setting(
        "640MiB", "The memory budget for all requests in the router. The router needs 300 to 600MiB beyond it."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.api_keys_file == "":
            raise StartupError("--api-keys-file is empty. Give it a file, or leave it out.")
        if self.discover_models:
            self._check_names_no_model()
        if self.request_memory_bytes < _MIN_REQUEST_MEMORY:
            raise StartupError(f"--request-memory must be at least {format_size(_MIN_REQUEST_MEMORY)}.")

    @property
    def request_memory_bytes(self) -> int:
        return parse_size(self.request_memory, "request_memory")

    def _check_names_no_model(self) -> None:
        for field in dataclasses.fields(self):
            if field.name in OWN_MODEL_SETTINGS and getattr(self, field.name) != field.default:
                raise StartupError(
                    f"{flag(field.name)} describes one model, and with --discover-models the nodes describe theirs. "
                    "Give it only to them."
                )
