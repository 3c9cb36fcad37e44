-- Which tables are followed, and when each mark was last written. stores/marks.py explains both.
-- KEYS: followed (a hash), log (a sorted set), notice, the stamp of everything, and then the marks' stamps.
-- A table's field is "<until> :<since> <column>:<since> ...". Times are microseconds, and never run backwards.
local followed, log, notice, everything = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local op, FIRST = ARGV[1], 5
local function text(number) return string.format('%d', number) end

local intact = redis.call('TYPE', followed).ok == 'hash' and redis.call('TYPE', log).ok == 'zset'
-- Writes may have gone unheard while a part was missing, so no entry counts any longer.
if not intact then redis.call('DEL', followed, log, everything) end
local time = redis.call('TIME')
local now = math.max(time[1] * 1000000 + time[2], (redis.call('ZSCORE', log, '') or 0) + 1)

local function keep(ms)
  redis.call('HSETNX', followed, '', '')
  redis.call('ZADD', log, text(now), '')
  for _, key in ipairs({followed, log}) do
    if redis.call('PTTL', key) < ms then redis.call('PEXPIRE', key, text(2 * ms)) end
  end
end

local function extend(name, field, ms)
  local ends, columns = string.match(field, '^(%d+)(.*)$')
  redis.call('HSET', followed, name, text(math.max(tonumber(ends), now + ms * 1000)) .. columns)
end

if op == 'write' then -- ARGV: the marks.  Returns the stamps that it deleted.
  local deleted = intact and {} or {everything}
  if not intact then return deleted end
  redis.call('ZREM', log, '') -- a full Redis refuses the log's growth unless the script has written already
  redis.call('ZADD', log, text(now), '')
  local ended = {}
  for index = FIRST, #KEYS do
    local mark = ARGV[index - FIRST + 2]
    local name, known = string.match(mark, '^(.*)%?(.*)$')
    if name then
      mark = nil
      for column in string.gmatch(redis.call('HGET', followed, name) or '', ' ([%w_]+):') do
        if not string.find(',' .. known .. ',', ',' .. column .. ',', 1, true) then mark = name .. '!' end
      end
    end
    if mark then
      redis.call('ZADD', log, text(now), mark)
      ended[#ended + 1] = KEYS[index]
    end
  end
  local excess = math.max(redis.call('ZCARD', log) - LOG_SIZE, redis.call('ZCOUNT', log, 0, text(now - LOG_AGE)))
  if excess > 100 then -- what is forgotten counts as a write to everything, at the time of the last of it
    local last = redis.call('ZRANGE', log, excess - 1, excess - 1, 'WITHSCORES')[2]
    redis.call('ZREMRANGEBYRANK', log, 0, excess - 1)
    redis.call('ZADD', log, 'NX', last, '!')
    redis.call('ZADD', log, text(now), '')
  end
  for _, key in ipairs(ended) do
    if redis.call('DEL', key) == 1 then deleted[#deleted + 1] = key end
  end
  return deleted
end

local fresh, ms = ARGV[2], tonumber(ARGV[3])
if op == 'follow' then -- ARGV: a fresh stamp, ms, and pairs of table and column.  Returns now, notice, all fields.
  for index = 4, #ARGV, 2 do
    keep(ms)
    local field = redis.call('HGET', followed, ARGV[index]) or '0'
    for _, column in ipairs({'', ARGV[index + 1]}) do
      if not string.find(field, ' ' .. column .. ':', 1, true) then
        field = field .. ' ' .. column .. ':' .. text(now)
        redis.call('DEL', notice)
      end
    end
    extend(ARGV[index], field, ms)
  end
  local fields, kept = redis.call('HGETALL', followed), {}
  for index = 1, #fields, 2 do
    local ends = tonumber(string.match(fields[index + 1], '^%d+'))
    if ends and ends < now then
      redis.call('HDEL', followed, fields[index])
      redis.call('DEL', notice)
    elseif ends then
      kept[#kept + 1], kept[#kept + 2] = fields[index], fields[index + 1]
    end
  end
  return {now, take_stamp(notice, fresh, 600000), kept}
end

-- 'stamp'.  ARGV: a fresh stamp, ms, the marks, and the tables.  Returns now, the tables' fields, times and stamps.
keep(ms)
local count, fields, times, stamps = #KEYS - FIRST + 1, {}, {}, {}
for index = 1, count do
  times[index] = redis.call('ZSCORE', log, ARGV[3 + index]) or '0'
  stamps[index] = take_stamp(KEYS[FIRST + index - 1], fresh, ms)
end
for index = 4 + count, #ARGV do
  local field = redis.call('HGET', followed, ARGV[index])
  if field then
    extend(ARGV[index], field, ms)
    fields[#fields + 1], fields[#fields + 2] = ARGV[index], field
  end
end
return {now, fields, times, stamps}
