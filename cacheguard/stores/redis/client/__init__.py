"""A Redis client that knows nothing of caching. From the bottom up: connection, tracker, node, topology, router."""
