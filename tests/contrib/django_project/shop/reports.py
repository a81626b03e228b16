from shop.interface import task


@task
def report():
    return "reported"
