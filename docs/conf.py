"""Sphinx settings. Build with `nox -s docs`, which turns warnings into errors."""

from importlib.metadata import version as installed_version

from sphinx.addnodes import pending_xref

project = "relayer_sagas"
release = installed_version("relayer-sagas")

extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3

default_role = "code"  # docstrings quote code in single backticks
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    # Members of the library's internal base classes are shown, and those of other people's are not.
    "inherited-members": "BaseModel, BaseException, str, tuple, object",
    "exclude-members": "model_config, model_post_init",
}
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_show_copyright = False


def keep_builtin_type(app, doctree):
    """Stop `type` in an annotation from matching every attribute that is named `type`."""
    for reference in doctree.findall(pending_xref):
        if reference.get("reftarget") == "type":
            reference.attributes.pop("refspecific", None)


def setup(app):
    app.connect("doctree-read", keep_builtin_type)
