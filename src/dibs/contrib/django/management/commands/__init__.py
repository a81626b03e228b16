"""The commands that dibs adds to manage.py."""
