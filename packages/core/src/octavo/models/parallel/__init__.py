"""A part of a model for each rank. It is cut from outside: the families know nothing of it."""
