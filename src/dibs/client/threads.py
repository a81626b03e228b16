"""dibs's own threads, for the layers above the client."""

from dibs.stores.threads import run_in_thread

__all__ = ["run_in_thread"]
