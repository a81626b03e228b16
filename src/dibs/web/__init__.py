"""The dashboard and the HTTP API, as one ASGI app."""

from dibs.errors import missing_extra

try:
    from dibs.web.site import create_app
except ModuleNotFoundError as error:
    raise missing_extra("dibs.web", "web", error) from None

__all__ = ["create_app"]
