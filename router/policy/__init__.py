"""Choosing a rank for a request."""
