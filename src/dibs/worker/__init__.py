"""Claiming tasks and running their handlers."""
