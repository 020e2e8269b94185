"""Array conversion, buffer pooling and other utilities with no knowledge of the protocol."""
