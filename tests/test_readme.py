import re

from tests.process import ROOT


def test_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["out"].shape == names["q"].shape
    assert names["out"].requires_grad
