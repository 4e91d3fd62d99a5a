"""The servers that can stand in front of the endpoints: their processes, ports and batching."""
