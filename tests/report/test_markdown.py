import re

import pytest

from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.results import GateSession
from pytest_conformal.report.markdown import render_markdown


def test_summary_starts_with_verdict_and_lists_coverages(scenarios):
    summary = render_markdown(GateSession(list(scenarios.values()), {"test_distribution": "fail"}))
    assert "rejected" in summary.splitlines()[0]
    assert "test_distribution" in summary
    for certificate in scenarios.values():
        details = summary.partition(f"<summary>{certificate.name}:")[2].partition("</details>")[0]
        assert all(
            f"{metrics.coverage:.3f}" in details for _, metrics in certificate.coverage_cases
        )


def test_names_do_not_break_tables_or_open_tags(scenarios):
    unescaped_text = re.sub(r"\\.", "", render_markdown(GateSession(list(scenarios.values()))))
    assert set(re.findall(r"</?(\w+)", unescaped_text)) == {"details", "summary"}
    for table in re.findall(r"(?:^\|.*\n)+", unescaped_text, re.M):
        assert len({line.count("|") for line in table.splitlines()}) == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Q_e and _x_ or *y*", r"Q_e and \_x\_ or \*y\*"),
        ("![a](b) `c` $d$ &amp;", r"!\[a\](b) \`c\` \$d\$ \&amp;"),
        ("one\n\n# two\x1b", "one \\#\u2060 two"),
        ("@all :tada:", "@\u2060all \\:tada:"),
        ("https://example.org www.example.org", r"https\://example.org www\.example.org"),
    ],
)
def test_spec_text_is_escaped(text, expected):
    assert f"Use: {expected}\n" in render_markdown(
        GateSession([Certificate("m", "m.yaml", use=text)])
    )


def test_empty_session_lists_incomplete_reasons():
    summary = render_markdown(GateSession(incomplete_reasons=["The session was interrupted."]))
    assert "incomplete" in summary
    assert "The session was interrupted." in summary
