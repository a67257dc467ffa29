"""Runs the code blocks of the manual and checks its links. docs/testing.md defines the markers."""

import itertools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

import pytest
from programs import BUILD, ROOT, run

ALL_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# These describe internals and measurements, and have no examples.
PAGES_WITHOUT_EXAMPLES = {"design.md", "benchmarks.md", "CONTRIBUTING.md", "CHANGELOG.md"}
MANUAL_PAGES = [page for page in ALL_PAGES if page.name not in PAGES_WITHOUT_EXAMPLES]

FENCED_BLOCK = re.compile(r"^```(.*)\n((?:.*\n)*?)```$", re.MULTILINE)
INFO_STRING = re.compile(
    r"sh( gpu)?( status=[\d,]+)?|sh setup|python gpu|python framework=\w+|cpp fragment"
    r"|\w+ file=[\w.]+|text output|text signature"
)
EMULATOR_ERROR = re.compile("Millpond emulator:|emulator does not model")
EMULATED_GPU = "millpond run --emulate 16GiB --without-millpond --"
FRAGMENT_HEADER = """
#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <millpond/millpond.h>
#include <cstdio>
int main() {
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
"""
COMPILE_FRAGMENTS = (
    "nvcc -std=c++20 -cudart shared fragments.cc -o fragments"
    " -I$PREFIX/include -L$PREFIX/lib -Xlinker -rpath=$PREFIX/lib -lmillpond -lcublas"
)
# They stand for the reader's programs, and avoid the seconds that importing PyTorch takes.
USER_PROGRAMS = {
    "train.py": """
import ctypes
runtime, pointer = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
for size in (64 << 20, 256 << 20, 128 << 20):
    assert runtime.cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)) == 0
    assert runtime.cudaFree(pointer) == 0
""",
    "my_program": """
import contextlib, millpond
pool = millpond.Pool(0)
pool.allocate(10 << 30)
with contextlib.suppress(millpond.OutOfMemoryError):
    pool.allocate(10 << 30)
""",
}


@dataclass
class CodeBlock:
    info: str
    text: str

    def get_attribute(self, name):
        match = re.search(rf" {name}=(\S+)", self.info)
        return match and match[1]

    def list_commands(self):
        return self.text.replace("\\\n", "").splitlines()


def parse_blocks(markdown):
    """Raises ValueError for a block that would be neither run nor marked as not runnable."""
    prose = FENCED_BLOCK.sub("", markdown)
    if match := re.search(r"(?:\n\n(?: {4}|\t)|```|~~~).*", prose):
        raise ValueError(f"Code block without a top-level ``` fence: {match[0].strip()}")
    blocks = [CodeBlock(*match) for match in FENCED_BLOCK.findall(markdown)]
    for index, block in enumerate(blocks):
        if not INFO_STRING.fullmatch(block.info):
            raise ValueError(f"Unknown info string {block.info!r} for: {block.text}")
        file_name = block.get_attribute("file")
        if file_name and not any(file_name in later.text for later in blocks[index + 1 :]):
            raise ValueError(f"No later command uses {file_name}")
    return blocks


def matches_output(expected, output):
    """Compares words, since messages are wrapped to the terminal's width."""
    parts = (re.escape(" ".join(part.split())) for part in expected.split("..."))
    return re.search(".*".join(parts), " ".join(output.split())) is not None


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


