"""Where values live: in Redis, or embedded in this process. Both stores pass one suite."""
