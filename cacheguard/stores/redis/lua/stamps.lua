-- For the scripts that give out stamps. `fresh` is a new one, and `ms` the least lifetime.
-- Changing an expiry drops the local copies that watch the key, so it is doubled and seldom touched.
local function take_stamp(key, fresh, ms)
  local stamp = redis.pcall('GET', key)
  local sound = type(stamp) == 'string' and #stamp == #fresh and string.match(stamp, '^%x+$')
  local ttl = sound and redis.call('PTTL', key) or -2
  local least = math.max(tonumber(ms), ttl == -1 and 604800000 or 0) -- format 1 kept some for ever
  if ttl < least then redis.call('SET', key, sound or fresh, 'PX', string.format('%d', 2 * least)) end
  return sound or fresh
end
