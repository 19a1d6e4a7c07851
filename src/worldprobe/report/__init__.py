"""Reports: JSON, terminal text and HTML from one object. Nothing here computes."""
