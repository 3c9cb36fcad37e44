-- Delete a key only if it holds a loaded value: a plain one is state, and may be newer than the invalidation.
-- KEYS: value, meta, lease, its dependents' stamp.
if redis.call('DEL', KEYS[3]) == 1 then redis.pcall('PUBLISH', '~cg:wake', KEYS[1]) end
if redis.call('DEL', KEYS[2]) == 1 then redis.call('DEL', KEYS[1]) end
redis.call('DEL', KEYS[4])
return 1
