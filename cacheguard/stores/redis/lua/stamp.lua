-- A tag's stamp.  KEYS: the tag.  ARGV: a fresh stamp, least lifetime in ms.
-- Changing an expiry drops the local copies that watch the tag, so it is doubled and seldom touched.
local stamp = redis.pcall('GET', KEYS[1])
local sound = type(stamp) == 'string' and #stamp == #ARGV[1] and string.match(stamp, '^%x+$')
local ttl = sound and redis.call('PTTL', KEYS[1]) or -2
local least = math.max(tonumber(ARGV[2]), ttl == -1 and 604800000 or 0) -- format 1 kept some for ever
if ttl < least then redis.call('SET', KEYS[1], sound or ARGV[1], 'PX', string.format('%d', 2 * least)) end
return sound or ARGV[1]
