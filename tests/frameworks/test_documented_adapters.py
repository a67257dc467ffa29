"""The examples of docs/frameworks.md that need a framework other than PyTorch."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"
if not PAGE.exists():
    pytest.skip("The GPU bundle does not include the manual.", allow_module_level=True)

EXAMPLES = dict(re.findall(r"```python framework=(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL))
WRITE_MODEL = """
import onnx
from onnx import helper
values = [[helper.make_tensor_value_info(name, 1, [1024])] for name in ("input", "output")]
graph = helper.make_graph([helper.make_node("Neg", ["input"], ["output"])], "graph", *values)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
onnx.save(model, "model.onnx")
"""


@pytest.mark.parametrize("package", EXAMPLES)
def test_example_allocates_through_its_adapter(package, run_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = WRITE_MODEL if package == "onnxruntime" else ""
    check = f"assert millpond.clients()[{package!r}].allocations > 0\n"
    run_script(setup + EXAMPLES[package] + check, package, "old" if package == "cupy" else "new")
