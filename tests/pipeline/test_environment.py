import os

from pipeline.environment import override_environment, set_environment_defaults


def test_overrides_restore_in_any_exit_order(monkeypatch):
    monkeypatch.setenv("USER_VARIABLE", "original")
    before = dict(os.environ)
    first, second = (
        set_environment_defaults({"USER_VARIABLE": "no", "NEW_VARIABLE": "1"}),
        override_environment({"NEW_VARIABLE": "2"}),
    )
    first.__enter__()
    assert (os.environ["USER_VARIABLE"], os.environ["NEW_VARIABLE"]) == ("original", "1")
    with second:
        first.__exit__(None, None, None)
        assert os.environ["NEW_VARIABLE"] == "2"
    assert os.environ == before
