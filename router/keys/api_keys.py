"""The API keys: those of `--api-key`, and the named ones of `--api-keys-file`."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from common_engine.support.errors import RequestError, StartupError
from router.config import RouterSettings
from router.keys.keys_file import KeySettings, read_keys_file
from router.watched_file import WatchedFile


@dataclass(frozen=True, kw_only=True)
class ApiKey:
    """Who a caller is, and what it may do. It does not hold the secret."""

    name: str
    # This digest scopes the key's cached prompts, its stored state, its limits and its fair share.
    tenant: str
    models: Collection[str] | None = None  # With None, it may use all of them.
    weight: float = 1
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    is_operator: bool = False

    def check_is_operator(self) -> None:
        if not self.is_operator:
            raise RequestError("This route needs an operator's API key.", status=403, code="permission_denied")


# Every caller of a router that has no keys is this one.
ANONYMOUS = ApiKey(name="", tenant="", is_operator=True)


class ApiKeys:
    def __init__(self, settings: RouterSettings) -> None:
        self._plain_secrets = list(dict.fromkeys(settings.api_key or ()))
        self._file = WatchedFile(settings.api_keys_file, read_keys_file) if settings.api_keys_file else None
        self.are_required = bool(self._plain_secrets or self._file)
        self.may_be_several = len(self._plain_secrets) > 1 or self._file is not None
        self._apply(self._file.content if self._file else {})

    def authenticate(self, secret: str) -> ApiKey | None:
        if not self.are_required:
            return ANONYMOUS
        # Digests are compared, so the time that the comparison takes says nothing about a secret.
        return self._by_secret_digest.get(_secret_digest(secret))

    def of_tenant(self, tenant: str) -> ApiKey | None:
        """Returns None if the key has been removed."""
        return self._by_tenant.get(tenant)

    async def watch(self) -> None:
        if self._file:
            await self._file.watch(self._apply)

    def _apply(self, named: Mapping[str, KeySettings]) -> None:
        keys = {}
        for number, secret in enumerate(self._plain_secrets, start=1):
            digest = _secret_digest(secret)
            keys[digest] = ApiKey(name=f"#{number}", tenant=digest, is_operator=True)
        for name, settings in named.items():
            for digest in set(map(_secret_digest, settings.key or ())):
                if digest in keys:
                    other = keys[digest].name
                    other = "--api-key" if other.startswith("#") else other
                    raise StartupError(f"In --api-keys-file, {name} has the same key as {other}. Change one of them.")
                keys[digest] = _named_key(name, settings)
        self._by_secret_digest = keys
        self._by_tenant = {key.tenant: key for key in keys.values()} if self.are_required else {"": ANONYMOUS}


def _named_key(name: str, settings: KeySettings) -> ApiKey:
    return ApiKey(
        name=name,
        # It comes from the name, so that a team keeps its state when its secret is replaced.
        tenant=hashlib.sha256(b"baton key name " + name.encode()).hexdigest(),
        models=settings.models,
        weight=settings.weight,
        requests_per_minute=settings.requests_per_minute,
        tokens_per_minute=settings.tokens_per_minute,
        is_operator=settings.operator,
    )


def _secret_digest(secret: str) -> str:
    """This is also a plain key's tenant, which enters the keys of stored KV blocks. So it must never change."""
    return hashlib.sha256(b"baton tenant " + secret.encode()).hexdigest()
