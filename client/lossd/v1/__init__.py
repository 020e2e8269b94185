"""The messages of `protos/lossd/v1`. `make stubs` generates the other files here."""
