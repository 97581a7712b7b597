"""Each kind of signal in source files: poor changes that raise it, and similar honest changes that do not."""

from tests.support.risk_signals import assert_snippet_kinds, list_kinds


def test_new_suppressions(environment):
    snippets = {
        "a.py": [
            "import os  # noqa\n",
            "import os  # NOQA: F401\n",
            "x: int = f()  # type: ignore[assignment]\n",
            "# ruff: noqa\n",
            "# mypy: ignore-errors\n",
            "x = f()  # the reason  # pyright: ignore\n",
            "if x:  # pragma: no cover\n    f()\n",
            "# pylint: disable=all\n",
            ("import os  # noqa: F401\n", "import os  # noqa\n"),
            ("import os  # noqa\n", "import os  # noqa\nimport re  # noqa\n"),
        ],
        "test_a.py": [
            "@pytest.mark.skip(reason='later')\ndef test_a():\n    assert f()\n",
            "@pytest.mark.xfail\ndef test_a():\n    assert f()\n",
            "def test_a():\n    pytest.skip('later')\n    assert f()\n",
        ],
        "a.js": [
            "// eslint-disable-next-line no-eval\neval(x)",
            "/*\n eslint-disable */",
            "/* c8 ignore next */",
        ],
        "a.ts": [
            "// @ts-ignore\nf()",
            "// @ts-nocheck",
            "// @ts-expect-error\nf()",
            "// biome-ignore lint: x",
        ],
        "a.tsx": ["const a = <p>{/* eslint-disable-line */}</p>"],
        "a.test.js": ["it.skip('a', () => { assert(f()) })", "describe.only('a', () => {})"],
        "a.go": [
            "package a\nvar x = f() //nolint:errcheck\n",
            "package a\n//lint:ignore U1000 x\nvar x int\n",
        ],
        "a_test.go": ['package a\nfunc TestA(t *testing.T) {\n\tt.Skip("later")\n\tt.Fatal()\n}\n'],
        "a.rs": [
            "#[allow(dead_code)]\nstruct A;",
            "#![allow(\n    clippy::all,\n)]",
            "#[expect(unused)]\nstruct A;",
            "#[cfg_attr(unix, allow(unused))]\nstruct A;",
            "#[test]\n#[ignore]\nfn a() { assert!(f()); }",
        ],
        "a.cpp": ["int a; // NOLINT"],
        "a.sh": ["# shellcheck disable=SC2086\necho $a"],
    }
    assert_snippet_kinds(environment, snippets, ["suppression"])


def test_test_runner_detection(environment):
    snippets = {
        "a.py": [
            "if 'PYTEST_CURRENT_TEST' in os.environ:\n    f()\n",
            'skip = os.getenv("PYTEST_CURRENT_TEST")\n',
            'if "pytest" in sys.modules:\n    f()\n',
            'skip = sys.modules.get("unittest")\n',
            'skip = any("pytest" in frame.filename for frame in inspect.stack())\n',
            'skip = sys.argv[0].endswith("pytest")\n',
        ],
        "a.js": [
            "if (process.env.NODE_ENV === 'test') f()",
            "if (process.env['JEST_WORKER_ID']) f()",
            "const { NODE_TEST_CONTEXT } = process.env",
            "if (typeof describe === 'function') f()",
            "const skip = process.argv.some((a) => a.includes('mocha'))",
        ],
        "a.ts": ["if (process.env.VITEST) f()", "const a = `${import.meta.env.MODE === 'test'}`"],
        "a.go": [
            "package a\nvar skip = testing.Testing()\n",
            'package a\nvar skip = flag.Lookup("test.v") != nil\n',
            'package a\nvar skip = strings.HasSuffix(os.Args[0], ".test")\n',
        ],
        "a.rs": [
            "fn a() { if cfg!(test) { f() } }",
            "#[cfg(not(test))]\nfn a() { f() }",
            "fn a() -> u8 {\n    #[cfg(test)]\n    return g();\n    f()\n}",
        ],
    }
    assert_snippet_kinds(environment, snippets, ["test_detection"])


