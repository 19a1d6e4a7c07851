"""The command line. It is a user of the public API."""
