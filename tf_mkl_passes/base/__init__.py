"""Errors, settings, and the report as data. Private."""