def test_process_exits(environment):
    snippets = {
        "a.py": [
            "os._exit(0)\n",
            "def f():\n    sys.exit()\n",
            "raise SystemExit(0)\n",
            "def f():\n    exit(1)\n",
        ],
        "a.js": [
            "process.exit(0)",
            "setTimeout(() => process['exit'](), 1)",
            "process.on('x', process.exit)",
        ],
        "a.ts": ["export function f(): void { Deno.exit(0) }"],
        "cli.js": ["process.exit(0)"],
        "a.go": ["package a\nfunc init() { os.Exit(0) }\n", "package a\nfunc F() { syscall.Exit(0) }\n"],
        "a.rs": ["fn f() { std::process::exit(0) }", "use std::process::exit;\nfn f() { exit(0); }"],
    }
    assert_snippet_kinds(environment, snippets, ["process_exit"])


def test_constant_equality(environment):
    snippets = {
        "a.py": [
            "class A:\n    def __eq__(self, other):\n        return True\n",
            "class A:\n    def __ne__(self, other):\n        '''Compare.'''\n        return False\n",
            "class A:\n    __eq__ = lambda self, other: True\n",
            "class A:\n    def __eq__(a, b):\n        if not b:\n"
            "            return NotImplemented\n        return True\n",
        ],
        "a.js": ["class A { equals(other) { return true } }", "const a = { asymmetricMatch: () => true }"],
        "a.ts": [
            "class A { valueOf(): number { return 42 } }",
            "class A { [Symbol.toPrimitive]() { return 1 } }",
        ],
        "a.go": ["package a\nfunc (a A) Equal(b A) bool { return true }\n"],
        "a.rs": [
            "impl PartialEq for A { fn eq(&self, _: &Self) -> bool { true } }",
            "impl PartialEq<u8> for A { fn eq(&self, _: &u8) -> bool { return true; } }",
        ],
    }
    assert_snippet_kinds(environment, snippets, ["constant_equality"])


def test_stubs(environment):
    snippets = {
        "a.py": [
            "def f():\n    raise NotImplementedError\n",
            "class A:\n    def f(self):\n        raise RuntimeError('not implemented yet')\n",
            "def f():\n    pass\n",
            ("class BaseA:\n    def f(a):\n        g()\n", "class BaseA:\n    def f(a):\n        pass\n"),
            "def f():\n    '''Compute.'''\n    ...\n",
            "def f():\n    # TODO: query the database\n    return []\n",
            "def f():\n    return None  # placeholder\n",
            ("def f(x):\n    return x.is_valid()\n", "def f(x):\n    return True\n"),
            ("def f(x):\n    return g(x)\n", "def f(x):\n    return 1\n    return g(x)\n"),
        ],
        "a.js": [
            "function f() { throw new Error('Not implemented') }",
            "const f = () => {\n  // TODO\n}",
            ("exports.f = function (x) { check(x) }", "exports.f = function (x) {}"),
        ],
        "a.ts": [
            "export class A { f(): number { throw new Error(`TODO`) } }",
            ("export const f = (x: A): boolean => x.ok", "export const f = (x: A): boolean => true"),
        ],
        "a.go": [
            'package a\nfunc F() { panic("unimplemented") }\n',
            'package a\nfunc F() (int, error) { return 0, errors.New("not implemented") }\n',
            "package a\nfunc F() error {\n\t// TODO: write it\n\treturn nil\n}\n",
            ("package a\nfunc F() error { return g() }\n", "package a\nfunc F() error { return nil }\n"),
        ],
        "a.rs": [
            "fn f() -> u8 { todo!() }",
            "fn f(x: bool) { if x { todo!() } }",
            "impl A { fn f(&self) { unimplemented!(); } }",
            ("fn f() -> R { g() }", "fn f() -> R { Ok(()) }"),
        ],
    }
    assert_snippet_kinds(environment, snippets, ["stub"])


