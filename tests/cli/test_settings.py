import re
from collections import defaultdict
from typing import get_args

import pytest
from pydantic import BaseModel

from oncontour.settings import load_settings
from oncontour_core.errors import ConfigurationError
from oncontour_service.settings import ServiceSettings
from tests.support.environment import ROOT
from tests.support.errors import raises_code

ROUTE = '[[routes]]\ncalled_ae_title = "A"\nmodel = "lung-ct"\n'


@pytest.fixture
def load_from_text(tmp_path):
    def load(text, **options):
        (tmp_path / "settings.toml").write_text(text, "utf-8-sig", newline="\r\n")
        settings = load_settings(tmp_path / "settings.toml", **options)
        settings.list_configured_models()
        return settings

    return load


@pytest.fixture
def secrets_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "secrets").mkdir()
    monkeypatch.setenv("ONCONTOUR_SECRETS_DIR", str(directory))
    return directory


def test_defaults_are_loopback_and_one_route_without_destinations():
    settings = load_settings()
    assert settings.http.host == settings.dicom.host == "127.0.0.1"
    assert [
        (route.called_ae_title, route.model, route.destination_nodes)
        for route in settings.routes_by_title.values()
    ] == [("ONCONTOUR", "lung-ct", ())]


def test_plain_http_beyond_loopback_can_be_allowed(load_from_text):
    http = {"host": "::", "api_keys": {"a": "k" * 16}, "allow_plain_http": True}
    assert load_from_text("", http=http).http.format_url(80) == "http://[::]:80"


def test_precedence_is_options_variables_secrets_file(
    load_from_text, secrets_directory, monkeypatch
):
    for name, value in (
        ("http__port", "2"),
        ("dicom__port", "2"),
        ("http__api_keys__admin", "k" * 16),
    ):
        (secrets_directory / name).write_text(f"{value}\n")
    monkeypatch.setenv("ONCONTOUR_HTTP__PORT", "3")
    text = "http = { port = 1, wait_seconds = 1 }\ndicom = { port = 1 }"
    settings = load_from_text(text)
    assert (settings.http.port, settings.dicom.port, settings.http.sync_timeout_seconds) == (
        3,
        2,
        1,
    )
    assert settings.http.api_keys["admin"].get_secret_value() == "k" * 16
    assert load_from_text(text, http={"port": 4}).http.port == 4


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("keep_image_days = 3", "keep_image_days"),
        ("[http]\nprot = 1", "http.prot"),
        ("image_retention_days = 3", "image_retention_days"),  # an attribute's name is no key
        ("_env_prefix = 1", "_env_prefix"),
        (ROUTE.replace('"A"', '"RÖNTGEN"'), "called_ae_title: must be 1 to 16 ASCII characters"),
        (ROUTE + 'model_sha256 = "bb99937eef22"', "model_sha256: must be all 64 digits"),
        ("[http]\nport = 70000", "http.port"),
        ('[http]\nhost = "0.0.0.0"', "api_keys must be set"),
        ('[http]\nhost = ""', "api_keys must be set"),
        (f'[http]\nhost = "::"\napi_keys = {{ a = "{"hunter2" * 3}" }}', "allow_plain_http"),
        ("[http]\nsession_idle_seconds = inf", "http.session_idle_seconds"),
        ('[http]\napi_keys = { a = "hunter2" }', "http.api_keys.a"),
        ('[dicom]\nhost = "0.0.0.0"', "senders must be set"),
        ('[dicom]\nsenders = [{ ae_title = "A", address = "tps" }]', "dicom.senders.0.address"),
        ('[dicom.tls]\ncertificate = "none"\nkey = "none"', "dicom.tls.certificate"),
        ('broker_url = "redis://:hunter2@127.0.0.1"', "database_url"),
        ('database_url = "mysql://a:hunter2@127.0.0.1"', "database_url"),
        ('database_url = "postgresql://a:hunter2@127.0.0.1:port/b"', "database_url"),
        ('runtime = { device = "cuda" }', "runtime: device"),
        (ROUTE * 2, "one called_ae_title"),
        (ROUTE.replace('"A"', '"seventeen letters"'), "routes.0.called_ae_title"),
        (ROUTE.replace("lung-ct", "liver"), "routes.0.model: There is no model"),
        (f'{ROUTE}model_sha256 = "{"0" * 64}"', "routes.0.model: The model lung-ct is pinned"),
        (f'{ROUTE}series_description = "("', "routes.0.series_description"),
        ("http = ", "line 1"),
    ],
)
def test_invalid_setting_error_names_key_and_omits_secrets(load_from_text, text, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message) as caught:
        load_from_text(text + "\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "expected_code", "expected_key"),
    [
        ("ONCONTOUR_HTTP_PORT", "unknown_variable", "ONCONTOUR_HTTP_PORT"),
        ("ONCONTOUR_IMAGE_RETENTION_DAYS", "unknown_variable", "ONCONTOUR_IMAGE_RETENTION_DAYS"),
        ("ONCONTOUR_HTTP__PROT", "invalid_settings", "http.prot"),
        ("ONCONTOUR_ROUTES", "invalid_json_setting", "routes"),
    ],
)
def test_invalid_variable_is_refused(monkeypatch, name, expected_code, expected_key):
    monkeypatch.setenv(name, "x")
    with raises_code(expected_code, ConfigurationError, match=expected_key):
        load_settings()


