-- End a lease, for its owner only. stores/base.py explains the endings.
-- KEYS: value, meta, lease, and for a write its dependents' stamp.
-- ARGV: token, ending, data, ms ('' for no expiry), meta.
local token, how, ms = ARGV[1], ARGV[2], ARGV[4]
local lease = redis.pcall('GET', KEYS[3])
local done = 1

if type(lease) ~= 'string' or string.sub(lease, 1, 25) ~= 'L' .. token then return 0 end
if how == 'hand over' then how = string.sub(lease, -1) == '!' and 'value' or 'release' end
if how ~= 'release' then
  local value = redis.pcall('GET', KEYS[1])
  if type(value) == 'table' then value = NOT_A_STRING end
  local written = value and redis.sha1hex(value) ~= string.sub(lease, 26, 65)
  -- A value that expires takes its meta along. One that another client deletes does not.
  local deleted = not value and #lease >= 65 and redis.call('PTTL', KEYS[2]) ~= -2
  if written or deleted then
    how, done = 'release', 0
  end
end

redis.call('DEL', unpack(KEYS, 3))
if how == 'value' then
  if ms == '' then
    redis.call('MSET', KEYS[1], ARGV[3], KEYS[2], ARGV[5])
  else
    redis.call('SET', KEYS[1], ARGV[3], 'PX', ms)
    redis.call('SET', KEYS[2], ARGV[5], 'PX', #ARGV[3] < 65536 and ms or math.max(redis.call('PTTL', KEYS[1]), 1))
  end
elseif how == 'cool' then
  redis.call('SET', KEYS[3], 'F', 'PX', ms)
elseif how ~= 'release' then
  redis.call('DEL', KEYS[1], KEYS[2])
  if how == 'missing' then redis.call('SET', KEYS[3], 'M' .. ARGV[5] .. '\n' .. ARGV[3], 'PX', ms) end
  if how == 'uncacheable' then redis.call('SET', KEYS[2], 'P', 'PX', ms) end
end
if string.sub(lease, -1) == '!' then redis.pcall('PUBLISH', '~cg:wake', KEYS[1]) end
return done
