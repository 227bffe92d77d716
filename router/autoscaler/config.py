"""The settings of the autoscaler, which `baton planner` runs."""

from dataclasses import dataclass

from common_engine.config import LogSettings
from common_engine.config.fields import setting
from common_engine.protocol.membership import Role
from common_engine.support.errors import StartupError
from router.config import ApiKeySettings, SloSettings

ROLES: tuple[Role, ...] = ("prefill", "decode")


@dataclass(frozen=True, kw_only=True)
class PlannerSettings(SloSettings, ApiKeySettings, LogSettings):
    url: str = setting(
        "http://127.0.0.1:8000",
        "The routers' URL. Each address that its host name resolves to is scraped as one router.",
    )
    model_name: str | None = setting(None, "The model whose pools are sized, if the routers have several.")
    model_version: str | None = setting(None, "The version of --model-name whose pools are sized, if it has one.")
    namespace: str | None = setting(
        None, "The namespace of the Deployments. The default is the pod's, or the kubeconfig context's."
    )
    prefill_deployment: str = setting("baton-prefill", "The prefill pool's Deployment, or statefulset/NAME.")
    decode_deployment: str = setting("baton-decode", "The decode pool's Deployment, or statefulset/NAME.")
    min_prefill: int = setting(1, "The minimum number of prefill nodes.", minimum=0, maximum=4096)
    max_prefill: int = setting(4, "The maximum number of prefill nodes.", minimum=0, maximum=4096)
    min_decode: int = setting(1, "The minimum number of decode nodes.", minimum=1, maximum=4096)
    max_decode: int = setting(4, "The maximum number of decode nodes.", minimum=1, maximum=4096)
    window: float = setting(60.0, "Seconds over which the load is averaged.", minimum=1, maximum=3600)
    startup_time: float = setting(
        60.0,
        "Seconds that a node is assumed to need to start, until a start has been measured.",
        minimum=0,
        maximum=86400,
    )
    scale_down_delay: float = setting(
        300.0, "Seconds for which a pool must stay too large before it is scaled down.", minimum=0, maximum=86400
    )
    dry_run: bool = setting(False, "Record the scaling decisions without applying them.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.url.startswith("http://"):
            raise StartupError("--url must be like http://host:8000, and lead to the routers with no proxy between.")
        for role in ROLES:
            if not self.bounds(role):
                raise StartupError(f"--min-{role} is above --max-{role}. Change one of them.")

    def bounds(self, role: Role) -> range:
        """Returns the replica counts that the pool may have."""
        return range(getattr(self, f"min_{role}"), getattr(self, f"max_{role}") + 1)

    def deployment(self, role: Role) -> str:
        return self.prefill_deployment if role == "prefill" else self.decode_deployment
