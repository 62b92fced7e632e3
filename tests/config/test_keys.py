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


SECRET = "sk-4f9a1c07be52d386"


def read(folder, text, encoding="utf-8", **others):
    (path := folder / "keys.txt").write_text(text, encoding)
    return named_keys(ServerSettings(api_keys_file=path, **others))


def test_keys_from_every_place_add_up(tmp_path):
    text = f'# team\r\nbob = "{SECRET}"  # laptop\r\n\r\nYWJjYWJjYWJjYWJjYWJjYQ==\r\n'
    assert read(tmp_path, text, "utf-16", api_keys={"ann": "a"}, api_key="a") == {
        "ann": "a",
        "bob": SECRET,
        "key-3": "YWJjYWJjYWJjYWJjYWJjYQ==",
    }


@pytest.mark.parametrize(
    ("line", "name", "key"),
    [
        *(
            (key, "key-1", key)
            for key in (
                SECRET,
                "sk-one-for-the-build-server",
                "0123456789abcdef" * 3,
                "550e8400-e29b-41d4-a716-446655440000",
                "/q+Zr8TfLw0aXk2mP9vB7c==",
                "-q_ZrTfLwaXkmPvBcHHeYsgD",
                "Xk9$mP2!vL8@qR5#",
            )
        ),
        *(
            (f"{name}={SECRET}#1=", name, f"{SECRET}#1=")
            for name in ("ci", "k8s-prod-runner", "ContinuousIntegration", "ann.lee@example.com")
        ),
        ("ann = correct-horse-battery", "ann", "correct-horse-battery"),
        ("ann = 'a:b,c;d|e=f-ghi,'", "ann", "a:b,c;d|e=f-ghi,"),
        ('"c2VjcmV0LXNlY3JldC1zZWNyZXQ=x9"', "key-1", "c2VjcmV0LXNlY3JldC1zZWNyZXQ=x9"),
        ("ann = c2VjcmV0LXNlY3JldC1zZWNyZXQ=x9", "ann", "c2VjcmV0LXNlY3JldC1zZWNyZXQ=x9"),
    ],
)
def test_a_line_gives_its_whole_key(tmp_path, line, name, key):
    assert read(tmp_path, line) == {name: key}


@pytest.mark.parametrize(
    ("problem", "lines"),
    [
        ("is neither", [f"bob: {SECRET}", "bob =", "Production keys", f"bob = {SECRET}é"]),
        ("has no key of 12", ["Production", "[keys]", "---", "ci:", "ci=", "env = production"]),
        (
            "reads like a heading",
            [
                *("Administrators", "ProductionServers", "PRODUCTION_API_KEYS", "team-a-keys-2026"),
                *("[production.keys]", "**Contractors**", "continuous-integration-runner="),
                *("-" * 40, "=" * 40, "2026-01-15_rotation", '"Administrators"'),
                *("k8s-production", "ProductionKeys2026Q1", "[eu1prod2cluster]"),
                "ann = " + "*" * 20,
            ],
        ),
        (
            "can be read in two ways",
            [
                *("c2VjcmV0LXNlY3JldC1zZWNyZXQ=x9", f"c2VjcmV0LXNlY3JldC1zZWNyZXQ={SECRET}"),
                *(f"ann{mark}{SECRET}" for mark in (":", ",", ";", "==")),
                *(f";{SECRET}", f"//{SECRET}", f'ann = "{SECRET}', f"ann = {SECRET},"),
                *("continuous-integration:", "=====Staging====="),
            ],
        ),
    ],
)
def test_a_doubtful_line_is_refused_by_its_number_and_never_shown(tmp_path, problem, lines):
    for line in lines:
        with pytest.raises(ConfigError, match=f"line 3 {problem}") as refusal:
            read(tmp_path, f"{SECRET}0\n\n{line}\n")
        assert SECRET not in refusal.value.message and line not in refusal.value.message


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# nobody yet\n", "holds no keys"),
        (f"bob = {SECRET}\nbob = {SECRET}2", '"bob" is taken'),
        (f"admin = {SECRET}", '"admin" is taken'),
        (f"anonymous = {SECRET}", '"anonymous" is taken'),
    ],
)
def test_a_bad_key_file_stops_the_server(tmp_path, text, expected):
    with pytest.raises(ConfigError, match=expected):
        read(tmp_path, text)
