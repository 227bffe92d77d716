import pytest

from common_engine.protocol.token_file import TokenFile
from common_engine.support.errors import StartupError


def test_a_new_token_is_taken_up_and_the_old_one_lapses(tmp_path):
    path, times = tmp_path / "token", iter([0, 2, 4, 6, 400])
    path.write_text("old\n")
    token = TokenFile(path, lambda: next(times))
    path.write_text("")
    assert token() == "old"
    path.write_text("new")
    assert token() == "new old"
    path.unlink()
    assert (token(), token()) == ("new old", "new")


@pytest.mark.parametrize(("content", "message"), [(None, "Cannot read"), ("", "one token"), ("a b", "one token")])
def test_a_file_with_no_token_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "token").write_text(content)
    with pytest.raises(StartupError, match=message):
        TokenFile(tmp_path / "token")
