import pytest

from app.config.keys import named_keys
from app.config.load import load_settings
from app.config.settings import ServerSettings
from app.core.errors import ConfigError


@pytest.mark.parametrize(
    ("variable", "keys"),
    [
        ("a, b==", {"key-1": "a", "key-2": "b=="}),
        ('["a,b"]', {"key-1": "a,b"}),
        ('{"Ann": "a"}', {"Ann": "a"}),
    ],
)
def test_keys_in_a_variable(variable, keys):
    assert named_keys(load_settings(environ={"CORRAL_API_KEYS": variable}).server) == keys


def test_keys_from_every_place_add_up(tmp_path):
    path = tmp_path / "keys.txt"
    path.write_text(
        '# team\r\nbob = "b"  # laptop\r\n\r\nYWJjYWJjYWJjYWJjYWJjYQ==\r\ncy=c#1=\r\n', "utf-16"
    )
    server = ServerSettings(api_keys={"ann": "a"}, api_keys_file=path, api_key="a")
    assert named_keys(server) == {
        "ann": "a",
        "bob": "b",
        "key-3": "YWJjYWJjYWJjYWJjYWJjYQ==",
        "cy": "c#1=",
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# nobody yet\n", "holds no keys"),
        ("a\nbob: secret", "line 2 is neither"),
        ("bob =", "line 1 is neither"),
        ("bob=", "line 1 is neither"),
        ("bob = a\nbob = b", '"bob" is taken'),
        ("admin = a", '"admin" is taken'),
    ],
)
def test_a_bad_key_file_stops_the_server(tmp_path, text, expected):
    path = tmp_path / "keys.txt"
    path.write_text(text)
    with pytest.raises(ConfigError, match=expected):
        named_keys(ServerSettings(api_keys_file=path))
