from tests.chaos.run import run


def test_a_minute_of_chaos_fails_no_request_and_changes_no_token(tiny_model, tmp_path):
    run(tmp_path, tiny_model, requests=100, seconds=50, seed=1)
