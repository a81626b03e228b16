"""Nothing in the project imports this."""

from pathlib import Path

from shop.interface import task

Path("sprung").touch()


@task
def spring(): ...
