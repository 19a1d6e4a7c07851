"""Models and controllers from other libraries, described for worldprobe."""
