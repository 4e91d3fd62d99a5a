"""The REST endpoints and their keys. They take a batch of requests from any server."""
