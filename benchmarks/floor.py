"""What a cold batch costs with our keys, a lease and a meta beside each value: two scripts, and no other work."""

import pickle
from types import SimpleNamespace
from typing import Any

from cacheguard.runtime.io import SYNC, run
from cacheguard.stores.redis.client.topology import from_url
from cacheguard.stores.redis.store import RedisStore

# KEYS: the values, then their leases, then their metas.
_LEASE = """
local count, found = #KEYS / 2, redis.call('MGET', unpack(KEYS))
for i = 1, count do
  if not found[i] and not found[count + i] then redis.call('SET', KEYS[count + i], ARGV[1], 'PX', 3000) end
end
return found
"""
_STORE = """
local count = #KEYS / 3
local leases = redis.call('MGET', unpack(KEYS, count + 1, 2 * count))
for i = 1, count do
  if leases[i] == ARGV[1] then
    redis.call('SET', KEYS[i], ARGV[i + 1], 'EX', 300)
    redis.call('SET', KEYS[2 * count + i], ARGV[1], 'EX', 300)
  end
end
return redis.call('DEL', unpack(KEYS, count + 1, 2 * count))
"""


def leases_alone(url: str) -> SimpleNamespace:
    node = RedisStore(from_url(url)).topology.primary("")
    lease, store = run(node.call(SYNC, [("SCRIPT", "LOAD", _LEASE), ("SCRIPT", "LOAD", _STORE)], None))

    def call(script: bytes, keys: list[str], *arguments: Any) -> Any:
        return run(node.call(SYNC, [("EVALSHA", script, str(len(keys)), *keys, "token", *arguments)], None))[0]

    def get_or_load_many(keys: list[str], load: Any) -> Any:
        leases = [f"lease:{key}" for key in keys]
        assert not any(call(lease, [*keys, *leases]))
        loaded = load(keys)
        metas = [f"meta:{key}" for key in keys]
        assert call(store, [*keys, *leases, *metas], *map(pickle.dumps, loaded.values())) == len(keys)
        return loaded

    return SimpleNamespace(get_or_load_many=get_or_load_many)
