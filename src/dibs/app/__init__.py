"""Typed handlers, and what they see while running."""
