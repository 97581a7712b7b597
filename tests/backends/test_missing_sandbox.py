"""Without a sandbox, the operator is told why, and how to get one."""

from crucible.backends.sandbox.remedies import find_sandbox_remedy


def test_remedy_names_package_and_apparmor_profile(environment):
    (environment.root / "kernel").mkdir()
    (environment.root / "kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    (environment.bin / "bwrap").unlink(missing_ok=True)
    (environment.bin / "apt-get").touch(0o755)
    environment.env["PATH"] = str(environment.bin)

    remedy = find_sandbox_remedy(environment.root)

    assert remedy.startswith("Run: sudo apt-get install bubblewrap\n")
    assert remedy.endswith("sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict")


def test_run_reports_cause_and_remedy(scripted_project, environment):
    (environment.bin / "bwrap").unlink(missing_ok=True)
    (environment.bin / "bwrap").write_text("#!/bin/sh\necho 'uid map: denied' >&2; exit 1\n")
    (environment.bin / "bwrap").chmod(0o755)

    environment.run_crucible("task", "add", "--route", "quick", "Fix add.")

    process = environment.run_crucible("work")

    output = " ".join((process.stdout + process.stderr).split())
    assert output.count("There is no sandbox") == 1 and "uid map: denied" in output
    assert " ".join(find_sandbox_remedy().split()) in output
