"""Responses and files in each kind of state store."""

import time

import pytest

from common_engine.support.errors import RequestError
from router.api.interface import StoredTurn
from router.config import RouterSettings
from router.state.files import CHUNK_BYTES, StoredFiles
from router.state.records import Records
from router.state.responses import StoredResponses
from router.state.stores import open_state_store

MIB = 1 << 20


def open_records(url, seconds=3600, max_bytes=4 * MIB, cluster_name="one"):
    settings = RouterSettings(state_store=url, state_days=seconds / 86400, cluster_name=cluster_name)
    return Records(open_state_store(settings), "team", max_bytes)


def turn(name, previous=None, size=0):
    return StoredTurn(name, previous, f'["to {name}"]'.encode(), f'["from {name}"]'.encode(), b" " * size + b"{}")


def test_a_conversation_is_its_own_branch_and_a_deleted_turn_is_named(url):
    responses = StoredResponses(open_records(url))
    for each in (turn("a"), turn("b", "a"), turn("other", "a")):
        assert responses.save(each)
    assert list(StoredResponses(open_records(url)).turns("b")) == [b'["to b"]\n["from b"]', b'["to a"]\n["from a"]']
    with pytest.raises(RequestError, match="'b' does not exist"):
        StoredResponses(open_records(url, cluster_name="two")).response("b")
    responses.delete("a")
    with pytest.raises(RequestError, match="earlier response 'a' was not stored, has expired or was deleted"):
        list(responses.turns("b"))


def test_a_record_expires_unless_its_conversation_goes_on(url):
    records = open_records(url, seconds=100)
    responses = StoredResponses(records)
    for name in ("continued", "left"):
        responses.save(turn(name))
    time.sleep(1.5)
    list(responses.turns("continued"))
    assert open_records(url, seconds=1.4).names("") == ["continued"]


def test_the_least_recently_used_responses_make_room(url):
    records = open_records(url)
    responses = StoredResponses(records)
    for name in "abcde":
        assert responses.save(turn(name, size=MIB - 100))
        time.sleep(0.02)
        list(responses.turns("a"))
        time.sleep(0.02)
    assert sorted(records.names("")) == ["a", "d", "e"]
    assert not responses.save(turn("huge", size=5 * MIB))
    assert len(records.names("")) == 3


def test_a_file_reads_back_whole_and_none_is_evicted_for_another(url):
    records = open_records(url)
    files = StoredFiles(records, 3600)
    content = bytes(range(251)) * 10_000
    writer = files.writer()
    writer.write(content[:5])
    writer.write(content[5:])
    assert files.ids() == []
    first = writer.finish("first.jsonl", "batch")
    assert first["bytes"] == len(content) > 2 * CHUNK_BYTES
    with pytest.raises(RequestError, match="--state-size"):
        (second := files.writer()).write(content)
    second.discard()
    assert files.open(first["id"]).read() == content
    files.delete(first["id"])
    assert records.names("") == []


def test_empty_files_fill_the_limit_too(url):
    files = StoredFiles(open_records(url, max_bytes=MIB), 3600)
    for _ in range(64):
        files.writer().finish("empty", "batch")
    with pytest.raises(RequestError, match="--state-size"):
        files.writer().finish("empty", "batch")


def test_only_the_old_chunks_of_no_file_are_removed(url, monkeypatch):
    records = open_records(url)
    files = StoredFiles(records, 3600)
    finished, abandoned = files.writer(), files.writer()
    for writer in (finished, abandoned):
        writer.write(bytes(CHUNK_BYTES))
    file_id = finished.finish("kept", "batch")["id"]
    files.remove_orphaned_chunks()
    assert len(records.names("chunk.")) == 2
    monkeypatch.setattr("router.state.files._ORPHAN_SECONDS", -1)
    files.remove_orphaned_chunks()
    assert records.names("chunk.") == [f"chunk.{file_id}.0"]


@pytest.mark.parametrize("name", ["../team/a", "..", "a/", "\0", "a" * 300, ""])
def test_an_odd_id_finds_nothing(url, name):
    responses = StoredResponses(open_records(url))
    responses.save(turn("a"))
    for call in (responses.response, responses.delete):
        with pytest.raises(RequestError) as refusal:
            call(name)
        assert refusal.value.status == 404


def test_version_1_of_the_format_is_read_and_a_later_one_is_refused(tmp_path):
    folder = tmp_path / "one" / "state" / "team"
    folder.mkdir(parents=True)
    (folder / "a").write_bytes(b'{"version":1,"previous_response_id":null}\n[1]\n[2]\n{"id":"a"}')
    (folder / "b").write_bytes(b'{"version":2}\nunknown')
    (folder / "file.f").write_bytes(b'{"version":1,"file":{"expires_at":99999999999},"num_chunks":1}')
    (folder / "chunk.f.0").write_bytes(b"content")
    records = open_records(tmp_path.as_uri())
    assert list(StoredResponses(records).turns("a")) == [b"[1]\n[2]"]
    assert StoredFiles(records, 3600).open("f").read() == b"content"
    with pytest.raises(RequestError, match="format version 2, which needs a later release"):
        StoredResponses(records).response("b")
