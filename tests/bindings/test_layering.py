"""Checks that #include directives follow the order of the layers."""

import re

import pytest
from programs import ROOT

# Each directory of allocator/ may include itself and those before it.
LAYERS = [
    "include",
    "base",
    "platform",
    "driver",
    "heap",
    "policy",
    "pages",
    "streams",
    "diagnostics",
    "cache",
    "memory",
    "ipc",
    "pool",
    "libraries",
]
EXTERNALLY_USABLE_LAYERS = LAYERS[: LAYERS.index("driver") + 1]

# The C++ standard headers have no suffix, so any other <name.h> is an operating-system header.
PORTABLE_HEADER = re.compile(r"[a-z_/]+|(stddef|stdint|cuda\w*)\.h|(thrust|nlohmann)/.*")
INCLUDE_DIRECTIVE = re.compile(r'^\s*#\s*include\s*([<"])(.+?)[>"]', re.MULTILINE)


def list_includes(directory):
    """Returns (file, header, is_system_header) for each directive under `directory`."""
    includes = [
        (str(path.relative_to(ROOT)), header, delimiter == "<")
        for path in sorted((ROOT / directory).rglob("*"))
        if path.suffix in {".h", ".c", ".cc", ".cu"}
        for delimiter, header in INCLUDE_DIRECTIVE.findall(path.read_text())
    ]
    assert includes, f"{directory} has no #include directive"
    return includes


def find_disallowed_includes(directory, allowed_prefixes):
    return [
        f"{file} includes {header}"
        for file, header, is_system_header in list_includes(directory)
        if not is_system_header and (".." in header or not header.startswith(allowed_prefixes))
    ]


def get_prefixes(layers):
    return tuple("millpond/" if layer == "include" else f"allocator/{layer}/" for layer in layers)


def test_every_allocator_directory_has_a_layer():
    directories = {path.name for path in (ROOT / "allocator").iterdir() if path.is_dir()}
    assert directories - {"cmake"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_layer_includes_only_earlier_layers(layer):
    allowed = (*get_prefixes(LAYERS[: LAYERS.index(layer) + 1]), "absl/", "nlohmann/")
    assert find_disallowed_includes(f"allocator/{layer}", allowed) == []


@pytest.mark.parametrize("directory", ["bench", "bindings"])
def test_external_code_includes_no_internal_layer(directory):
    allowed = get_prefixes(EXTERNALLY_USABLE_LAYERS)
    assert [
        f"{file} includes {header}"
        for file, header, _ in list_includes(directory)
        if re.search(r"(^|\.\./)allocator/", header) and not header.startswith(allowed)
    ] == []


def test_only_platform_includes_operating_system_headers():
    assert [
        f"{file} includes {header}"
        for file, header, is_system_header in list_includes("allocator")
        if is_system_header
        and not file.startswith("allocator/platform/")
        and not PORTABLE_HEADER.fullmatch(header)
    ] == []
