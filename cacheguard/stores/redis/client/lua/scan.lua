-- A script, because a proxy hangs up on a bare SCAN.  KEYS: one that routes the call.  ARGV: cursor, glob.
-- Returns the keys, and last the next cursor.
local found = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000)
table.insert(found[2], found[1])
return found[2]
