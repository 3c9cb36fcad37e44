-- Stands in for a large value on the tracker's connection, whose replies count against the limit for subscribers.  KEYS: value.
return redis.sha1hex(redis.call('GET', KEYS[1]) or '')
