"""The password file, and the passwords of the temporary server and of the user's own."""

import os

import httpx
import pytest
import whole_site
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_SERVER_API_AUTH_STRING,
    temporary_settings,
)

from flows import InputError, plan_site
from flows.orchestration.connection import connect_to_server
from flows.orchestration.credentials import find_password_file, load_or_create_password
from flows.orchestration.serving import _resolve_password


@pytest.fixture
def password_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return find_password_file(tmp_path / "out")


@pytest.fixture(scope="module")
def api_url(migrated_prefect_home):
    with connect_to_server():
        return PREFECT_API_URL.value()


def test_password_is_private_and_reused(password_file, tmp_path):
    previous_umask = os.umask(0)
    try:
        auth_string = load_or_create_password(password_file)
    finally:
        os.umask(previous_umask)
    assert password_file.stat().st_mode & 0o777 == 0o600
    assert list(password_file.parent.iterdir()) == [password_file]
    assert load_or_create_password(password_file) == auth_string != load_or_create_password(tmp_path / "other")


@pytest.mark.parametrize(
    ("content", "mode", "message"),
    [("a:secret", 0o640, "mode 640"), ("", 0o600, "user:password"), ("secret", 0o600, "user:password")],
)
def test_readable_or_malformed_password_file_is_rejected(password_file, content, mode, message):
    load_or_create_password(password_file)
    password_file.write_text(content)
    password_file.chmod(mode)
    with pytest.raises(InputError, match=message) as error:
        load_or_create_password(password_file)
    assert "secret" not in error.value.problem


def test_password_file_must_be_writable_and_outside_output_directory(password_file, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with pytest.raises(InputError, match="within --out"):
        find_password_file(tmp_path / "link")
    (tmp_path / "state").touch()
    with pytest.raises(InputError, match=r"Not a directory\. Set XDG_STATE_HOME"):
        load_or_create_password(password_file)


def test_configured_password_takes_precedence(password_file, tmp_path):
    with temporary_settings({PREFECT_SERVER_API_AUTH_STRING: "me:secret"}):
        auth_string, login_hint = _resolve_password(tmp_path / "out")
    assert (auth_string, "secret" in login_hint, password_file.exists()) == ("me:secret", False, False)


def test_temporary_server_requires_password(api_url):
    assert httpx.post(f"{api_url}/flows/", json={"name": "anonymous"}, trust_env=False).status_code == 401


@pytest.mark.parametrize(("auth_string", "message"), [(None, "requires a password"), ("a:secret", "rejects the pass")])
def test_missing_or_wrong_password_is_input_error(api_url, joulery, tmp_path, auth_string, message):
    site = whole_site.write_site(tmp_path, **dict.fromkeys(["power", "services", "ddc", "workflows", "batch"]))
    with temporary_settings({PREFECT_API_URL: api_url, PREFECT_API_AUTH_STRING: auth_string}):
        with pytest.raises(InputError, match=message):
            plan_site(site, tmp_path / "out")
        for command in (["plan"], ["sweep"], ["serve", "--cron", "0 * * * *"]):
            result = joulery(*command, site, "--out", tmp_path / "out")
            assert (result.status, message in result.err, "a:secret" in result.err) == (2, True, False)
