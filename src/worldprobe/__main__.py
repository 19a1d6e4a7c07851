"""`python -m worldprobe`."""

from worldprobe.cli.main import app

app(prog_name="worldprobe")
