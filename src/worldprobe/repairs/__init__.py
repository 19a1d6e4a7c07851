"""Repairs: one file a family, and the search that the families share."""
