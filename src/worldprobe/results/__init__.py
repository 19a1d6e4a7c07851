"""The one style of result: claims, tables and charts, and their rendering as text and figures."""