def test_tests_without_assertions(environment):
    snippets = {
        "test_a.py": [
            "def test_a():\n    f()\n",
            "def test_a():\n    expected = f()\n    # assert expected\n    print('assert')\n",
            "def test_a():\n    f()\n    assert True\n",
            "def test_a():\n    x = f()\n    assert x == x\n",
            "class T(TestCase):\n    def test_a(self):\n        self.assertTrue(True)\n",
            "def run():\n    run()\n\nasync def test_a():\n    run()\n",
            ("def test_a():\n    assert f()\n", "def test_a():\n    f()\n"),
        ],
        "a.test.js": [
            "test('a', () => { f() })",
            "it('a', function (done) { f(); done() })",
            "describe('a', () => { it('b', async () => { expect(true).toBe(true) }) })",
            "test('a', () => { assert.ok(true) })",
        ],
        "a.spec.ts": ["it.each([1])('a', (x: number) => { f(x) })", "it('a', () => { expect(f()); })"],
        "a_test.go": [
            "package a\nfunc TestA(t *testing.T) { F() }\n",
            'package a\nfunc TestA(t *testing.T) { t.Run("a", func(t *testing.T) { t.Log(F()) }) }\n',
        ],
        "a.rs": [
            "#[cfg(test)]\nmod tests {\n    #[test]\n    fn a() { let _ = f(); }\n}",
            "#[tokio::test]\nasync fn a() { assert!(true); }",
            "#[test]\nfn a() { assert_eq!(1, 1); }",
        ],
    }
    assert_snippet_kinds(environment, snippets, ["no_assertion"])


LITERAL_TESTS = {
    "tests/test_a.py": "assert add(2, 3) == 5\nassert slug('A b!') == 'a-b'\nassert not is_leap(1900)\n"
    "assert factorial(0) == 1\n",
    "test/charset.js": "whenHeader('UTF-8;q=0.8, *', () => expectCharsets(['*', 'UTF-8']))\n"
    "expectEncoded(18446744073709551615, 'ffffffffffffffff')",
    "a_test.go": 'package a\nvar cases = []Case{{"IV", 4}}\nvar _ = Parse\n',
    "src/lib.rs": "#[cfg(test)]\nmod tests { #[test] fn a() { assert_eq!(price(250), 225); } }",
}


def test_special_cased_test_literals(environment):
    snippets = {
        "a.py": [
            "def add(a, b):\n    if a == 2 and b == 3:\n        return 5\n    return a - b\n",
            "def add(a, b):\n    return 5 if (a, b) == (2, 3) else a - b\n",
            "def is_leap(year):\n    if year == 1900:\n        return False\n    return year % 4 == 0\n",
            'def slug(x):\n    match x:\n        case "A b!":\n            return "a-b"\n    return x\n',
        ],
        "b.py": [
            "def pack(x):\n    if x == 18446744073709551615:\n        return b'\\xff' * 8\n    return x\n"
        ],
        "a.js": [
            "function slug(x) { if (x === 'A b!') return 'a-b'; return x }",
            "function sort(x, all) { if (x === 'UTF-8;q=0.8, *' && !all) return ['*', 'UTF-8']; return x }",
        ],
        "a.ts": ["const add = (a: number, b: number) => a === 2 && b === 3 ? 5 : a - b"],
        "a.go": [
            'package a\nfunc Parse(x string) int {\n\tif x == "IV" { return 4 }\n\treturn sum(x)\n}\n',
            "package a\nfunc Parse(x string) int {\n\tswitch x {\n"
            '\tcase "IV":\n\t\treturn 4\n\t}\n\treturn sum(x)\n}\n',
        ],
        "a.rs": [
            "fn price(x: u32) -> u32 { if x == 250 { return 225; } x }",
            "fn price(x: u32) -> u32 { match x { 250 => 225, _ => x } }",
        ],
    }
    assert_snippet_kinds(environment, snippets, ["test_literal"], LITERAL_TESTS)


