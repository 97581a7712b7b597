import json
from pathlib import Path

import pytest

from crucible.config.interpolation import interpolate_argv, interpolate_text
from crucible.config.layers import MAX_CONFIG_BYTES, save_settings
from crucible.config.project import Flags, load_project
from crucible.errors import ConfigError


def load_with_config(environment, settings):
    data = settings if isinstance(settings, bytes) else json.dumps(settings).encode()
    (environment.repo / "crucible.json").write_bytes(data)
    return environment.load_project(trust=True)


def test_later_layers_merge_objects_and_replace_lists(environment):
    environment.configure(
        limits={"rounds": 1, "jobs": 1}, permissions={"allowed_tools": ["a", "b"]}, checks={"t": "one"}
    )
    save_settings({"limits": {"jobs": 2, "idle": "1m30s"}})
    environment.write_files(
        {
            ".crucible.json": json.dumps({"limits": {"rounds": 4}, "permissions": {"allowed_tools": ["c"]}}),
            "crucible.json": json.dumps({"limits": {"rounds": 5}, "checks": {"t": {"timeout": 9}}}),
            "sub/crucible.json": json.dumps({"stations": {"review": {"options": {"effort": "high"}}}}),
        }
    )

    project = load_project(Flags(cwd=environment.repo / "sub", trust=True, worktree=False))

    config = project.config
    assert (config.limits.rounds, config.limits.jobs, config.limits.idle) == (5, 2, 90)
    assert config.permissions.allowed_tools == ("c",)
    assert (config.checks["t"].command, config.checks["t"].timeout) == ("one", 9)
    assert (config.stations["review"].mode, config.stations["review"].options.effort) == ("plan", "high")
    assert (project.data_dir, config.options.worktree) == (environment.data_dir, False)


def test_user_directories_follow_environment_variables(environment):
    assert environment.run_crucible("dirs").stdout.split() == [
        f"{environment.home}/.config/crucible",
        f"{environment.home}/.local/share/crucible",
    ]
    environment.env.update(XDG_CONFIG_HOME="/x", CRUCIBLE_GLOBAL_DATA="/y")
    assert environment.run_json("dirs") == {"config": "/x/crucible", "data": "/y"}


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"limits": {"rounds": "many"}}, "limits.rounds: should be a valid integer"),
        ({"limits": {"idle": "soon"}}, 'limits.idle: should be seconds, or a duration such as "90s"'),
        ({"limits": {"round": 1}}, 'limits.round: is not a key; did you mean "rounds"?'),
        ({"Stations": {}}, 'Stations: is not a key; did you mean "stations"?'),
        ({"stations": {"build": {"backend": "cloud"}}}, "stations.build.backend: should be 'claude'"),
        ({"stations": {"x": {"backend": "command"}}}, "stations.x.command: is required"),
        ({"stations": {"a": {"extends": "b"}, "b": {"extends": "a"}}}, "creates an inheritance cycle"),
        ({"stations": {"a": {"prompt_file": "gone.md"}}}, "stations.a.prompt_file"),
        ({"routes": {"r": ["build", "reviw"]}}, 'routes.r: "reviw" is not a station'),
        ({"routes": {"r": ["ship", "build"]}}, "must come last"),
        ({"routes": {"r": [["build", "docs"]]}}, "in parallel"),
        ({"mcp": {"my_notes": {"command": "x"}}}, "mcp.my_notes: must not contain an underscore"),
        ({"checks": {"t": {"timeout": 1}}}, "checks.t.command: is required"),
        (
            {"workspace": {"forbidden_paths": ["!"]}},
            "workspace.forbidden_paths: invalid path pattern in '!'",
        ),
        ({"workspace": {"critical_paths": "{a,b}" * 10}}, "expands to more than 1000 patterns"),
        ({"docs": {"routes": {"!": "a.md"}}}, "docs.routes.!: invalid path pattern in '!'"),
        ({"stations": {"a": {"prompt_file": "~nobody-here/a.md"}}}, "file not found"),
        ({"stations": {"a" * 49: {}}}, ": should match pattern"),
        ({"limits": 3}, "limits: should be a valid dictionary. "),
        (b'{"limits": {"jobs": 1,}}', ":1:22 is not valid JSON"),
        (b'{"checks": {"t": "a", "t": "b"}}', 'duplicate key "t"'),
        (b"[]", "does not contain a JSON object"),
        (b"[" * 100_000, "cannot be read"),
        (b" " * (MAX_CONFIG_BYTES + 1), "exceeds"),
    ],
    ids=range(24),
)
def test_error_names_file_and_key(environment, settings, expected_message):
    with pytest.raises(ConfigError) as error:
        load_with_config(environment, settings)

    assert str(error.value).startswith(str(environment.repo / "crucible.json"))
    assert expected_message in str(error.value)


