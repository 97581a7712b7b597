"""The package caches that Crucible knows: where they are, and which of their entries never change."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from crucible.backends.sandbox.access_rules import CacheLayout
from crucible.backends.sandbox.cache_layers import get_cache_home
from crucible.utils.frozen import frozen_dataclass

_UV = ("uv", "uvx", "uv.lock")
_NODE = ("npm", "npx", "package.json")
_PNPM = ("pnpm", "pnpm-lock.yaml", "pnpm-workspace.yaml")
_YARN = ("yarn", "yarn.lock", ".yarnrc.yml")
_CARGO = ("cargo", "Cargo.toml")
_GO = ("go", "go.mod", "go.work")
_MAVEN = ("mvn", "mvnw", "pom.xml")
_GRADLE = ("gradle", "gradlew", "settings.gradle", "settings.gradle.kts")
_HOOKS = ("pre-commit", "prek", ".pre-commit-config.yaml")


@frozen_dataclass
class PackageCache:
    name: str
    default_path: str
    variable: str = ""  # Sets the cache's path.
    indicators: tuple[str, ...] = ()  # Programs and project files. Without one, only setup's writes persist.
    is_installed: bool = False  # The tool fails if the content is missing, instead of downloading it.


_CACHES = (
    PackageCache("uv", "{cache}/uv", "UV_CACHE_DIR", _UV),
    PackageCache("uv-python", "{data}/uv/python", "UV_PYTHON_INSTALL_DIR", _UV, is_installed=True),
    PackageCache("uv-tools", "{data}/uv/tools", "UV_TOOL_DIR", _UV, is_installed=True),
    PackageCache("pip", "{native_cache}/pip", "PIP_CACHE_DIR", ("pip", "tox", "nox", "requirements.txt")),
    PackageCache("poetry", "{native_cache}/pypoetry", "POETRY_CACHE_DIR", ("poetry", "poetry.lock")),
    PackageCache("pdm", "{native_cache}/pdm", "PDM_CACHE_DIR", ("pdm", "pdm.lock")),
    PackageCache("pre-commit", "{cache}/pre-commit", "PRE_COMMIT_HOME", _HOOKS),
    PackageCache("prek", "{cache}/prek", "PREK_HOME", _HOOKS),
    PackageCache("npm", "{home}/.npm", "npm_config_cache", _NODE),
    PackageCache("node-gyp", "{native_cache}/node-gyp", "npm_config_devdir"),
    PackageCache("corepack", "{cache}/node/corepack", "COREPACK_HOME", (*_PNPM, *_YARN)),
    PackageCache("pnpm", "{pnpm}/store", "pnpm_config_store_dir", _PNPM),
    PackageCache("pnpm-metadata", "{native_cache}/pnpm", "pnpm_config_cache_dir", _PNPM),
    PackageCache("yarn", "{native_cache}/yarn", "", _YARN),
    PackageCache("yarn-berry", "{home}/.yarn/berry", "YARN_GLOBAL_FOLDER", _YARN),
    PackageCache(
        "bun", "{home}/.bun/install/cache", "BUN_INSTALL_CACHE_DIR", ("bun", "bun.lock", "bun.lockb")
    ),
    PackageCache("deno", "{native_cache}/deno", "DENO_DIR", ("deno", "deno.json")),
    PackageCache("playwright", "{native_cache}/ms-playwright", "PLAYWRIGHT_BROWSERS_PATH", is_installed=True),
    PackageCache("cypress", "{native_cache}/Cypress", "CYPRESS_CACHE_FOLDER", is_installed=True),
    PackageCache("puppeteer", "{home}/.cache/puppeteer", "PUPPETEER_CACHE_DIR", is_installed=True),
    PackageCache("huggingface", "{cache}/huggingface/hub", "HF_HUB_CACHE", is_installed=True),
    PackageCache("torch", "{cache}/torch", "TORCH_HOME", is_installed=True),
    PackageCache("cargo-registry", "{cargo}/registry", "", _CARGO),
    PackageCache("cargo-git", "{cargo}/git", "", _CARGO),
    PackageCache("go-modules", "{go}/pkg/mod", "GOMODCACHE", _GO),
    PackageCache("go-checksums", "{go}/pkg/sumdb", "", _GO),
    PackageCache("go-build", "{native_cache}/go-build", "GOCACHE", _GO),
    PackageCache("maven", "{home}/.m2/repository", "", _MAVEN),
    PackageCache("maven-wrapper", "{home}/.m2/wrapper", "", _MAVEN),
    PackageCache("gradle", "{gradle}/caches", "", _GRADLE),
    PackageCache("gradle-wrapper", "{gradle}/wrapper", "", _GRADLE),
    PackageCache("nuget", "{home}/.nuget/packages", "NUGET_PACKAGES", ("dotnet",)),
    PackageCache("bundler", "{home}/.bundle/cache", "BUNDLE_USER_CACHE", ("bundle", "Gemfile")),
    PackageCache("composer", "{native_cache}/composer", "COMPOSER_CACHE_DIR", ("composer", "composer.json")),
    PackageCache("ccache", "{native_cache}/ccache", "CCACHE_DIR", ("ccache", "CMakeLists.txt")),
)
# These directories hold lock files, settings and credentials beside caches: (variable, path, indicators).
TOOL_HOMES = (
    ("CARGO_HOME", "~/.cargo", _CARGO),
    ("GRADLE_USER_HOME", "~/.gradle", _GRADLE),
    ("MAVEN_USER_HOME", "~/.m2", _MAVEN),
)
_FILE = r".*[^/]"
INSTALLED_LAYOUT = CacheLayout(r"[^./][^/]*/")
# Without an overlay, the user's other caches are not used.
LAYOUTS = {
    "uv": CacheLayout(
        r".*\.(?:rkyv|msgpack|whl)",
        r"(?!(?:wheels|simple|sdists|flat-index|interpreter)-v).*"
        r"|.*\.lock|sdists-.*/src/|sdists-v\d+/(?:editable|path)/",
        is_install_only=True,
        omitted_pattern=r"(?:archive|files)-v\d+/",  # The pointers are rewritten instead.
    ),
    "pip": CacheLayout(rf"http-v2/{_FILE}|.*\.whl", r"(?!http-v2/|wheels/).*"),
    "poetry": CacheLayout(rf"(?:artifacts|cache)/{_FILE}", r"(?!artifacts/|cache/).*|.*\.lock"),
    "pre-commit": CacheLayout(r"repo[^/]+/"),
    "npm": CacheLayout(
        rf"_cacache/content-v2/{_FILE}|_npx/[^/]+/node_modules/",
        r"(?!_cacache/).*|_cacache/tmp/",
        is_install_only=True,
    ),
    "corepack": CacheLayout(r"v\d+/[^/]+/[^/]+/"),
    "pnpm": CacheLayout(
        rf"v\d+/files/{_FILE}",
        r"v\d+/(?:links|projects|tmp)/",
        is_install_only=True,
        omitted_pattern=r".*\.db-(?:shm|wal)",
    ),
    "pnpm-metadata": CacheLayout(r".*\.jsonl?", r"dlx/", is_install_only=True),
    "yarn": CacheLayout(r"v\d+/npm-[^/]+/", r"v\d+/\.tmp/"),
    "yarn-berry": CacheLayout(r"cache/.*\.zip", r"(?!cache/).*"),
    "cargo-registry": CacheLayout(r"cache/.*\.crate|src/[^/]+/[^/]+/", r"index/github\.com-[^/]+/"),
    "go-modules": CacheLayout(r"cache/download/.*\.(?:zip|mod)|[^@]+@v[^/]+/", r"cache/vcs/|.*\.lock"),
    "go-build": CacheLayout(r"\w\w/\w+-[ad]/?", r"fuzz/"),
    "maven": CacheLayout(r"(?!.*-SNAPSHOT/).*\.(?:jar|pom|sha1)"),
    "gradle": CacheLayout(rf"modules-2/files-[^/]+/{_FILE}", r"(?!modules-2/).*|.*\.lock"),
    "gradle-wrapper": CacheLayout(r"dists/[^/]+/[^/]+/[^/]+/"),
    "nuget": CacheLayout(r"[^/]+/[^/]+/"),
}


def list_used_names(project: Path, command_words: Sequence[str]) -> set[str]:
    """Return the words of a command and the names of the files in `project`, which indicate its tools."""
    names = set(re.findall(r"[\w.-]+", " ".join(command_words)))
    with suppress(OSError):
        names.update(os.listdir(project))  # noqa: PTH208
    return names


def find_user_directories() -> dict[PackageCache, Path]:
    home, cache_home = Path.home(), get_cache_home()
    data_home = os.environ.get("XDG_DATA_HOME") or home / ".local/share"
    has_library = sys.platform == "darwin" and not os.environ.get("XDG_DATA_HOME")
    roots = {
        "home": home,
        "cache": cache_home,
        "native_cache": home / "Library/Caches" if sys.platform == "darwin" else cache_home,
        "data": data_home,
        "pnpm": os.environ.get("PNPM_HOME") or Path(home / "Library" if has_library else data_home, "pnpm"),
        "cargo": os.environ.get("CARGO_HOME") or home / ".cargo",
        "gradle": os.environ.get("GRADLE_USER_HOME") or home / ".gradle",
        "go": os.environ.get("GOPATH", "").partition(os.pathsep)[0] or home / "go",
    }
    configured_paths = {cache: os.environ.get(cache.variable, "") for cache in _CACHES}
    return {
        cache: Path(path if path.startswith("/") else cache.default_path.format_map(roots))
        for cache, path in configured_paths.items()
    }
