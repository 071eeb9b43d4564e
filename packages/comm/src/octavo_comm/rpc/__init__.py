"""gRPC: the handshake and releases of every built-in transport, and blocks between hosts."""
