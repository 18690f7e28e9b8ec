"""The manual's examples of the functions that compile or search at run time."""

import re
from pathlib import Path

import numpy as np

from tests.compare import assert_close


def page(name):
    return (Path(__file__).parents[1] / "docs" / name).read_text()


def run(text):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def test_own_kernels(device):
    names, x = run(page("own-kernels.md")), np.arange(12.0).reshape(3, 4)
    assert_close((names["tripled"], names["turned"]), (3 * x, x.T))


def test_fuse(device, capsys):
    text = page("fuse.md")
    assert_close(run(text)["out"], np.ones((1, 512)), 1e-6)
    printed = capsys.readouterr().out.splitlines()
    # The numbers of tiles depend on the card.
    assert all(line in text for line in printed if not re.search("tiles|no GPU", line))
    assert len(printed) > 5


def test_optimize(device, own_cache, capsys):
    text = page("optimize.md")
    assert_close(run(text)["indices"][:, 0], np.arange(2000))
    printed = capsys.readouterr().out.splitlines()
    assert all(line in text for line in printed if " ms " not in line)
    assert len(printed) > 5