def test_variable_sets_aliased_key_at_each_level(load_from_text, monkeypatch):
    monkeypatch.setenv("ONCONTOUR_KEEP_IMAGES_DAYS", "4")
    monkeypatch.setenv("ONCONTOUR_WORKER__LANES", "5")
    values = load_from_text("keep_images_days = 3\nworker.lanes = 2").model_dump(by_alias=True)
    assert (values["keep_images_days"], values["worker"]["lanes"]) == (4, 5)


@pytest.mark.parametrize(
    ("content", "expected_code", "expected_message"),
    [
        ("keep_images_days = 3".encode("utf-16"), "invalid_encoding", "(line 1). Save it as UTF-8"),
        ("keep_images_days = 3".encode("utf-16-le"), "invalid_encoding", "line 1"),
        ("\n# Zürich".encode("cp1252"), "invalid_encoding", "line 2"),
        (r'data_dir = "C:\Users\a"', "invalid_toml", "line 1"),
        (r'data_dir = "D:\scans"', "invalid_toml", "line 1"),
        (r'data_dir = "D:\temp"', "invalid_character", "data_dir"),
        (r'data_dir = "scans\new"', "invalid_settings", "line break"),
        (r"data_dir = 'D:\scans'", "invalid_settings", "Windows path"),
        ('data_dir = "$HOME/scans"', "invalid_settings", "only ~ is expanded"),
        ('data_dir = "/scans "', "invalid_settings", "spaces"),
        ("data_dir = /scans", "invalid_toml", "line 1"),
        (
            ROUTE + r'series_description = "\bCT"',
            "invalid_character",
            "routes.0.series_description",
        ),
        (ROUTE + 'series_description = "Thorax\xa0CT"', "invalid_character", "U+00A0"),
        ("[http]\napi_keys = { a = \u201chunter2\u201d }", "invalid_toml", "line 2"),
        ('default_model = "hunter2\u201d', "invalid_toml", "line 1"),
        ("keep_images_days\xa0= 3", "invalid_toml", "line 1, column 17"),
        ("[feedback]\nkeep_cases = True", "invalid_toml", "line 2"),
        ("[HTTP]\nport = 1", "invalid_settings", "no key 'HTTP'"),
        ('[runtime]\ndevice = "CPU"', "invalid_settings", "runtime.device: Input should be 'cpu'"),
    ],
)
def test_malformed_file_is_refused_with_cause(tmp_path, content, expected_code, expected_message):
    (tmp_path / "a.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    pattern = re.escape(expected_message)
    with raises_code(expected_code, ConfigurationError, match=pattern) as caught:
        load_settings(tmp_path / "a.toml")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["ONCONTOUR_CONFIG", "ONCONTOUR_SECRETS_DIR"])
def test_missing_source_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setenv(name, str(tmp_path / "missing"))
    with raises_code("file_unreadable", ConfigurationError, match="missing"):
        load_settings()


