-- A tag's stamp.  KEYS: the tag.  ARGV: a fresh stamp, least lifetime in ms ('' for ever).
-- Changing an expiry drops the local copies that watch the tag, so it is doubled and seldom touched.
local stamp = redis.call('GET', KEYS[1])
local ttl = stamp and redis.call('PTTL', KEYS[1]) or -2
if ttl == -1 then return stamp end
stamp = stamp or ARGV[1]
if ARGV[2] == '' then
  redis.call('SET', KEYS[1], stamp)
elseif ttl < tonumber(ARGV[2]) then
  redis.call('SET', KEYS[1], stamp, 'PX', string.format('%d', 2 * ARGV[2]))
end
return stamp
