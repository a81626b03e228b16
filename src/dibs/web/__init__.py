"""The dashboard and the HTTP API, as one ASGI app."""

from typing import TYPE_CHECKING

from dibs.errors import missing_extra

__all__ = ["create_app"]

if TYPE_CHECKING:
    from dibs.web.application import create_app
else:
    # It is loaded on demand, since a worker imports `access` and may lack the extra.
    def __getattr__(name: str) -> object:
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            from dibs.web.application import create_app
        except ModuleNotFoundError as error:
            raise missing_extra("dibs.web", "web", error) from None
        return create_app
