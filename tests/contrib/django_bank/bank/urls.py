from django.apps import apps
from django.http import HttpResponse
from django.urls import path

from bank.models import Account
from dibs.contrib.django import dashboard


def open_account(request, name):
    Account.objects.create(name=name).greet()
    if name == "nobody":
        raise ValueError("no such person")
    return HttpResponse()


urlpatterns = [path("open/<name>", open_account)]

if apps.is_installed("django.contrib.admin"):
    from django.contrib import admin

    urlpatterns += [
        path("admin/", admin.site.urls),
        path("ops/queue/", dashboard()),
        path("view/", dashboard(read_only=True, permission="bank.view_account")),
    ]
