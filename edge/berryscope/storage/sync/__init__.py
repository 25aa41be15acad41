"""Exactly-once replication of records and images from devices to a collector."""

from berryscope.storage.sync.collector import CollectResult, collect_batches
from berryscope.storage.sync.sender import SendResult, send_log

__all__ = ["CollectResult", "SendResult", "collect_batches", "send_log"]
