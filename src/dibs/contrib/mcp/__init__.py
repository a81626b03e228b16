"""A Model Context Protocol server, through which agents enqueue, work on and inspect tasks."""

from dibs.errors import missing_extra

try:
    from dibs.contrib.mcp.server import make_server, serve
except ImportError as error:
    raise missing_extra("dibs mcp", "mcp", error) from None

__all__ = ["make_server", "serve"]
