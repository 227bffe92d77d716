from baton.cli import status
from baton.config import StatusSettings


def test_the_table_fits_80_columns_with_pod_names_and_large_counts(monkeypatch, capsys):
    stats = {"running": 128, "waiting": 20_000, "blocks_held": 999_999, "blocks_total": 2_500_000}
    stats |= {"prompt_tokens_computed": 123_456_789_012, "kv_fetch_failures": 12_345, "adapters": []}
    stats |= {"kv_bytes_received": 999 << 30, "kv_bytes_sent": 900 << 20}
    nodes = [
        stats | {"id": "production-baton-decode-7c9d8f6b54-x2k9p", "state": "draining"},
        stats | {"id": "production-baton-decode-5b6f7d9c88-qq7zt", "state": "excluded", "reason": "it is [other]"},
    ]
    monkeypatch.setattr(status, "_fetch", lambda settings: {"model": "tiny", "nodes": nodes})
    monkeypatch.setenv("COLUMNS", "80")
    status.status(StatusSettings())
    *table, first, second, note = capsys.readouterr().out.splitlines()
    assert max(map(len, [*table, first, second])) <= 80
    cells = ["128", "20,000", "999,999", "2.5M", "123.5G", "999.9", "GiB", "12,345"]
    assert first.split()[1:] == ["draining", *cells]
    assert second.split()[1:] == ["excluded", *cells]
    assert first.split()[0].endswith("x2k9p")
    assert second.split()[0].endswith("qq7zt")
    assert note == "production-baton-decode-5b6f7d9c88-qq7zt is excluded, as it is [other]."
