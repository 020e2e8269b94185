"""Sends calls to a server over gRPC or shared memory, with retries and deadlines."""
