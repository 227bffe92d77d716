import os
from concurrent.futures import ThreadPoolExecutor

from common_engine.protocol.membership import Member
from kv_store.directory.folder import FolderDirectory

A, B = Member("a", "prefill", "127.0.0.1:1", "1"), Member("b", "decode", "127.0.0.1:2", "2")


def test_members_come_and_go(tmp_path):
    writer, reader = FolderDirectory(tmp_path, "one"), FolderDirectory(tmp_path, "one")
    writer.announce(A)
    writer.announce(B)
    assert reader.members() == [A, B]
    assert FolderDirectory(tmp_path, "two").members() == []
    writer.withdraw(A)
    assert reader.members() == [B]


def test_silent_members_and_foreign_files_are_left_out(tmp_path):
    directory = FolderDirectory(tmp_path, "one")
    directory.announce(A)
    (path,) = tmp_path.glob("one/*.node")
    os.utime(path, (0, path.stat().st_mtime - 60))
    directory.announce(B)
    (tmp_path / "one/torn.node").write_text('{"version": 1, "id"')
    (tmp_path / "one/newer.node").write_text('{"version": 99}')
    assert directory.members() == [B]


def test_processes_that_start_together_share_one_private_token(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: FolderDirectory(tmp_path, "one").shared_token(), range(8)))) == 1
    assert (tmp_path / "one/token").stat().st_mode & 0o777 == 0o600
