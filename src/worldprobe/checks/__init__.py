"""Checks: one file each, with what it needs, what it measures, its typed result and its sentences."""
