"""A Django site on PostgreSQL, with a Celery task."""

import os
import time

import celery
import django
import faults
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import models, transaction
from django.http import JsonResponse
from django.urls import path

database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "CONN_MAX_AGE": 60}
settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], DATABASES={"default": database})
django.setup()
queue = celery.Celery("store", broker=os.environ["BROKER"])


class Item(models.Model):
    price = models.IntegerField()

    class Meta:
        app_label = "store"
        db_table = "items"


@queue.task
def reserve(seconds):
    with transaction.atomic():
        Item.objects.select_for_update().get(id=1)
        time.sleep(seconds)  # row-holder


def healthy(request):
    return JsonResponse({"price": Item.objects.get(id=2).price + faults.price_basket()})


def line_items(request):
    total = 0
    for number in range(2, 200):
        total += Item.objects.get(id=number).price  # n-plus-one
    return JsonResponse({"total": total})


def order(request):
    # No multiple of psycopg's 0.1 s polls: an answer that comes as one ends has no waker.
    reserve.delay(0.55)
    return JsonResponse({})


def reprice(request):
    Item.objects.filter(id=1).update(price=models.F("price") + 1)  # row-lock
    return JsonResponse({})


def fault(request, name):
    return JsonResponse({"result": faults.ROUTES[name]()})


urlpatterns = [
    path("healthy", healthy),
    path("n-plus-one", line_items),
    path("order", order),
    path("row-lock", reprice),
    path("<name>", fault),
]
application = get_wsgi_application()
