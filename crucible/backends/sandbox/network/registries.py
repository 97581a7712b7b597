"""Find the hosts of a project's package registries. The public functions block.

The project's files are read from the base commit, so a change cannot add a host. No registry is built in.
One on this machine is listed with its port.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from crucible.backends.requests import ExecutionEnvironment
from crucible.git.command import Git
from crucible.processes import get_environment_without_keys
from crucible.utils.files import read_text_or_empty
from crucible.utils.hosts import format_service, is_loopback_host, parse_url_endpoint

_URL_PATTERN = r"\b(?:https?|ssh|git)://[^\s\"'<>,|;)]+"
_VARIABLE_PATTERN = (
    r"(?i)(pip|uv|pdm|pipenv|poetry|npm_config|pnpm_config|yarn|bun|corepack|cargo|conda|bundle)_"
    r".*(index|registry|registries|repositories|find_links|mirror|channel|pypi).*"
    r"|go(proxy|sumdb)|rustup_dist_server|pub_hosted_url|hex_mirror|mvnw_repourl"
)
_INDEX_LINE = r"(?i)index|find-links|registry|git\+|^\s*url\s*=|[{,]\s*(url|git)\s*=|\s@\s|^\s*-[if]\s"
# By glob of a file in the base commit: the lines that name a source of packages, rather than a home page.
_PROJECT_LINE_PATTERNS = {
    ("package-lock.json", "npm-shrinkwrap.json", "yarn.lock"): r'^\s*"?(resolved|resolution)\b',
    ("pnpm-lock.yaml",): r"tarball:|repo:",
    ("bun.lock", "uv.lock", "pylock*.toml", "pixi.lock", "conda-lock.yml"): (
        r'\b(url|registry|index|git)\s*[=:]|- (conda|pypi):|^\s*"[^"]+": \["'
    ),
    ("poetry.lock", "pdm.lock", "Pipfile.lock", "pubspec.lock"): r'(^|[{,])\s*"?(url|git)"?\s*[=:]',
    ("Cargo.lock",): r'^source = "(sparse|git)\+',
    ("Gemfile.lock",): r"^\s*remote:",
    ("pyproject.toml",): r"index-url|find-links|git\+|^\s*url\s*=|[{,]\s*(url|git)\s*=",
    ("uv.toml", "Pipfile", "requirements*.txt", "requirements/*.txt"): _INDEX_LINE,
    (".npmrc", ".yarnrc", ".yarnrc.yml", "bunfig.toml", "pnpm-workspace.yaml", ".cargo/config.toml"): (
        r"(?i)registry|index|mirror|\burl\b|^\s*['\"]?@"
    ),
    ("gradle-wrapper.properties", "maven-wrapper.properties"): r"^(distribution|wrapper)Url",
    ("*.gradle", "*.gradle.kts"): r"\bmaven\b|\burl\b.*\buri\(",
    ("pom.xml",): r"<(?:pluginR|r)epository>",
    ("[Nn]u[Gg]et.[Cc]onfig",): r"<add\b",
}
# `{home}`, `{config}` and `{cargo}` are directories. Every URL in these files is a source of packages.
_USER_CONFIG_GLOBS = (
    *("{config}/pip/pip.conf", "{home}/.pip/pip.conf", "/etc/pip.conf", "/etc/xdg/pip/pip.conf"),
    *("{home}/Library/Application Support/pip/pip.conf", "{config}/uv/uv.toml", "/etc/uv/uv.toml"),
    *("{config}/pdm/config.toml", "{home}/.condarc", "{home}/.gemrc", "{home}/.bundle/config"),
    *("{home}/.npmrc", "{home}/.yarnrc", "{home}/.yarnrc.yml", "{home}/.bunfig.toml", "{config}/pnpm/rc"),
    *("{cargo}/config.toml", "{cargo}/config", "{config}/go/env", "{home}/.m2/settings.xml"),
    *("{home}/.gradle/init.gradle*", "{home}/.gradle/init.d/*", "{home}/.nuget/NuGet/NuGet.Config"),
)
_CONFIG_FILE_VARIABLES = (
    "PIP_CONFIG_FILE",
    "UV_CONFIG_FILE",
    "NPM_CONFIG_USERCONFIG",
    "npm_config_userconfig",
)
_IGNORED_LINE_PATTERN = (
    r"(?i)^\s*(#|;|//|<!--)|(?<![a-z])(https?[-_]?)?proxy\W*[=:\s]|xmlns|schemaLocation|\.xsd"
)
_PIP_DEFAULTS_SOURCE = """from pip._internal.models.index import PyPI
print(PyPI.simple_url, "https://" + PyPI.file_storage_domain)"""
_QUERY_TIMEOUT_SECONDS = 10
# Some tools cannot report their default registry. This classifies a host that is allowed, and allows none.
_REGISTRY_NAME_PATTERN = r"\b(?:crates|gradle|maven|nuget|packagist|yarnpkg)\."


def is_registry(host: str, environment: ExecutionEnvironment | None, env: Mapping[str, str]) -> bool:
    return (
        bool(re.search(_REGISTRY_NAME_PATTERN, host))
        or host in list_configured_hosts(environment, env)
        or host in list_default_hosts(environment, env)
    )


def list_configured_hosts(environment: ExecutionEnvironment | None, env: Mapping[str, str]) -> frozenset[str]:
    """Return the hosts in `env`, in the user's package manager config, and in the base's files."""
    values = [value for name, value in env.items() if re.fullmatch(_VARIABLE_PATTERN, name)]
    lines = [line for path in _list_user_config_paths(env) for line in read_text_or_empty(path).splitlines()]
    hosts = _extract_hosts([*values, *lines]) | _list_cargo_index_hosts(env)
    if environment and environment.base:
        hosts |= _list_base_hosts(environment.checkout, environment.base)
    return hosts


def list_default_hosts(environment: ExecutionEnvironment | None, env: Mapping[str, str]) -> frozenset[str]:
    """Ask the installed package managers, whose defaults are in no config file."""
    inherited_env = frozenset(get_environment_without_keys().items())
    queries = [("npm", "config", "get", "registry"), ("go", "env", "GOPROXY"), ("gem", "sources")]
    outputs = [_run_query(argv, inherited_env) for argv in queries]
    checksum_database = _run_query(("go", "env", "GOSUMDB"), inherited_env).partition("+")[0].strip()
    pip_outputs = (
        _run_query((interpreter, "-I", "-c", _PIP_DEFAULTS_SOURCE), inherited_env)
        for interpreter in (f"{sys.base_prefix}/bin/python3", "python3")
    )
    outputs += [next(filter(None, pip_outputs), ""), f"https://{checksum_database}"]
    return _extract_hosts(outputs) - {"off"}


@lru_cache(maxsize=32)
def _run_query(argv: tuple[str, ...], env_items: frozenset[tuple[str, str]]) -> str:
    """Run outside the project, whose config can make a package manager run the repository's code."""
    env = dict(env_items)
    search_path = os.pathsep.join(filter(os.path.isabs, os.get_exec_path(env)))
    if program := shutil.which(argv[0], path=search_path):
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                [program, *argv[1:]],
                cwd="/",
                env=env | {"npm_config_update_notifier": "false", "GOTOOLCHAIN": "local"},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                timeout=_QUERY_TIMEOUT_SECONDS,
            ).decode(errors="replace")
    return ""


