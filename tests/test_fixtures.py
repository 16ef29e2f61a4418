import re
import zipfile
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"


def test_the_manifest_lists_the_cases_in_every_archive():
    sections = (FIXTURES / "README.md").read_text().split("\n## ")[1:]
    listed = {name: set(re.findall(r"\w+", text)) for name, text in (s.split("\n", 1) for s in sections)}
    found = {}
    for path in FIXTURES.rglob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            found[path.relative_to(FIXTURES).as_posix()] = {
                re.split("[/.]", m)[0] for m in archive.namelist()
            }
    assert listed == found
