import re

import nbformat

from tests.support.notebooks import FOLDER


def test_notebooks_are_listed_clean_and_link_to_pages_that_exist():
    listed = re.findall(r"\((\w+\.ipynb)\)", (FOLDER / "README.md").read_text(encoding="utf-8"))
    assert listed and listed == sorted(path.name for path in FOLDER.glob("*.ipynb"))
    for name in listed:
        for cell in nbformat.read(FOLDER / name, as_version=4).cells:
            assert not cell.get("outputs") and not cell.get("execution_count"), name
            for page in re.findall(r"\]\((\.\./[^)#]+)", cell.source):
                assert (FOLDER / page).exists(), page