def test_whitespace_and_byte_order_mark_around_value_are_stripped(
    tmp_path, secrets_directory, monkeypatch
):
    (tmp_path / "a.toml").write_text("keep_images_days = 3")
    (secrets_directory / "HTTP__API_KEYS__A").write_text("k" * 16 + "\r\n", "utf-8-sig")
    for name, value in (
        ("CONFIG", f"{tmp_path}/a.toml "),
        ("SECRETS_DIR", f"{secrets_directory}\r"),
        ("DATA_DIR", f"{tmp_path} "),
        ("DICOM__HOST", "127.0.0.1 "),
        ("MODELS_DIR", " "),
    ):
        monkeypatch.setenv(f"ONCONTOUR_{name}", value)
    settings = load_settings()
    assert (
        settings.model_dump(by_alias=True)["keep_images_days"],
        settings.data_dir,
        settings.models_dir,
    ) == (3, tmp_path, None)
    assert settings.http.api_keys["a"].get_secret_value() == "k" * 16
    monkeypatch.setenv("ONCONTOUR_DATA_DIR", f'"{tmp_path}"')
    with pytest.raises(ConfigurationError, match="data_dir: has quotes"):
        load_settings()


@pytest.mark.parametrize(
    ("name", "encoding", "expected_code"),
    [
        ("database_url.txt", "utf-8", "unknown_secret_file"),
        ("database-url", "utf-8", "unknown_secret_file"),
        ("databse_url", "utf-8", "unknown_secret_file"),
        ("db", "utf-8", "unknown_secret_file"),
        (".database_url", "utf-8", "unknown_secret_file"),
        ("http__api_key", "utf-8", "invalid_settings"),
        ("database_url", "utf-16", "invalid_encoding"),
    ],
)
def test_unusable_secret_file_is_refused(secrets_directory, name, encoding, expected_code):
    (secrets_directory / name).write_text("postgresql://a:hunter2@127.0.0.1/c", encoding)
    pattern = name.replace("__", ".")
    with raises_code(expected_code, ConfigurationError, match=pattern) as caught:
        load_settings()
    assert "hunter2" not in str(caught.value)


def test_secrets_follow_links_and_ignore_hidden_files(tmp_path, secrets_directory):
    (secrets_directory / "..data").mkdir()  # as Kubernetes mounts a secret
    (secrets_directory / ".gitignore").touch()
    for name, directory in (
        ("http__port", secrets_directory / "..data"),
        ("dicom__port", tmp_path),
    ):
        (directory / name).write_text("2")
        (secrets_directory / name).symlink_to(directory / name)
    settings = load_settings()
    assert (settings.http.port, settings.dicom.port) == (2, 2)


def list_keys(model):
    """Return each key of `model`, with the model of its table or else None."""
    return {
        field.validation_alias or name: find_model(field.annotation)
        for name, field in model.model_fields.items()
    }


def find_model(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_model, get_args(annotation))), None)


def read_documented_keys():
    """Return the manual's rows by table and key. The top level's table is ""."""
    rows = {(table := ""): {}}
    for line in (ROOT / "docs/settings.md").read_text().splitlines():
        if heading := re.match(r"#+ .*`\[+(\w+)\]+`", line):
            rows[table := heading[1]] = {}
        elif line.startswith("|"):
            rows[table] |= dict.fromkeys(re.findall(r"`(\w+)`", line.split("|")[1]), line)
    return rows


def test_manual_lists_exactly_the_keys_of_each_table():
    documented, top_level = read_documented_keys(), list_keys(ServiceSettings)
    expected = {table: list_keys(top_level[table]) for table in documented if table}
    expected[""] = {key: model for key, model in top_level.items() if key not in documented}
    nested_names = defaultdict(set)
    for table, keys in expected.items():
        assert documented[table].keys() == keys.keys(), table
        for key, model in keys.items():
            if model:
                code_spans = " ".join(re.findall(r"`(.+?)`", documented[table][key]))
                nested_names[model].update(re.findall(r"\w+", code_spans))
    assert len(nested_names) >= 3  # TLS, a sender and a destination
    for model, names in nested_names.items():
        assert list_keys(model).keys() <= names
