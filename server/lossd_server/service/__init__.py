"""Serves an engine over gRPC and shared memory, with admission control, authentication and metrics."""
