"""Which hosts and ports the settings, the package managers and the agent CLIs allow."""

import json
from contextlib import suppress

import pytest
from pydantic import ValidationError

from crucible.analysis.check_log.network_errors import find_refused_ports, is_caused_by_denial
from crucible.backends.agent_endpoints import find_agent_endpoints
from crucible.backends.attempt_config import AttemptConfig
from crucible.backends.requests import ExecutionEnvironment
from crucible.backends.sandbox.network.dns import parse_query
from crucible.backends.sandbox.network.egress import EgressFilter, HostDeniedError
from crucible.backends.sandbox.network.packets import parse_packet
from crucible.backends.sandbox.network.registries import list_configured_hosts, list_default_hosts
from crucible.backends.sandbox.network.reserved_ports import reserve_host_port
from crucible.backends.sandbox.network.rules import AgentEndpoints, build_network_rules
from crucible.backends.sandbox.network.seatbelt import build_seatbelt_network_rules
from crucible.backends.settings import BackendSettings
from crucible.config.sandbox import Sandbox
from crucible.config.stations import Station
from crucible.utils.hosts import describe_denied_hosts, match_host

EXECUTION_ENVIRONMENT = ExecutionEnvironment("/worktree", "/checkout")


@pytest.mark.parametrize(
    ("pattern", "host", "is_match"),
    [
        ("example.com", "example.com", True),
        ("example.com", "api.example.com", False),
        ("example.com", "example.com.other.test", False),
        ("*.example.com", "a.b.example.com", True),
        ("*.example.com", "badexample.com", False),
        ("api.*.example.com", "api.eu.example.com", True),
        ("api.*.example.com", "api.a.b.example.com", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/24", "::ffff:192.0.2.7", True),
        ("192.0.2.0/24", "2001:db8::1", False),
    ],
)
def test_host_pattern(pattern, host, is_match):
    assert match_host([pattern], host) == is_match


@pytest.mark.parametrize(
    "settings",
    [
        {"network": ["https://example.com"]},
        {"network": ["example.com:443"]},
        {"network": "example.com"},
        {"host_ports": [0]},
        {"host_ports": 5432},
        {"host_ports": ["5432"]},
    ],
)
def test_invalid_setting_has_one_error(settings):
    with pytest.raises(ValidationError, match="should be") as error:
        Sandbox.model_validate(settings)

    assert error.value.error_count() == 1


@pytest.mark.parametrize("data", [b"", bytes(12) + b"\5ab", bytes(12) + b"\3a.b\0\0\1\0\1"])
def test_malformed_dns_query_is_ignored(data):
    assert parse_query(data) is None


def test_registries_come_from_config_and_base_but_not_from_other_urls(environment):
    package = {"resolved": "https://npm.test/a.tgz", "funding": {"url": "https://funding.test"}}
    base = environment.commit_files(
        {
            "web/package-lock.json": json.dumps({"packages": {"a": package}}, indent=2),
            "pyproject.toml": '[project.urls]\nHome = "https://home.test"\n'
            '[[tool.uv.index]]\nurl = "https://index.test/simple"\n',
            "requirements.txt": "--extra-index-url https://extra.test\nsix  # index: https://comment.test\n",
            "Cargo.lock": 'source = "registry+https://label.test/index"\nsource = "git+ssh://git@git.test/a"\n',
            "pom.xml": "<url>https://site.test</url>\n<repository>\n<url>https://maven.test</url>\n</repository>",
            "gradle/wrapper/gradle-wrapper.properties": "distributionUrl=https\\://gradle.test/a.zip\n",
        }
    )
    environment.commit_files({"uv.lock": 'url = "https://later.test/a.whl"\n'})
    (environment.home / ".npmrc").write_text(
        "@scope:registry=https://user:secret@scope.test/\nhttps-proxy=http://proxy.test:3128\n"
    )
    env = {**environment.env, "GOPROXY": "https://go.test,direct", "SERVICE_URL": "https://service.test"}

    hosts = list_configured_hosts(ExecutionEnvironment("", str(environment.repo), base=base), env)

    expected_names = {"npm", "index", "extra", "git", "maven", "gradle", "scope", "go"}
    assert {host.removesuffix(".test") for host in hosts if host.endswith(".test")} == expected_names


def test_installed_package_manager_reports_its_registry(environment):
    environment.env["npm_config_registry"] = "https://mirror.test/"

    assert "mirror.test" in list_default_hosts(None, environment.env)


def find_endpoints(program, env, **station):
    config = AttemptConfig("build", Station(**station), EXECUTION_ENVIRONMENT, BackendSettings(), True)
    return find_agent_endpoints(program, config, env)


def test_agent_gets_only_its_own_provider(environment):
    (environment.home / ".claude").mkdir()
    settings = {"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BASE_URL": "https://gateway.test"}}
    (environment.home / ".claude/settings.json").write_text(json.dumps(settings))
    catalog = {name: {"id": name, "api": f"https://{name}.test/v1", "models": {}} for name in ("one", "two")}
    (catalog_path := environment.root / "models.json").write_text(json.dumps(catalog))

    claude, codex = (find_endpoints(program, environment.env) for program in ("claude", "codex"))
    opencode = find_endpoints("opencode", {"OPENCODE_MODELS_PATH": str(catalog_path)}, model="two/model")

    assert claude.urls == ("https://gateway.test",) and opencode.urls == ("https://two.test/v1",)
    assert match_host(claude.hosts, "bedrock-runtime.us-east-1.amazonaws.com")
    assert not match_host(claude.hosts, "bucket.s3.amazonaws.com")
    assert match_host(codex.hosts, "auth.openai.com") and not match_host(codex.hosts, "api.anthropic.com")


