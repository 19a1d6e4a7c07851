"""The closed loop and imagination."""
