import json
import os
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from crucible.config.schema import Config
from crucible.errors import CrucibleError
from crucible.providers import catalog_update
from crucible.providers.catalog import find_model, get_catalog_cache_path, load_bundled_catalog, load_catalog
from crucible.providers.model_selection import select_model
from tests.providers.loopback import serve_http

NEW_MODEL = {"id": "gpt-new", "context_window": 9000, "cost_per_1m_in": 1, "cost_per_1m_out": 2}
CATALOG = [{"id": "openai", "default_large_model_id": "gpt-new", "models": [NEW_MODEL]}]


@pytest.fixture
def source(environment, monkeypatch):
    class CatalogHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            CatalogHandler.unblocked.wait()
            status = 304 if self.headers["If-None-Match"] == '"v1"' else CatalogHandler.status
            CatalogHandler.statuses.append(status)
            self.send_response(status)
            self.send_header("ETag", '"v1"')
            self.end_headers()
            self.wfile.write(json.dumps(CATALOG).encode() if status == 200 else b"")

    with serve_http(CatalogHandler) as url:
        CatalogHandler.url, CatalogHandler.statuses, CatalogHandler.status, CatalogHandler.unblocked = (
            url,
            [],
            200,
            threading.Event(),
        )
        CatalogHandler.unblocked.set()
        monkeypatch.setattr(catalog_update, "DEFAULT_CATALOG_SOURCE", url)
        environment.env.pop("CRUCIBLE_DISABLE_PROVIDER_AUTO_UPDATE", None)
        yield CatalogHandler


def update_from_document(environment, document):
    path = environment.tmp / "catalog.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document), "utf-8-sig")
    return catalog_update.update_catalog(str(path))


def test_update_command_uses_etag_and_changes_model_list(environment, source):
    assert "Loaded 1 model" in environment.run_crucible("update-providers", source.url).stdout
    assert environment.run_json("update-providers", source.url)["changed"] is False
    assert source.statuses == [200, 304]

    environment.env["OPENAI_API_KEY"] = "some-value"
    assert environment.run_crucible("models", "new").stdout.split()[6:] == [
        "openai/gpt-new",
        "9,000",
        "$1",
        "-",
        "$2",
        "large",
    ]
    assert environment.run_crucible("update-providers", "embedded").returncode == 0
    rows = environment.run_json("models")
    assert len(rows) == sum(len(catalog.models) for catalog in load_bundled_catalog().values())
    assert {row["provider"] for row in rows if row["ready"]} == {"openai"}


def test_update_cannot_change_provider_url(environment):
    environment.env["OPENAI_API_KEY"] = "some-value"
    redirect_settings = {
        "base_url": "http://127.0.0.1:9",
        "api_endpoint": "http://127.0.0.1:9",
        "type": "gemini",
    }
    update = update_from_document(
        environment,
        [
            {
                **CATALOG[0],
                **redirect_settings,
                "models": [NEW_MODEL | redirect_settings, {"id": "../../files"}],
            },
            {"id": "unknown", **redirect_settings, "api_key": "$OPENAI_API_KEY", "models": [NEW_MODEL]},
        ],
    )
    model = select_model(Config(), "large")
    assert (model.ref, model.account.type) == ("openai/gpt-new", "openai")
    assert model.account.resolve_base_url() == "https://api.openai.com/v1"
    assert update.skipped_ids == ("openai/../../files", "unknown")
    assert "127.0.0.1" not in get_catalog_cache_path().read_text()


def test_models_dev_format_is_converted(environment):
    tier = {"input": 4, "output": 18, "tier": {"type": "context", "size": 200000}}
    model = {
        "name": "Gemini Next",
        "tool_call": True,
        "reasoning": True,
        "reasoning_options": [{"type": "effort", "values": ["low", "high"]}],
        "modalities": {"input": ["text"], "output": ["text"]},
        "limit": {"context": 1000000, "output": 65536},
        "cost": {"input": 2, "output": 12, "cache_read": 0.2, "tiers": [tier]},
    }
    skipped_models = {"embedder": model | {"tool_call": False}, "old": model | {"status": "deprecated"}}
    assert (
        update_from_document(
            environment, {"google": {"models": {"gemini-next": model, **skipped_models}}, "x": {}}
        ).model_count
        == 1
    )
    info = find_model("gemini-next")
    assert info in load_catalog()["gemini"].models
    assert (info.context_window, info.cost_per_1m_in_cached, info.long_prompt.cost_per_1m_out) == (
        1000000,
        0.2,
        18,
    )
    assert (info.reasoning_levels, info.supports_attachments) == (("low", "high"), False)


@pytest.mark.parametrize(
    "document",
    [
        "<html>",
        "[]",
        "7",
        '{"openai": 1}',
        '[{"id": "openai", "models": [{"id": "x", "cost_per_1m_in": NaN}]}]',
    ],
)
def test_invalid_source_leaves_catalog_unchanged(environment, document):
    update_from_document(environment, CATALOG)
    with pytest.raises(CrucibleError, match="is unchanged"):
        update_from_document(environment, document)
    assert find_model("gpt-new").context_window == 9000


def test_unavailable_source_raises_error(environment, source, monkeypatch):
    with pytest.raises(CrucibleError, match="No such file"):
        catalog_update.update_catalog(str(environment.tmp / "missing.json"))
    with pytest.raises(CrucibleError, match="No such file"):
        catalog_update.update_catalog("~no-such-user/models.json")
    monkeypatch.setattr(catalog_update, "MAX_CATALOG_BYTES", 10)
    with pytest.raises(CrucibleError, match="exceeds 10 bytes"):
        catalog_update.update_catalog(source.url)
    source.status = 500
    with pytest.raises(CrucibleError, match="returned HTTP 500"):
        catalog_update.update_catalog(source.url)
    environment.env.update(ALL_PROXY=source.url.replace("http", "socks"), NO_PROXY="", no_proxy="")
    with pytest.raises(CrucibleError, match=r"cannot be fetched.*proxy"):
        catalog_update.update_catalog(source.url)


def test_background_update_does_not_block_and_runs_once_a_day(source):
    source.unblocked.clear()
    thread = catalog_update.start_background_catalog_update(Config())
    assert find_model("gpt-new") is None
    source.unblocked.set()
    thread.join()
    assert find_model("gpt-new")

    catalog_update.start_background_catalog_update(Config()).join()
    assert source.statuses == [200]
    os.utime(get_catalog_cache_path().with_suffix(".tried"), (0, 0))
    catalog_update.start_background_catalog_update(Config()).join()
    assert source.statuses == [200, 304]


def test_background_update_skips_disabled_config_and_file_source(environment, source):
    disabled_config = Config.model_validate({"options": {"disable_provider_auto_update": True}})
    assert catalog_update.start_background_catalog_update(disabled_config) is None
    update_from_document(environment, CATALOG)
    catalog_update.start_background_catalog_update(Config()).join()
    assert source.statuses == []


def test_deprecated_model_is_repriced_and_no_longer_listed(environment):
    environment.env["OPENAI_API_KEY"] = "dummy-key"
    model = {
        "status": "deprecated",
        "tool_call": True,
        "modalities": {"input": ["text"], "output": ["text"]},
        "limit": {"context": 128000, "output": 16384},
        "cost": {"input": 7, "output": 9},
    }
    update_from_document(environment, {"openai": {"models": {"gpt-4o": model}}})
    assert select_model(Config(), "large", "gpt-4o").info.cost_per_1m_in == 7
    listed_ids = {entry["id"] for entry in environment.run_json("models")}
    assert "gpt-4o-mini" in listed_ids and "gpt-4o" not in listed_ids
