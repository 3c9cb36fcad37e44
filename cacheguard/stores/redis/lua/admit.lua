-- A limited number of slots, each held until a time on this server's clock: a semaphore, or a moving window.
-- KEYS: the sorted set.  ARGV: token, limit, ms.  Without ARGV, it lists the holders.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local lapsed = redis.pcall('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
if type(lapsed) == 'table' then
  if not string.find(lapsed.err, 'WRONGTYPE') then return lapsed end
  redis.call('DEL', KEYS[1])
end
if not ARGV[1] then return redis.call('ZRANGE', KEYS[1], 0, -1) end

if not redis.call('ZSCORE', KEYS[1], ARGV[1]) and redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[2]) then
  return redis.call('ZRANGE', KEYS[1], 0, 0, 'WITHSCORES')[2] - now
end
redis.call('ZADD', KEYS[1], now + ARGV[3], ARGV[1])
if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[3]) then redis.call('PEXPIRE', KEYS[1], ARGV[3]) end
return 0
