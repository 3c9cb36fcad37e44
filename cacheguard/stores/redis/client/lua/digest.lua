-- Stands in for a large value on the link, whose replies count against the limit for subscribers.  KEYS: value.
return redis.sha1hex(redis.call('GET', KEYS[1]) or '')
