"""The field log and its replication."""
