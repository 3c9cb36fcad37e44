-- Count only on a key that exists. Lua numbers are doubles, so a large total is returned as text.
-- KEYS: value.  ARGV: delta.
if redis.call('EXISTS', KEYS[1]) == 0 then return false end
local total = redis.call('INCRBY', KEYS[1], ARGV[1])
if total < 1e15 and total > -1e15 then return total end
return redis.call('GET', KEYS[1])
