import codecs

import pytest

from common_engine.support.errors import StartupError
from router.config import PolicySettings
from router.models.models_file import read_models_file

DEFAULTS = PolicySettings(slo_ttft_ms=900, slo_tpot_ms=40)
TEXT = """\
org/chat:
  slo-ttft-ms: 500
  slo_tpot_ms: null
  traffic: {1.10: 75%, canary: 25, old: 0}
embed:
"""


@pytest.mark.parametrize(
    "data", [TEXT.encode(), codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(), TEXT.encode("utf-16")]
)
def test_an_entry_overrides_the_routers_flags_and_has_shares(tmp_path, data):
    (tmp_path / "models.yaml").write_bytes(data)
    entries = read_models_file(tmp_path / "models.yaml", DEFAULTS)
    assert entries["org/chat"].traffic == {"1.10": 0.75, "canary": 0.25, "old": 0}
    assert entries["org/chat"].policy(DEFAULTS) == PolicySettings(slo_ttft_ms=500)
    assert entries["embed"].policy(DEFAULTS) == DEFAULTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a:\n  slo-ttft: 5", "line 2: 'slo-ttft' is not a setting. The nearest is 'slo-ttft-ms'"),
        ("a:\n  placement: far", "line 2: placement must be one of auto, remote, local"),
        ("a:\n  traffic:\n    v1: -1", "line 3: the share of v1 must be a number"),
        ("a:\n  traffic: {v1: nan}", "the share of v1 must be a number"),
        ("a:\n  traffic: {v1: 0}", "no version a share above 0"),
        ("a:\n  traffic: {v 1: 1}", "cannot be a --model-version"),
        ("a: {slo-ttft-ms: null, slo-ttft-ms-per-1k-tokens: 5}", "line 1: --slo-ttft-ms-per-1k-tokens needs a limit"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, message):
    (tmp_path / "models.yaml").write_text(text)
    with pytest.raises(StartupError, match=message):
        read_models_file(tmp_path / "models.yaml", DEFAULTS)