@pytest.mark.parametrize(("is_running_tool", "expected_hosts"), [(False, []), (True, ["forge.test"])])
def test_agent_background_traffic_is_not_reported(is_running_tool, expected_hosts):
    agent = AgentEndpoints(optional_hosts=("telemetry.test",), background_hosts=("forge.test",))
    egress = EgressFilter(build_network_rules("routed", Sandbox(), EXECUTION_ENVIRONMENT, {}, agent), {})
    egress.is_running_tool = lambda: is_running_tool

    egress.record_denial("telemetry.test")
    egress.record_denial("forge.test")

    assert egress.denied_hosts == expected_hosts


@pytest.mark.parametrize(
    ("output", "is_cause"),
    [
        ("", True),
        ("GET https://api.test failed", True),
        ("getaddrinfo ENOTFOUND", True),
        ("assert 1 == 2", False),
    ],
)
def test_denial_explains_only_network_failures(output, is_cause):
    assert is_caused_by_denial(output, ["api.test"]) == is_cause


@pytest.mark.parametrize(
    ("settings", "is_cache_warmup", "expected_ports"),
    [
        ({}, False, {5432, 6379, 7001, 7002, 7003, 7004, 7005}),
        ({"host_ports": [7008, "!6379", "!7001"]}, False, {5432, 7002, 7003, 7004, 7005, 7008}),
        ({"host_ports": False}, False, set()),
        ({"readable": ["/run/docker.sock"]}, False, {5432, 6379, *range(7001, 7009)}),
        ({"host_ports": True}, True, {7004}),
    ],
)
async def test_host_ports_that_need_no_prompt(environment, settings, is_cache_warmup, expected_ports):
    base = environment.commit_files({"compose.yml": 'ports:\n  - "7001:80"\n', "README.md": "localhost:7006"})
    environment.commit_files({".env.example": "PORT=7007\n"})
    env = {"API_URL": "http://127.0.0.1:7002", "PGPORT": "7003", "PIP_INDEX_URL": "http://localhost:7004"}
    env |= {"CRUCIBLE_RESULT_T_1": "localhost:7008", "HOME": str(environment.home)}
    execution_environment = ExecutionEnvironment(
        "/worktree",
        str(environment.repo),
        base=base,
        allowed_hosts=("localhost:7005",),
        is_cache_warmup=is_cache_warmup,
    )
    egress = EgressFilter(build_network_rules("routed", Sandbox(**settings), execution_environment, env), env)
    allowed_ports = set()

    for port in (2375, 5432, 6379, *range(7001, 7009)):
        with suppress(HostDeniedError):
            await egress.authorize_host_port(port)
            allowed_ports.add(port)

    assert allowed_ports == expected_ports


@pytest.mark.parametrize("network", [True, ["*.test"]])
async def test_warmup_reaches_only_registries(environment, network):
    env = {"PIP_INDEX_URL": "https://index.test/simple", "HOME": str(environment.home)}
    execution_environment = ExecutionEnvironment("/worktree", "/checkout", is_cache_warmup=True)
    egress = EgressFilter(
        build_network_rules("proxied", Sandbox(network=network), execution_environment, env), env
    )

    hosts = ("index.test", "repo.maven.test", "staging.test")

    assert [await egress.is_allowed(host) for host in hosts] == [True, True, False]


def test_unforwarded_port_is_reported_with_its_setting():
    assert find_refused_ports("connect ECONNREFUSED 127.0.0.1:5432", [22, 5432]) == [5432]
    assert find_refused_ports("assert port:5432", [5432]) == []
    assert "`sandbox.host_ports`" in describe_denied_hosts(["localhost:5432"])


@pytest.mark.parametrize(
    ("host_ports", "expected_rules"),
    [
        (True, ["allow *", "deny 2375", "deny 2376", "deny 3128", "deny 8000"]),
        ([2375, "!6379"], ["allow *", "deny 2376", "deny 3128", "deny 6379", "deny 8000"]),
        (False, ["deny *", "deny 2375", "deny 2376", "deny 3128", "deny 8000"]),
    ],
)
def test_seatbelt_profile_allows_only_proxy_and_forwarded_ports(environment, host_ports, expected_rules):
    env = {"HTTPS_PROXY": "localhost:3128"}
    rules = build_network_rules("shared", Sandbox(host_ports=host_ports), EXECUTION_ENVIRONMENT, env)

    with reserve_host_port(8000):
        profile = build_seatbelt_network_rules(rules, has_network=True)

    assert profile[0] == "(deny network-outbound (remote ip))"
    assert profile[3:-1] == [
        '({} network-outbound (remote ip "localhost:{}"))'.format(*rule.split()) for rule in expected_rules
    ]
    assert profile[-1] == '(allow network-outbound (remote ip (param "PROXY")))'


def test_ipv4_packet_with_a_short_header_is_rejected():
    packet = bytes.fromhex("00001c000000004011") + bytes(18)
    assert parse_packet(b"\x45" + packet)
    assert parse_packet(b"\x43" + packet) is None
