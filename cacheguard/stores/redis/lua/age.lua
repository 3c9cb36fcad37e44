-- For tests: take time off a key's life, and off the places in one of our sorted sets.  KEYS: the key.  ARGV: ms.
local ttl = redis.call('PTTL', KEYS[1])
if ttl < 0 then return 0 end
if string.sub(KEYS[1], 1, 4) == '~cg:' and redis.call('TYPE', KEYS[1]).ok == 'zset' then
  for _, token in ipairs(redis.call('ZRANGE', KEYS[1], 0, -1)) do redis.call('ZINCRBY', KEYS[1], -ARGV[1], token) end
end
return redis.call('PEXPIRE', KEYS[1], string.format('%d', ttl - ARGV[1]))
