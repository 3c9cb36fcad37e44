-- KEYS: value (which routes the call), lease.  ARGV: token, ms with its lingering.
local lease = redis.pcall('GET', KEYS[2])
if type(lease) ~= 'string' or string.sub(lease, 1, 25) ~= 'L' .. ARGV[1] then return 0 end
return redis.call('PEXPIRE', KEYS[2], ARGV[2])