def test_enum_values_are_case_insensitive(environment):
    station = load_with_config(
        environment, {"stations": {"build": {"backend": "Codex ", "fallback": ["CLAUDE"]}}}
    ).config.stations["build"]

    assert (station.backend, station.fallback) == ("codex", ("claude",))


def test_unknown_key_without_close_match_is_warning(environment):
    environment.configure(telemetry=False)
    result = environment.run_crucible("task", "list")

    assert (result.returncode, "telemetry is not a known key" in result.stderr) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_supported(environment, encoding):
    (environment.repo / "audit.md").write_bytes("Regarde bien.\r\nDéjà.\r\n".encode("utf-8-sig"))
    text = '\r\n{\r\n"stations": {"audit": {"prompt_file": "audit.md"}}}\r\n\r\n'

    assert (
        load_with_config(environment, text.encode(encoding)).config.stations["audit"].prompt
        == "Regarde bien.\nDéjà."
    )


def test_prompt_file_front_matter_provides_station_settings(environment):
    (environment.repo / "audit.md").write_bytes(
        b"\xef\xbb\xbf\r\n---\r\nrole: judge\r\nmodel: big\r\n---\r\nLook.\r\n"
    )
    settings = {"stations": {"audit": {"prompt_file": "audit.md", "model": "small"}}}
    audit = load_with_config(environment, settings).config.stations["audit"]
    assert (audit.role, audit.model, audit.prompt) == ("judge", "small", "Look.")

    environment.write_files({"audit.md": "---\nrole: jduge\n---\nLook."})
    with pytest.raises(ConfigError, match=r"audit\.md: stations\.audit\.role"):
        load_with_config(environment, settings)


def test_front_matter_scalars_are_loaded_as_strings(environment):
    front_matter = "created: 2027-13-01\nupdated: 2027-01-01\nmodel: 4.10\nenv: {PORT: 80}\ngate: yes\nskill:"
    environment.write_files({"a.md": f"---\n{front_matter}\n---\nLook."})
    load_with_config(environment, {"stations": {"a": {"prompt_file": "a.md"}}}).record_trust()

    station = environment.load_project().config.stations["a"]
    assert (station.model, station.env, station.gate, station.skill) == ("4.10", {"PORT": "80"}, True, None)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (b"---\nrole: judge\nLook.", "is unterminated"),
        (b"---\nsteering: a: b\n---\nLook.", "is not valid YAML: mapping values are not allowed"),
        (b"# Audit\n\n---\nname: a\nrole: judge\n---\nLook.", "is not at the start of the file"),
        (b"\n", "contains no prompt"),
        ("Look.".encode("utf-16"), "Save it as UTF-8"),
        (b"x" * (MAX_CONFIG_BYTES + 1), "exceeds 1,000,000 bytes"),
    ],
    ids=range(6),
)
def test_invalid_station_file_is_rejected(environment, data, expected_message):
    (environment.repo / "a.md").write_bytes(data)

    with pytest.raises(ConfigError, match=expected_message):
        load_with_config(environment, {"stations": {"a": {"prompt_file": "a.md"}}})


def test_interpolated_command_times_out(monkeypatch):
    monkeypatch.setattr("crucible.config.interpolation._COMMAND_TIMEOUT_SECONDS", 0.01)

    with pytest.raises(ConfigError, match="The command in k timed out"):
        interpolate_text("$(exec sleep 600)", "k")


def test_station_role_defaults_from_mode_or_parent(environment):
    stations = {"a": {"options": {"mode": "plan"}}, "b": {}, "c": {"extends": "review", "model": "cheap"}}
    config = load_with_config(environment, {"stations": {**stations, "review": {"disabled": True}}}).config

    assert [config.stations[name].role for name in "abc"] == ["advise", "write", "judge"]
    assert (config.stations["c"].prompt, config.stations["c"].disabled) == (
        config.stations["review"].prompt,
        False,
    )


@pytest.mark.parametrize(
    "sample", sorted(Path(__file__).with_name("samples").iterdir()), ids=lambda path: path.name
)
def test_configs_for_go_implementation_load_without_warnings(environment, sample):
    assert load_with_config(environment, sample.read_bytes()).warnings == ()


def test_references_are_interpolated_on_first_use(environment):
    marker = environment.tmp / "ran"
    load_with_config(environment, {"providers": {"gemini": {"api_key": f"$(touch {marker})"}}})
    assert not marker.exists()

    environment.env["WHO"] = "you"
    assert interpolate_text("$WHO-${WHO}-$(echo $(echo hi))-$$5", "k") == "you-you-hi-$5"
    assert interpolate_argv(["$WHO", "-c", "echo $1"], "k") == ["you", "-c", "echo $1"]
    with pytest.raises(ConfigError, match=r"mcp\.x\.url uses \$NOPE, which is not set"):
        interpolate_text("$NOPE", "mcp.x.url")
    with pytest.raises(ConfigError, match="exited with code 3"):
        interpolate_text("$(exit 3)", "k")
