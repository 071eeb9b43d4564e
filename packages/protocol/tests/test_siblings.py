import pytest

from octavo_protocol.siblings import check_siblings


@pytest.mark.parametrize(
    ("found", "fits"), [("0.3.0", True), ("0.3.9rc1", True), ("0.2.9", False), ("0.4", False)]
)
def test_a_sibling_must_be_in_its_range(tmp_path, monkeypatch, found, fits):
    pins = "Requires-Dist: octavo-elder<0.4,>=0.3\nRequires-Dist: octavo-absent; extra == 'more'\n"
    for name, version, more in (("octavo_younger", "1.0", pins), ("octavo_elder", found, "")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n{more}")
    monkeypatch.syspath_prepend(tmp_path)
    if fits:
        check_siblings("octavo-younger")
    else:
        with pytest.raises(
            ImportError, match=f"octavo-younger 1.0 needs octavo-elder<0.4,>=0.3, but {found} is"
        ):
            check_siblings("octavo-younger")
