"""The manual's examples do what it says."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CAUSES = sorted((ROOT / "docs" / "causes").glob("*.md"))


@pytest.mark.parametrize("page", CAUSES, ids=lambda page: page.stem)
def test_example_leads_to_its_page_and_its_fix_is_clean(shell, page):
    broken, mended = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    shell.run("%%gradcheck\n" + broken)
    assert ROOT / shell.finding.page == page
    has_no_edit = not shell.finding.cause.can_be_rerun
    assert shell.report.advice if has_no_edit else shell.report.fixes
    assert shell.run("%%gradcheck\n" + mended).success
    assert shell.report.findings == ()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [
        (p, link) for p in pages for link in re.findall(r"]\((?!http|#)([^)#]+)", p.read_text())
    ]
    assert links
    assert [(p.name, link) for p, link in links if not (p.parent / link).exists()] == []
