import json
import subprocess

import pytest

from tests.support.isolated_environment import CRUCIBLE


@pytest.fixture
def log_path(environment):
    path = environment.data_dir / "logs/crucible.log"
    path.parent.mkdir(parents=True)
    return path


def test_missing_log_is_reported_on_stderr(environment):
    result = environment.run_crucible("logs")
    assert (result.returncode, result.stdout) == (0, "") and "no log yet" in result.stderr


def test_tail_includes_rotated_files(environment, log_path):
    log_path.with_name("crucible.log.1").write_text("".join(f"line {number}\n" for number in range(1500)))
    log_path.write_text("2027-01-02 10:00:00,000 ERROR crucible.engine: It broke\n")
    lines = environment.run_crucible("logs").stdout.splitlines()
    assert (len(lines), lines[0]) == (1000, "line 501")
    older, newest = map(json.loads, environment.run_crucible("logs", "-t", "2", "--json").stdout.splitlines())
    assert older == {"message": "line 1499"} and (newest["level"], newest["message"]) == ("ERROR", "It broke")


def test_follow_continues_after_rotation(environment, log_path):
    log_path.write_text("old\nfirst\n")
    command = [*CRUCIBLE, "logs", "-f", "-t", "1"]
    with subprocess.Popen(
        command, cwd=environment.repo, env=environment.env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout.readline() == "first\n"
            with log_path.open("a") as file:
                file.write("second\n")
            log_path.rename(log_path.with_name("crucible.log.1"))
            log_path.write_text("third\n")
            assert [process.stdout.readline() for _ in range(2)] == ["second\n", "third\n"]
        finally:
            process.kill()
