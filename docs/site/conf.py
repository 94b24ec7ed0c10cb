"""Sphinx's settings for `make docs`. The source folder is the repository's root."""

import ast
import re
import subprocess
import sys
from pathlib import Path

from sphinx.application import Sphinx

import kan_kernels

ROOT = Path(__file__).parents[2]
GALLERY = ROOT / "build/examples"

project, release = "kan_kernels", kan_kernels.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/site/*.*"]
exclude_patterns = [".*", "build", "csrc", "tests"]
html_theme = "furo"
myst_heading_anchors = 3
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
python_maximum_signature_line_length = 90


def complete(app: Sphinx, name: str, source: list[str]) -> None:
    """Give the README a table of contents in the order of its links, and fill in the gallery."""
    if name == root_doc:
        pages = dict.fromkeys(
            re.findall(r"\]\((docs/\w+)\.md", source[0].partition("## Manual")[2])
        )
        entries = [*pages, "docs/site/examples", "docs/site/reference", "CHANGELOG"]
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", *entries, "```"])
    elif name == "docs/site/examples":
        source[0] += "".join(map(example, sorted(ROOT.glob("examples/*.py"))))


def example(script: Path) -> str:
    """A section with the script, and the pictures that it draws when it runs."""
    text, folder = script.read_text(), GALLERY / script.stem
    pictures = sorted(folder.glob("*.png"))
    is_stale = not pictures or pictures[0].stat().st_mtime < script.stat().st_mtime
    if "savefig" in text and is_stale:
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, script], cwd=folder, check=True)
    summary = ast.get_docstring(ast.parse(text))
    images = [f"![{path.stem}](/{path.relative_to(ROOT)})" for path in sorted(folder.glob("*.png"))]
    return "\n\n".join(["", f"## {script.name}", summary, *images, f"```python\n{text}```"])


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        (app.outdir / "index.html").write_bytes((app.outdir / f"{root_doc}.html").read_bytes())


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete)
    app.connect("build-finished", write_index)
