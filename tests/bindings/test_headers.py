"""What must and must not compile against the public headers."""

import pytest
from programs import ROOT, run


def test_set_options_rejects_a_braced_list_and_names_the_alternative(tmp_path):
    source = tmp_path / "options.cc"
    source.write_text("""
#include "millpond/pool.h"
void Configure(millpond::Pool& pool) { pool.SetOptions({.headroom = 1}); }
""")
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT}/allocator/include", source]
    assert "Call UpdateOptions(" in run(*command, status=1)


@pytest.mark.parametrize(
    ("compiler", "language", "standard", "header"),
    [("c++", "c++", "c++17", "millpond.h"), ("cc", "c", "c99", "c_api.h")],
)
def test_header_compiles_with_oldest_standard(compiler, language, standard, header):
    include_directory = ROOT / "allocator/include"
    flags = [f"-std={standard}", "-pedantic-errors", "-fsyntax-only", f"-I{include_directory}"]
    output = run(compiler, *flags, "-x", language, include_directory / "millpond" / header)
    assert "error" not in output
