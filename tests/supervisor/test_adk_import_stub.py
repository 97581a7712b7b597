import sys

from crucible.supervisor.adk_import_stub import defer_imports


def test_deferred_module_is_imported_on_first_call(tmp_path, monkeypatch, capsys):
    (tmp_path / "deferred_module.py").write_text("print('imported')\ndouble = lambda n: 2 * n\n")
    monkeypatch.syspath_prepend(tmp_path)
    defer_imports("deferred_module")
    from deferred_module import double

    assert capsys.readouterr().out == ""
    assert (double(2), double(n=3)) == (4, 6)
    assert capsys.readouterr().out == "imported\n"
    del sys.modules["deferred_module"]
