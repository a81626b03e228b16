"""The background work of a service with many tenants, which all share the same workers."""

import outside

import dibs

app = dibs.App()


# Tenants take turns, so one tenant's large import does not hold up the others.
@app.task(fair="{tenant}", max_attempts=10)
async def import_row(tenant: str, row: int) -> None:
    await outside.save_row(tenant, row, fence=dibs.context().fence)


# A customer's next event waits until this one is delivered, however many attempts that takes.
@app.task(fair="{tenant}", order="{tenant}/{customer}", max_attempts=20, backoff=dibs.Backoff(0.05, cap=1))
async def send_webhook(tenant: str, customer: str, event: int) -> None:
    await outside.post_webhook(customer, event)


# Each edit replaces the pending one. An edit made during a reindex is indexed after it.
@app.task(fair="{tenant}", debounce=dibs.Debounce("{tenant}/{document}", quiet=0.2), max_attempts=10)
async def reindex(tenant: str, document: str, text: str) -> None:
    await outside.index(document, text)