class PageRunner:
    """Runs the blocks of one page in a directory that has the layout of a checkout."""

    def __init__(self, directory, environment):
        self.directory, self.environment = directory, environment
        for name, target in {
            "docs": ROOT / "docs",
            "bench": ROOT / "bench",
            "job.log": ROOT / "tests/bindings/logs/label_is_reported_after_the_traceback.log",
        }.items():
            (directory / name).symlink_to(target)
        for name, source in USER_PROGRAMS.items():
            (directory / name).write_text(f"#!/usr/bin/env python{source}")
            (directory / name).chmod(0o755)

    def run_command(self, command, *, needs_gpu=False, expected_status=0):
        if command.startswith("nvcc") and not shutil.which("nvcc"):
            pytest.skip("The C++ examples need nvcc.")
        launcher = EMULATED_GPU.split() if needs_gpu else []
        result = subprocess.run(
            [*launcher, "bash", "-o", "pipefail", "-c", command],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
            check=False,
        )
        assert result.returncode == expected_status, f"{command}\n{result.stdout}"
        assert not EMULATOR_ERROR.search(result.stdout), f"{command}\n{result.stdout}"
        return result.stdout

    def run_shell_block(self, block):
        commands = block.list_commands()
        statuses = block.get_attribute("status")
        statuses = statuses.split(",") if statuses else [0] * len(commands)
        return "".join(
            self.run_command(command, needs_gpu=" gpu" in block.info, expected_status=int(status))
            for command, status in zip(commands, statuses, strict=True)
        )

    def run_script(self, blocks):
        (self.directory / "script.py").write_text("".join(block.text for block in blocks))
        return self.run_command("python script.py", needs_gpu=True)

    def run_fragments(self, blocks):
        scopes = (f"{{\nmillpond::Pool pool(millpond::Device(0));\n{b.text}}}\n" for b in blocks)
        footer = "return cudaGetLastError() || cudaDeviceSynchronize();\n}\n"
        (self.directory / "fragments.cc").write_text(FRAGMENT_HEADER + "".join(scopes) + footer)
        self.run_command(COMPILE_FRAGMENTS)
        return self.run_command("./fragments", needs_gpu=True)

    def run_blocks(self, blocks):
        output = ""
        for info, group in itertools.groupby(blocks, key=lambda block: block.info):
            if info == "python gpu":
                output = self.run_script(group)
            elif info == "cpp fragment":
                output = self.run_fragments(group)
            else:
                for block in group:
                    if file_name := block.get_attribute("file"):
                        (self.directory / file_name).write_text(block.text)
                    elif info == "text output":
                        assert matches_output(block.text, output), f"{block.text}\n{output}"
                    elif info.startswith("sh") and info != "sh setup":
                        output = self.run_shell_block(block)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The state after the README's setup commands, with PyTorch installed."""
    prefix = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", prefix)
    return os.environ | {
        "PREFIX": str(prefix),
        "PATH": f"{prefix}/bin:{BUILD}/torch-newest/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(prefix / "lib/millpond/python"),
        "MILLPOND_CACHE": str(BUILD / "torch-layers"),
    }


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_examples_run_as_written(page, environment, tmp_path):
    blocks = parse_blocks(page.read_text())
    assert blocks
    PageRunner(tmp_path, environment).run_blocks(blocks)


@pytest.mark.parametrize(
    "markdown",
    [
        "Text.\n\n    millpond doctor\n",
        "```\nmillpond doctor\n```\n",
        "```python\nimport millpond\n```\n",
        "- Item\n  ```sh\n  millpond doctor\n  ```\n",
        "```cpp file=unused.cc\nint main() {}\n```\n",
    ],
)
def test_block_that_would_not_run_is_rejected(markdown):
    with pytest.raises(ValueError, match=r"fence|info string|No later command"):
        parse_blocks(markdown)


@pytest.mark.parametrize(
    "markdown", ["```sh\nfalse\n```\n", "```sh\necho one\n```\n```text output\ntwo\n```\n"]
)
def test_wrong_status_or_output_fails(markdown, tmp_path):
    with pytest.raises(AssertionError):
        PageRunner(tmp_path, os.environ).run_blocks(parse_blocks(markdown))


def test_documented_dev_commands_exist():
    commands = set(re.findall(r"^  ([a-z-]+)", run(ROOT / "dev", "help"), re.MULTILINE))
    manual = "".join(page.read_text() for page in MANUAL_PAGES)
    assert set(re.findall(r"\./dev ([a-z-]+)", manual)) <= commands


def test_relative_links_resolve():
    broken_links = []
    for page in ALL_PAGES:
        prose = FENCED_BLOCK.sub("", page.read_text())
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([\w-]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {path}#{anchor}")
    assert broken_links == []
