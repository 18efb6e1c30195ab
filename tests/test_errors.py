import re
from pathlib import Path

from milepost.errors import Symptom

ROOT = Path(__file__).parents[1]


def test_every_section_on_trouble_is_pointed_to():
    headings = re.findall(r"^## (.+)", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert {heading.lower().replace(" ", "-") for heading in headings} == set(Symptom)
    code = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    assert [each for each in Symptom if f"Symptom.{each.name}.advice" not in code] == []
