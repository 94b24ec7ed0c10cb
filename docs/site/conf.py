"""Sphinx's settings for `make docs`. The source folder is the repository's root."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

from sphinx.application import Sphinx

import kan_kernels

ROOT = Path(__file__).parents[2]
GALLERY = ROOT / "build/examples"
# The other methods that a user calls have an example. Those without are for the package's own use.
STANDARD_METHODS = (
    "forward", "reset_parameters", "initial_scales", "step", "fit", "predict", "predict_proba",
)  # fmt: skip

project, release = "kan_kernels", kan_kernels.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/site/*.*"]
exclude_patterns = [".*", "build", "csrc", "tests"]
html_theme, html_title = "furo", f"{project} {release}"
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
        subprocess.run([sys.executable, script], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    summary, code = ast.get_docstring(ast.parse(text)), text.split('"""', 2)[2].lstrip()
    images = [f"![{path.stem}](/{path.relative_to(ROOT)})" for path in sorted(folder.glob("*.png"))]
    return "\n\n".join(["", f"## {script.name}", summary, *images, f"```python\n{code}```"])


def is_internal(
    app: Sphinx, owner: str, name: str, member: object, skip: bool, options: object
) -> bool | None:
    """True leaves a method out of the reference, and None lets Sphinx decide."""
    is_method = inspect.isroutine(member) and name not in STANDARD_METHODS
    return True if is_method and ">>>" not in (inspect.getdoc(member) or "") else None


def write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        (app.outdir / "index.html").write_bytes((app.outdir / f"{root_doc}.html").read_bytes())


def setup(app: Sphinx) -> None:
    app.connect("source-read", complete)
    app.connect("autodoc-skip-member", is_internal)
    app.connect("build-finished", write_index)
