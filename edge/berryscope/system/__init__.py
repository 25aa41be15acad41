"""Operating system helpers: files, paths, the cache, CPU cores, locks, config types and password redaction."""
