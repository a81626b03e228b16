from django.db import models

# A model that enqueues imports its app's tasks, which must not need the models to be ready.
from bank import tasks


class Account(models.Model):
    name = models.TextField(unique=True)
    balance = models.IntegerField(default=0)

    def greet(self):
        return tasks.note.enqueue(self.name)


class Credit(models.Model):
    account = models.ForeignKey(Account, on_delete=models.CASCADE)
    number = models.IntegerField()
    at = models.DateTimeField(auto_now_add=True)
    amount = models.DecimalField(max_digits=8, decimal_places=2, default="1.00")
    details = models.JSONField(default=dict)
