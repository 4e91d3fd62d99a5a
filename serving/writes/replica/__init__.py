"""Replicas: several hosts that apply one NATS JetStream stream, each to its own update log."""
