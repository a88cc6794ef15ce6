import re

import pytest

from tests.process import ROOT


@pytest.mark.parametrize(
    ("page", "features"), [("README.md", "q"), ("docs/geometry.md", "x"), ("docs/layers.md", "x")]
)
def test_example_runs(page, features):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    names = {}
    exec(code, names)
    assert names["out"].shape == names[features].shape
    assert names["out"].requires_grad
