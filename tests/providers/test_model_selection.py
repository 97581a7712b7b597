import pytest

from crucible.config.schema import Config
from crucible.errors import UsageError
from crucible.providers.model_selection import NoModelError, list_available_models, select_model

OLLAMA = {"base_url": "http://127.0.0.1:9/v1", "models": [{"id": "qwen"}, {"id": "anthropic/claude-x"}]}
pytestmark = pytest.mark.usefixtures("environment")


def select_with_settings(size="large", override=None, **settings):
    return select_model(Config.model_validate(settings), size, override)


@pytest.mark.parametrize(
    ("variables", "providers", "provider", "payer"),
    [
        ("OPENAI_API_KEY GOOGLE_API_KEY", {}, "gemini", "$GOOGLE_API_KEY"),
        ("OPENAI_API_KEY ANTHROPIC_API_KEY", {}, "anthropic", "$ANTHROPIC_API_KEY"),
        ("OPENAI_API_KEY GEMINI_API_KEY", {"gemini": {"disable": True}}, "openai", "$OPENAI_API_KEY"),
        ("GEMINI_API_KEY", {"ollama": OLLAMA}, "ollama", "no key"),
        ("GEMINI_API_KEY", {"openai": {"api_key": "$UNSET"}}, "gemini", "$GEMINI_API_KEY"),
        ("GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_LOCATION", {}, "gemini", "Google Cloud project"),
        ("GOOGLE_CLOUD_PROJECT GOOGLE_CLOUD_LOCATION OPENAI_API_KEY", {}, "openai", "$OPENAI_API_KEY"),
        ("", {"openai": {"api_key": "$(exit 1)"}}, "openai", "providers.openai"),
    ],
)
def test_default_is_first_provider_with_credentials(environment, variables, providers, provider, payer):
    environment.env.update(dict.fromkeys(variables.split(), "some-value"))
    large, small = (
        select_with_settings(providers=providers),
        select_with_settings("small", providers=providers),
    )
    assert (large.account.id, small.account.id) == (provider, provider)
    assert payer in large.payer


def test_missing_provider_error_lists_setup_options(environment):
    environment.env["OPENAI_API_KEY"] = " "
    with pytest.raises(NoModelError, match=r"(?s)Export WORK_KEY.*GEMINI_API_KEY.*Claude Code.*Ollama"):
        select_with_settings(providers={"anthropic": {"api_key": "$WORK_KEY"}})


@pytest.mark.parametrize(
    ("override", "ref"),
    [
        ("GPT-4.1", "openai/gpt-4.1"),
        ("openai/brand-new", "openai/brand-new"),
        ("ollama", "ollama/qwen"),
        ("anthropic/claude-x", "ollama/anthropic/claude-x"),
        ("ollama/org/model:7b", "ollama/org/model:7b"),
    ],
)
def test_override_accepts_model_id_with_or_without_provider(environment, override, ref):
    environment.env["OPENAI_API_KEY"] = "some-value"
    assert select_with_settings(override=override, providers={"ollama": OLLAMA}).ref == ref


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"override": "gpt-4.l"}, 'did you mean "gpt-4.1"'),
        ({"override": "gpt-4.1"}, "Export OPENAI_API_KEY"),
        ({"models": {"large": {"provider": "olama"}}}, 'models.large.provider: "olama" is not a provider'),
        ({"providers": {"bare": {"base_url": "http://127.0.0.1:9"}}}, "bare lists no model"),
        ({"override": "x/y", "providers": {"x": {"type": "openai-compat"}}}, "Set providers.x.base_url"),
    ],
)
def test_invalid_selection_reports_cause(settings, expected_message):
    with pytest.raises(UsageError) as exc_info:
        select_with_settings(**settings)
    assert expected_message in str(exc_info.value)


def test_small_model_defaults_to_provider_of_large_model(environment):
    environment.env.update(GEMINI_API_KEY="some-value", OPENAI_API_KEY="some-value")
    config = Config.model_validate({"providers": {"ollama": OLLAMA}})
    small = select_model(config, "small", large_model=select_model(config, "large", "gpt-4.1"))
    assert small.ref == f"openai/{small.account.catalog.default_small_model_id}"
    assert (
        select_model(config, "small", large_model=select_model(config, "large", "ollama/big")).ref
        == "ollama/big"
    )
    assert (
        select_with_settings("small", models={"small": {"model": "gpt-4o-mini"}}).ref == "openai/gpt-4o-mini"
    )
    assert {model.account.id for model in list_available_models(config)} == {"ollama", "gemini", "openai"}


def test_context_window_override_preserves_prices_and_reduces_max_tokens(environment):
    environment.env["OPENAI_API_KEY"] = "some-value"
    model = select_with_settings(
        override="gpt-4.1", providers={"openai": {"models": [{"id": "gpt-4.1", "context_window": 32000}]}}
    )
    assert (model.context_window, model.max_tokens) == (32000, 8000)
    assert model.info.cost_per_1m_in == select_with_settings(override="gpt-4.1").info.cost_per_1m_in > 0
