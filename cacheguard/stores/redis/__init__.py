"""The store in Redis: commands and Lua scripts over client/."""
