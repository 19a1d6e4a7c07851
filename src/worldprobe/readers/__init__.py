"""Reading logs from files and from memory."""
