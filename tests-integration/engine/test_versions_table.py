import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_versions_md_matches_the_packages():
    table = [line for line in (ROOT / "VERSIONS.md").read_text().splitlines() if line.startswith("| octavo-")]
    expected = []
    for path in ROOT.glob("packages/*/pyproject.toml"):
        project = tomllib.loads(path.read_text())["project"]
        siblings = ", ".join(f"`{pin}`" for pin in project["dependencies"] if pin.startswith("octavo-"))
        expected.append(f"| {project['name']} | {project['version']} | {siblings or 'none'} |")
    assert sorted(table) == sorted(expected)
