"""The methods that `Client` and `AsyncClient` inherit, with one module for each job.

Each async method repeats the signature and docstring of its counterpart, because editors read those from the
source. tests/client/test_async_parity.py keeps the two in step.
"""
