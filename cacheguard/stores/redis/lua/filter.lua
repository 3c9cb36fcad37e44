-- A shared Bloom filter. Any of its keys may be evicted at any time, and a part must never pass for the whole.
-- KEYS: state (a hash), bitmap, log of added members, upload, stamp (what readers watch).
-- ARGV: the operation, then its arguments.
local state, bitmap, log, upload, stamp = unpack(KEYS)
local operation = ARGV[1]
for index, kind in ipairs({'hash', 'string', 'list', 'string', 'string'}) do
  local found = redis.call('TYPE', KEYS[index]).ok
  if found ~= kind and found ~= 'none' then redis.call('DEL', unpack(KEYS)) end
end
local fields = redis.call('HMGET', state, 'header', 'generation', 'size', 'position', 'building', 'bits_set', 'highest')
local whole = fields[1] and redis.call('STRLEN', bitmap) == tonumber(fields[3])
local position = tonumber(fields[4]) or 0

local function set_bits(key, first)
  local new = 0
  for i = first, #ARGV do new = new + 1 - redis.call('SETBIT', key, ARGV[i], 1) end
  return new
end

local function changed()
  local time = redis.call('TIME')
  redis.call('SET', stamp, time[1] .. time[2] .. ':' .. position)
end

if operation == 'state' then -- the reader's position, or ''
  local behind, added = ARGV[2] ~= '' and position - ARGV[2] or -1, false
  if behind == 0 then
    added = {}
  elseif behind > 0 and behind <= redis.call('LLEN', log) then
    added = redis.call('LRANGE', log, -behind, -1)
  end
  return {whole and fields[1] or false, position, added, redis.call('GET', stamp), fields[6], fields[7]}

elseif operation == 'add' then -- generation, highest or '', log length, the same while building, n, n members, bits
  local count = tonumber(ARGV[6])
  if whole then
    if fields[2] ~= ARGV[2] then return 0 end
    redis.call('HINCRBY', state, 'bits_set', set_bits(bitmap, 7 + count))
    if ARGV[3] ~= '' and tonumber(ARGV[3]) > tonumber(fields[7]) then redis.call('HSET', state, 'highest', ARGV[3]) end
  else
    redis.call('HDEL', state, 'header')
  end
  if not fields[4] then redis.call('DEL', log) end -- the state was lost, and with it the log's position
  for i = 7, 6 + count do redis.call('RPUSH', log, ARGV[i]) end
  redis.call('LTRIM', log, -ARGV[fields[5] and 5 or 4], -1)
  position = redis.call('HINCRBY', state, 'position', count)
  changed()
  return 1

elseif operation == 'begin' then -- generation
  redis.call('HSET', state, 'building', ARGV[2], 'position', position)
  redis.call('DEL', upload)
  return position - redis.call('LLEN', log)

elseif operation == 'upload' then -- generation, offset, bytes
  if fields[5] ~= ARGV[2] or redis.call('STRLEN', upload) ~= tonumber(ARGV[3]) then return 0 end
  redis.call('APPEND', upload, ARGV[4])
  return redis.call('EXPIRE', upload, 600)

elseif operation == 'swap' then -- generation, header, size, bits set, highest, position, bits
  if fields[5] ~= ARGV[2] or redis.call('STRLEN', upload) ~= tonumber(ARGV[4]) then return -1 end
  set_bits(upload, 8)
  if position ~= tonumber(ARGV[7]) then return 0 end
  redis.call('RENAME', upload, bitmap)
  redis.call('PERSIST', bitmap)
  redis.call('HSET', state, 'generation', ARGV[2], 'header', ARGV[3], 'size', ARGV[4], 'bits_set', ARGV[5],
    'highest', ARGV[6])
  redis.call('HDEL', state, 'building')
  changed()
  return 1
end
