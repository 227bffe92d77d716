import pytest

from common_engine.protocol.membership import TokenFile
from common_engine.support.errors import StartupError


def test_a_new_token_is_adopted_and_the_old_one_expires(tmp_path):
    path = tmp_path / "token"
    path.write_text("old\n")
    now = 0
    token = TokenFile(path, clock=lambda: now)

    now = 2
    path.write_text("")
    assert token() == "old"

    now = 4
    path.write_text("new")
    assert token() == "new old"

    now = 6
    path.unlink()
    assert token() == "new old"

    now = 400
    assert token() == "new"


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), ("", "one token"), ("a b", "one token")])
def test_a_file_with_no_token_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with pytest.raises(StartupError, match=message):
        TokenFile(tmp_path / "token")
