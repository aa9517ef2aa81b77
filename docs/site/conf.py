"""Sphinx's configuration. The source folder is the repository's root, so links work as they do in the repository."""

import re
import sys
from pathlib import Path
from unittest.mock import MagicMock

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

SITE = Path(__file__).parent
ROOT = SITE.parents[1]

project = html_title = "TensorFerry"
extensions = ["myst_parser", "sphinx.ext.autodoc", "breathe"]
root_doc = "README"
include_patterns = ["README.md", "docs/**"]
exclude_patterns = ["build", ".*", "docs/site"]
default_role = "code"
myst_heading_anchors = 4
smartquotes = False

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False
toc_object_entries_show_parents = "hide"

breathe_projects = {project: str(ROOT / "build/docs/xml")}
breathe_default_project = project
suppress_warnings = ["duplicate_declaration.cpp"]  # Each header opens the same namespace.
breathe_domain_by_extension = {"h": "cpp"}

autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
python_maximum_signature_line_length = cpp_maximum_signature_line_length = 100

# The package is imported without its compiled extension, of which the signatures need one constant.
stop_timeout = re.findall(r"kDefaultStopTimeout\{(\d+)\}", (ROOT / "include/tensorferry/transfer.h").read_text())[0]
sys.modules["tensorferry._core"] = MagicMock(STOP_TIMEOUT=int(stop_timeout))
sys.path.insert(0, str(ROOT / "python"))


def append_directives(app: Sphinx, page: str, source: list[str]) -> None:
    """Sphinx's directives are kept in append/, so that the pages themselves stay plain Markdown."""
    directives = SITE / "append" / f"{page}.md"
    if directives.exists():
        source[0] += "\n" + directives.read_text()


def append_headers(app: Sphinx, page: str, source: list[str]) -> None:
    """The C++ reference has a section for each header that declares something for the host."""
    if page != "docs/reference/cpp":
        return
    for header in sorted((ROOT / "include").rglob("*.h"), key=lambda path: (len(path.parts), path)):
        if "namespace" in header.read_text() and header.parent.name != "device":
            name = header.relative_to(ROOT / "include")
            source[0] += f"\n## {name}\n\n```{{doxygenfile}} {header.name}\n```\n"


def drop_tuple_boilerplate(app: Sphinx, kind: str, name: str, thing: object, options: object, lines: list[str]) -> None:
    if lines and lines[0].startswith("Alias for field number"):
        lines.clear()


def hide_private_constructor(
    app: Sphinx, kind: str, name: str, thing: object, options: object, signature: str | None, result: str | None
) -> tuple[str, None] | None:
    """Handles come from calls, and their constructors take objects of the extension."""
    return ("", None) if kind == "class" and re.search(r"\bnative:|_core\.|MagicMock", signature or "") else None


def unlink_bytes(app: Sphinx, tree: nodes.document) -> None:
    """Sphinx would link the type `bytes` to the field TransferStats.bytes."""
    for reference in list(tree.findall(addnodes.pending_xref)):
        if reference["reftarget"] == "bytes":
            reference.replace_self(reference.children)


def setup(app: Sphinx) -> None:
    app.connect("source-read", append_directives)
    app.connect("source-read", append_headers)
    app.connect("doctree-read", unlink_bytes)
    app.connect("autodoc-process-docstring", drop_tuple_boilerplate)
    app.connect("autodoc-process-signature", hide_private_constructor)
