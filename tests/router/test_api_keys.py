import asyncio
import codecs
import re

import pytest

from common_engine.support.errors import StartupError
from router import watched_file
from router.config import RouterSettings
from router.keys.api_keys import ApiKeys

FILE = """\
search:
  key: [old-secret, 007]
  models: chat
  weight: 2
  requests-per-minute: 600
  tokens_per_minute: 100_000
ops:
  key: ops-secret
  operator: true
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "keys.yaml"


def load(path, content, **settings):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return ApiKeys(RouterSettings(api_keys_file=str(path), **settings))


@pytest.mark.parametrize(
    "content",
    [FILE, codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(), FILE.encode("utf-16"), FILE.replace("  ", "\xa0 ")],
    ids=["plain", "from Notepad", "from PowerShell", "from a web page"],
)
def test_a_key_has_what_its_section_says(path, content):
    keys = load(path, content, api_key=["plain"])
    search = keys.authenticate("007")
    assert search == keys.authenticate("old-secret") == keys.of_tenant(search.tenant)
    assert (search.name, search.models, search.weight, search.is_operator) == ("search", ["chat"], 2, False)
    assert (search.requests_per_minute, search.tokens_per_minute) == (600, 100_000)
    assert keys.authenticate("ops-secret").is_operator
    assert keys.authenticate("plain").is_operator
    assert keys.authenticate("search") is keys.authenticate("") is None


def test_a_plain_key_keeps_the_tenant_under_which_its_blocks_were_stored():
    tenant = ApiKeys(RouterSettings(api_key=["secret"])).authenticate("secret").tenant
    assert tenant == "fefa3c2b03db06e085d42345fa432a56f83cdff6cf03d377bacaf79fab04dc80"


def test_a_file_with_no_keys_lets_nobody_in(path):
    assert load(path, "{}").authenticate("") is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("team:\n  key: *hunter2\n", "line 2: this is not valid YAML"),
        ('team:\n  key: "\\U99999999hunter2"\n', "not valid YAML"),
        ("hunter2\n", "line 1: write each setting as `name: value`"),
        ("team: hunter2\n", "line 1: put `key: SECRET` on an indented line"),
        ("team:\n  hunter2: x\n", "line 2: a key has only the settings key, models"),
        ("team:\n  weight: 2\n", "lacks `key: SECRET`"),
        ("team:\n  key:\n", "line 2: key must be printable ASCII"),
        ("team:\n  key: hunter2 x\n", "line 2: key must be printable ASCII"),
        ("team:\n  key: a\n  weight: hunter2\n", "line 3: weight must be a number"),
        ("team:\n  key: a\n  models:\n", "line 3: models must be a model's name"),
        ("team:\n  key: a\n  tokens-per-minute: 0\n", "line 3: tokens-per-minute must be a whole number above 0"),
        ("team:\n  key: a\nteam:\n  key: b\n", "line 3: this name is there a second time"),
        ("a team:\n  key: hunter2\n", "the name above must be"),
        ("a:\n  key: hunter2\nb:\n  key: hunter2\n", "b has the same key as a"),
        ("a:\n  key: plain\n", "a has the same key as --api-key"),
    ],
)
def test_a_mistake_is_explained_without_quoting_a_secret(path, content, cause):
    with pytest.raises(StartupError, match=re.escape(cause)) as raised:
        load(path, content, api_key=["plain"])
    assert "hunter2" not in str(raised.value)


async def test_a_change_takes_effect_and_a_mistake_or_a_missing_file_changes_nothing(path, monkeypatch, caplog):
    async def wait_for_log(text):
        async with asyncio.timeout(10):
            while text not in caplog.text:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    caplog.set_level("INFO", "baton")
    monkeypatch.setattr(watched_file, "_CHECK_SECONDS", 0.01)
    keys = load(path, FILE)
    tenant = keys.authenticate("old-secret").tenant
    watching = asyncio.create_task(keys.watch())
    try:
        path.write_text(FILE.replace("weight: 2", "weight: heavy"))
        await wait_for_log("weight must be")
        path.unlink()
        await wait_for_log("Cannot read")
        assert keys.authenticate("old-secret").weight == 2
        path.write_text(FILE.replace("old-secret", "new-secret"))
        await wait_for_log("is now in force")
        assert keys.authenticate("old-secret") is None
        assert keys.authenticate("new-secret").tenant == tenant
    finally:
        watching.cancel()
