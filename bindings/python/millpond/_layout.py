"""Paths of the native files: inside the package in a wheel, or in the enclosing CMake prefix."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
LIBRARIES = PACKAGE / "native/lib" if (PACKAGE / "native").is_dir() else PACKAGE.parents[2]
PROGRAM = LIBRARIES.parent / "bin/millpond"


def get_install_prefix() -> Path:
    """Returns the directory that contains Millpond's headers, library and CMake package."""
    return LIBRARIES.parent
