"""The queue's public face."""
