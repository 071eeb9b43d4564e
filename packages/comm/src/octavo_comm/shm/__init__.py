"""Shared memory: blocks between two processes of one Linux host."""
