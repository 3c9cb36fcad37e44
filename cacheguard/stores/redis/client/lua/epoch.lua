-- Names this server in its present run and role. A restart or a promotion changes the name.
local server, replication = redis.pcall('INFO', 'server'), redis.pcall('INFO', 'replication')
local identity
if type(server) == 'string' and type(replication) == 'string' then
  identity = (string.match(server, 'run_id:(%x+)') or '') .. (string.match(replication, 'master_replid2:(%x+)') or '')
elseif string.find(server.err or '', 'can.t run') or string.find(server.err or '', 'permission') then
  identity = tostring(redis) -- the ACL denies INFO. This is an address, which differs from one process to the next
end
return string.sub(redis.sha1hex(identity or ''), 1, 8)
