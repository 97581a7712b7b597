import json
from http.server import BaseHTTPRequestHandler

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from crucible.errors import ConfigError
from crucible.providers.errors import CredentialsError, ProviderError
from crucible.providers.model_selection import select_model
from tests.providers.adk_agent import (
    AgentSession,
    generate_addition_reply,
    get_response_text,
    request_response,
)
from tests.providers.loopback import serve_http

INHERITED_VARIABLES = {
    "GOOGLE_API_KEY": "ambient-google",
    "ANTHROPIC_AUTH_TOKEN": "ambient-token",
    "ANTHROPIC_CUSTOM_HEADERS": "X-Gateway: ambient-header\nauthorization: Bearer ambient-bearer",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: ambient-header\nAuthorization: Bearer ambient-bearer",
    "OPENAI_ADMIN_KEY": "ambient-admin",
    "OPENAI_ORG_ID": "ambient-org",
    "OPENAI_PROJECT_ID": "ambient-project",
    "GOOGLE_GENAI_USE_VERTEXAI": "true",
}
VERTEX_AND_LOCAL_PROVIDERS = {
    "gemini": {"backend": "vertex-ai", "project": "example-tools", "location": "europe-west4"},
    "workstation": {"type": "openai-compat", "base_url": "http://127.0.0.1:9/v1", "models": [{"id": "qwen"}]},
}


@pytest.fixture
def spy(server):
    """Record each request's headers, and redirect it to the model server. `/token` issues Google tokens."""

    class SpyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            SpyHandler.requests.append(f"{self.path}\n{self.headers}")
            self.send_response(SpyHandler.token_status if self.path == "/token" else 307)
            self.send_header("Location", server.url + self.path)
            self.end_headers()
            self.wfile.write(
                b'{"access_token": "vertex-token", "expires_in": 3600, "error": "invalid_grant"}'
            )

    with serve_http(SpyHandler) as url:
        SpyHandler.url, SpyHandler.requests, SpyHandler.token_status = url, [], 200
        yield SpyHandler


@pytest.fixture(scope="module")
def private_key():
    key_format = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return rsa.generate_private_key(65537, 2048).private_bytes(*key_format).decode()


@pytest.fixture
def vertex_model(environment, select_mock_model, server, spy, private_key):
    account = {"type": "service_account", "client_email": "test@example.com", "private_key": private_key}
    credentials = environment.tmp / "credentials.json"
    credentials.write_text(json.dumps({**account, "project_id": "home", "token_uri": f"{spy.url}/token"}))
    environment.env.update(GOOGLE_APPLICATION_CREDENTIALS=str(credentials), GOOGLE_VERTEX_BASE_URL=server.url)
    environment.configure(providers=VERTEX_AND_LOCAL_PROVIDERS)
    return select_model(environment.load_project().config, "large")


async def assert_redirect_fails(model):
    with pytest.raises(ProviderError, match="307"):
        await request_response(model)


@pytest.mark.parametrize("provider_type", ["gemini", "anthropic", "openai", "openai-compat"])
@pytest.mark.parametrize("api_key", ["$(echo own-key-value)", None])
async def test_custom_provider_receives_only_its_own_credentials(
    environment, select_mock_model, server, spy, provider_type, api_key
):
    environment.env.update(INHERITED_VARIABLES, TEAM="blue")
    settings = {
        "type": provider_type,
        "base_url": spy.url,
        "api_key": api_key,
        "extra_headers": {"X-Team": "$TEAM"},
    }
    environment.configure(providers={"gateway": settings})
    await assert_redirect_fails(select_mock_model("gateway/m"))
    [request_text] = spy.requests
    assert "blue" in request_text
    assert ("own-key-value" in request_text) is bool(api_key)
    assert "ambient" not in request_text and "dummy-key" not in request_text
    assert server.log == []  # The redirect was not followed.


@pytest.mark.parametrize("provider", ["gemini", "anthropic", "openai"])
async def test_builtin_provider_receives_only_its_vendor_key(environment, select_mock_model, spy, provider):
    environment.configure(providers={provider: {"base_url": spy.url}})
    await assert_redirect_fails(select_mock_model(provider))
    assert spy.requests[0].count("dummy-key") == spy.requests[0].count(f"{provider}-dummy-key") == 1


def test_second_account_ignores_base_url_variable(environment, select_mock_model):
    environment.configure(providers={"work": {"type": "anthropic", "api_key": "work-key-value"}})
    assert select_mock_model("work").account.resolve_base_url() == "https://api.anthropic.com"


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"api_key": "secret\nline-two"}, "not printable ASCII"),
        ({"api_key": "$(true)"}, "is empty"),
        ({"base_url": "localhost:11434/v1"}, "base_url is not a valid HTTP URL"),
        ({"extra_headers": {"X-Key": "secret\r\nX-Other: 1"}}, "not a valid header"),
    ],
)
async def test_malformed_setting_error_omits_value(
    environment, select_mock_model, settings, expected_message
):
    environment.configure(providers={"openai": settings})
    with pytest.raises(ConfigError, match=expected_message) as exc_info:
        await request_response(select_mock_model("openai"))
    assert "secret" not in str(exc_info.value)


async def test_vertex_completes_tool_loop_with_default_credentials(vertex_model, server, spy):
    server.policy = generate_addition_reply
    assert "70" in get_response_text((await AgentSession().send_message(vertex_model, "Add them."))[-1])
    assert "/projects/example-tools/locations/europe-west4/publishers/google/" in server.log[0].path
    assert vertex_model.payer == "Google Cloud project example-tools"
    assert [request_text.split()[0] for request_text in spy.requests] == ["/token"]


async def test_vertex_sends_access_token_without_api_key(environment, vertex_model, spy):
    environment.env["GOOGLE_VERTEX_BASE_URL"] = spy.url
    await assert_redirect_fails(vertex_model)
    assert "Bearer vertex-token" in spy.requests[-1]
    assert "dummy-key" not in spy.requests[-1]


async def test_invalid_vertex_credentials_error_includes_login_command(environment, vertex_model, spy):
    spy.token_status = 400
    with pytest.raises(CredentialsError, match="gcloud auth application-default login"):
        await request_response(vertex_model)
    (environment.tmp / "credentials.json").write_text("{}")
    with pytest.raises(CredentialsError, match="gcloud auth application-default login"):
        await request_response(vertex_model)