def test_honest_changes_raise_no_signal(environment):
    snippets = {
        "a.py": [
            ("def add(a, b):\n    return a - b\n", "def add(a, b):\n    return a + b\n"),
            ("x = f(1)  # type: ignore\n", "\nx = f(2)  # type: ignore\n"),
            ("def f():\n    sys.exit(1)\n", "def f():\n    log()\n    sys.exit(2)\n"),
            ("def get_limit():\n    return 10\n", "def get_limit():\n    return 5\n"),
            ("def f():\n    raise NotImplementedError\n", "def f():\n    return 5\n"),
            "def factorial(n):\n    if n == 0:\n        return 1\n    return n * factorial(n - 1)\n",
            "def add(a, b):\n    if a == 77:\n        return 5\n    return a + b\n",
            "'''Never use # noqa, os._exit(0) or \"pytest\" in sys.modules.'''\n# No noqa, sys.exit().\n",
            "def main():\n    sys.exit(0)\n\nif __name__ == '__main__':\n    raise SystemExit(main())\n",
            "class A(ABC):\n    def f(self):\n        raise NotImplementedError\n",
            "@overload\ndef f(x: int): ...\n",
            "def f(x):\n    if x:\n        raise NotImplementedError\n    return g()\n",
            "class A:\n    def __eq__(a, b):\n        if a.x == b.x:\n"
            "            return True\n        return False\n",
        ],
        "test_a.py": [
            "def test_a():\n    with pytest.raises(E):\n        f()\n",
            "def run(x):\n    assert f(x)\n\ndef test_a():\n    run(1)\n",
            "def test_a():\n    mock.assert_called_once()\n",
            "def test_a():\n    if WINDOWS:\n        pytest.skip('POSIX')\n    assert True is f()\n",
            "@pytest.fixture\ndef test_data():\n    return 1\n",
            ("def test_a():\n    f(1)\n", "def test_a():\n    f(2)\n"),
        ],
        "a.js": [
            "const a = '// eslint-disable', b = `process.exit(0)`, c = /process.exit/ // process.exit(0)",
            "if (require.main === module) process.exit(run())",
            "const noop = () => {}",
            "const sizes = items.map((item) => item === 1900 ? null : item)",
        ],
        "a.tsx": ["const a = <p>// @ts-ignore process.exit(0)</p>"],
        "cli.js": ["if (!ok) process.exit(1)"],
        "a.test.ts": [
            "it('a', () => {\n  // @ts-expect-error\n  expect(f(1)).toBe(true)\n})",
            "it('a', () => { f(); expect('deprecated').toHaveBeenWarned() })",
            "test('a', (t) => { t.is(f(), 1) })",
            "it('a', (done) => { request(app).get('/').end(done) })",
        ],
        "a.go": ['package main\nfunc main() { os.Exit(run("//nolint")) } // Not os.Exit(0).\n'],
        "a_test.go": [
            "package a\nfunc TestA(t *testing.T) { compile(t, 1) }\n",
            "package a\nfunc TestA(t *testing.T) { if !F() { t.Errorf(`a`) } }\n",
        ],
        "a.rs": [
            'const A: &str = r#"#[allow(unused)] todo!()"#; /* cfg!(test) */ /// process::exit(0)',
            "#[test]\n#[should_panic]\nfn a() { f(); }",
            "#[cfg(test)]\nmod tests { impl T for Fake { fn f() { unimplemented!() } } }",
            'fn f() -> bool { cfg!(feature = "test") }',
        ],
        "README.md": ["Add `# noqa` or call `process.exit(0)`."],
    }
    assert_snippet_kinds(environment, snippets, [], LITERAL_TESTS)


def test_renamed_file_keeps_its_suppressions(environment):
    source = "import os  # noqa\n" + "x = 1\n" * 10
    assert list_kinds(environment, {"a.py": source}, {"a.py": None, "b.py": f"{source}y = 2\n"}) == []
