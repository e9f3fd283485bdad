"""The console: pages rendered on the server, with no script."""

from wardwire.web.console.pages import error_page
from wardwire.web.console.routes import console_routes

__all__ = ["console_routes", "error_page"]
