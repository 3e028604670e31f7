"""docs/reference.md is made from the code."""

import re
import runpy

from tests.support.isolation import ROOT
from tests.test_interface import FLAGS


def test_the_reference_is_current():
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "Run `make docs`."


def test_it_has_every_key_and_flag():
    page = (ROOT / "docs/reference.md").read_text()
    named = {name.replace("-", "_") for name in re.findall(r"`(?:--)?([\w-]+)`", page)}
    assert set(" ".join(FLAGS.values()).split()) <= named
