"""The bundled demo: a subject file and its weights."""
