"""Octavo's packages are released apart, and pip lets one be upgraded past another's range with a warning."""

from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement

__all__ = ["check_siblings"]


def check_siblings(package: str) -> None:
    """Raises an `ImportError` if an installed sibling is outside the range that `package` pins."""
    try:
        pins = [Requirement(line) for line in requires(package) or () if line.startswith("octavo-")]
        installed = {pin: version(pin.name) for pin in pins if not pin.marker}
    except (
        PackageNotFoundError
    ):  # Source on the path has no versions, and a missing import speaks for itself.
        return
    for pin, found in installed.items():
        if not pin.specifier.contains(found, prereleases=True):
            raise ImportError(
                f"{package} {version(package)} needs {pin}, but {found} is installed. "
                f"Run: pip install '{pin}', or upgrade {package}."
            )
