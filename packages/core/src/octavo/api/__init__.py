"""The Python API, and the one generation path that the server shares with it."""
