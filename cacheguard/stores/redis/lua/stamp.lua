-- A tag's stamp.  KEYS: the tag.  ARGV: a fresh stamp, least lifetime in ms.
return take_stamp(KEYS[1], ARGV[1], ARGV[2])
