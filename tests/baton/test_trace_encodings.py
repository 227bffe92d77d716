import json

import pytest

from baton.simulation.config import LoadSettings
from baton.simulation.sources import read_load
from common_engine.support.errors import StartupError


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "trace").write_bytes(data)
        settings = LoadSettings(trace=str(tmp_path / "trace"))
        return read_load(settings, num_requests=2, num_prompt_tokens=1, num_output_tokens=1)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_thousands_separators_survive_each_encoding(read, encoding):
    table = "Timestamp;Request tokens;Response tokens\r\n1;1\xa0200;4\r\n2;1\u2019300;5\r\n"
    assert [arrival.prompt_tokens for arrival in read(table.encode(encoding))] == [1200, 1300]


@pytest.mark.parametrize("prompt", ["café", "¿¿¿ §§§ ~~~", "你好" * 50_000], ids=["short", "not prose", "long"])
def test_utf8_conversations_are_not_mistaken_for_another_encoding(read, prompt):
    conversation = {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": "Yes."}]}
    load = read(json.dumps([conversation] * 2, ensure_ascii=False).encode())
    assert [arrival.text for arrival in load] == [prompt, prompt]


def test_a_file_in_no_known_encoding_is_refused(read):
    with pytest.raises(StartupError, match="Save it as UTF-8"):
        read(b"\x81\x8d\x90")
