"""A document as one HTML page that holds its own figures and runs no script."""

from hesscli.report.page.template import render_page

__all__ = ["render_page"]
