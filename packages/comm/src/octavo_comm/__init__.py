"""Transports for KV blocks."""
