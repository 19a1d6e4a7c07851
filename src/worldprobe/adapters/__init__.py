"""Other people's libraries, behind the interfaces that the engine uses."""
