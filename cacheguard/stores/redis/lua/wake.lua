-- A script, because a proxy without pub/sub hangs up on a bare PUBLISH.  KEYS: value.
redis.pcall('PUBLISH', '~cg:wake', KEYS[1])
return 1