@lru_cache(maxsize=32)
def _list_base_hosts(checkout: str, base: str) -> frozenset[str]:
    git, lines = Git(Path(checkout)), []
    for names, line_pattern in _PROJECT_LINE_PATTERNS.items():
        pathspecs = [f":(glob)**/{name}" for name in names]
        if names == ("pom.xml",):  # The URL is on a line after the element that gives its meaning.
            text = git.try_read("grep", "-hI", "-e", "", base, "--", *pathspecs) or ""
            lines += re.findall(rf"(?s){line_pattern}.*?<url>(.*?)</url>", text)
        else:
            text = git.try_read("grep", "-hIF", "//", base, "--", *pathspecs) or ""
            lines += filter(re.compile(line_pattern).search, text.replace("\\:", ":").splitlines())
    return _extract_hosts(lines)


def _list_user_config_paths(env: Mapping[str, str]) -> Iterator[Path]:
    home = env.get("HOME") or str(Path.home())
    config_home = env.get("XDG_CONFIG_HOME") or f"{home}/.config"
    for pattern in _USER_CONFIG_GLOBS:
        path = Path(pattern.format(home=home, config=config_home, cargo=_get_cargo_home(env)))
        yield from path.parent.glob(path.name)
    yield from (Path(env[name]) for name in _CONFIG_FILE_VARIABLES if env.get(name))


def _list_cargo_index_hosts(env: Mapping[str, str]) -> frozenset[str]:
    """Cargo cannot print its default registry, but stores each index that it has used as HOST-HASH."""
    urls = []
    for path in _get_cargo_home(env).glob("registry/index/*/config.json"):
        urls += [
            f"https://{path.parent.name.rpartition('-')[0]}",
            *re.findall(r'"dl":[^,]+', read_text_or_empty(path)),
        ]
    return _extract_hosts(urls)


def _get_cargo_home(env: Mapping[str, str]) -> Path:
    return Path(env.get("CARGO_HOME") or Path(env.get("HOME") or Path.home(), ".cargo"))


def _extract_hosts(lines: Iterable[str]) -> frozenset[str]:
    urls = (
        url
        for line in lines
        if not re.search(_IGNORED_LINE_PATTERN, re.sub(_URL_PATTERN, "", line))
        for url in re.findall(_URL_PATTERN, re.split(r"\s#", line)[0])
    )
    origins = {"/".join(url.split("/", 3)[:3]) for url in urls}
    endpoints = filter(None, map(parse_url_endpoint, origins))
    return frozenset(format_service(port) if is_loopback_host(host) else host for host, port in endpoints)
