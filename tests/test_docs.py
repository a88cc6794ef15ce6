"""The manual's code runs, its signatures are the real ones, and its links lead somewhere."""

import inspect
import re

import pytest

import torch_pointattn as pa
from tests.helpers.process import ROOT, run_python

PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")),
]
COMPILES = re.compile(r"aoti\.package\(|onnx\.export\(|torch\.compile\(")
IS_FINITE = "import torch; assert torch.as_tensor(out).isfinite().all()"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * bool(COMPILES.search("".join(code))))
        for page in PAGES
        if (code := blocks(page, "python"))
    ],
)
def test_python_runs(page, tmp_path):
    """Each block has a process of its own, and may read the files of those before it."""
    for code in blocks(page, "python"):
        if "import onnxruntime" in code:
            pytest.importorskip("onnxruntime", "1.30")
        checked = f"import os; os.chdir({str(tmp_path)!r})\n{code}\n{IS_FINITE}"
        result = run_python("-c", checked, PYTHONPATH=str(ROOT))
        assert result.returncode == 0, result.stderr


def test_signatures():
    listed = " ".join(block for page in PAGES for block in blocks(page, "text")).split()
    for function in (pa.neighbor_attention, pa.window_attention):
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert f"{function.__name__}{bare}" in " ".join(listed)


def test_every_public_name_is_documented():
    text = "".join((ROOT / page).read_text() for page in PAGES)
    names = *pa.__all__, *pa.nn.__all__, *pa.models.__all__
    assert [name for name in names if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
