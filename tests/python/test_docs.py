import re
import shutil
import subprocess

import pytest

from support import BUILD, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_example_of_extending(tmp_path):
    script = (ROOT / "docs/extending.md").read_text().split("```sh")[1].partition("```")[0]
    shutil.copytree(ROOT / "templates", tmp_path / "templates")
    subprocess.run(["sh", "-ec", f'PATH="{BUILD}:$PATH"{script}'], cwd=tmp_path, check=True)
    assert "position - 255" in (tmp_path / "kernel.cu").read_text()


def test_the_readme_names_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
