-- The stamp that a write to a key deletes, if the key still holds the entry that a load read.
-- KEYS: value, meta, lease, stamp.  ARGV: the entry's token, or the digest of a bare value; a fresh stamp; ms.
local found = redis.call('MGET', KEYS[2], KEYS[3])
local same
if #ARGV[1] == 40 then
  local value = redis.pcall('GET', KEYS[1])
  same = type(value) == 'string' and redis.sha1hex(value) == ARGV[1]
elseif redis.call('EXISTS', KEYS[1]) == 1 then
  same = string.match(found[1] or '', '^%w+ (%w+)') == ARGV[1]
else
  same = string.match(found[2] or '', '^M%w+ (%w+)') == ARGV[1]
end
return same and take_stamp(KEYS[4], ARGV[2], ARGV[3])
