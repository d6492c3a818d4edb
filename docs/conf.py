"""The settings of the manual's site, which `make docs` builds.

The source folder is the root of the repository, so a relative link means the same here as on a git host.
"""

import importlib.metadata
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_sphinx"))

project = "pruning-workbench"
release = importlib.metadata.version(project)

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx_copybutton",
    "sphinxarg.ext",
    "code_links",
    "front_page",
    "public_names",
    "punctuation",
]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "data/README.md", "docs/**"]
exclude_patterns = [".*", "build", "docs/_sphinx"]
myst_heading_anchors = 4
myst_ref_domains = ["std", "py"]
default_role = "code"
smartquotes = False  # They would turn an option's two hyphens into a dash.

autodoc_default_options = {"members": True, "inherited-members": "object", "special-members": "__call__"}
autodoc_member_order = "groupwise"
autodoc_typehints = "none"  # public_names puts them beside the parameters.
napoleon_numpy_docstring = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["_sphinx/static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
html_domain_indices = False
html_use_index = False
copybutton_exclude = ".linenos, .gp, .go"
