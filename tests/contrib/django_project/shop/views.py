from django.http import HttpResponse
from django.urls import path

from shop import tasks
from shop.models import Order


def buy(request, item):
    result = tasks.confirm.enqueue(Order.objects.create(item=item).pk, prefix="ok")
    if item == "nothing":
        raise ValueError("out of stock")
    return HttpResponse(result.id)


urlpatterns = [path("buy/<item>", buy)]
