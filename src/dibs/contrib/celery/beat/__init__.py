"""What Celery's beat does, done by dibs's scheduler. docs/how-to/celery-beat.md has the details."""
