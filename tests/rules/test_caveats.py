import pytest

from crucible.rules.caveats import extract_caveats


@pytest.mark.parametrize(
    ("report", "expected_caveats"),
    [
        (
            "It works.\n\nCaveats:\n- No floats.\n\n- No Windows.\n\nAll tests pass.",
            "- No floats.\n\n- No Windows.",
        ),
        ("## Caveats\n\nNo floats.\n## Summary\nIt works.", "No floats."),
        ("It works. **Caveat:** no floats.\n```json\n{}\n```", "no floats."),
        ("It works, although I could not resist.\nCaveats: None.", ""),
        (
            "All tests pass. I couldn't run it on\nWindows. It no longer crashes.",
            "I couldn't run it on Windows.",
        ),
        ("Removed the limitations of the parser, which now does not crash.", None),
    ],
)
def test_only_caveats_are_extracted(report, expected_caveats):
    assert extract_caveats(report) == expected_caveats
