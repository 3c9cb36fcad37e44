"""Names of keys in the store, and patterns over them.

A value stays under the user's key. Its companions start with `~cg:` and share its Cluster slot:

    ~cg:m…   what we know of the value (see entry.py)
    ~cg:l…   the lease, or a remembered "not found"
    ~cg:f…   the fence of a delayed second delete
    ~cg:d…   the stamp of the entries that were made from it
"""

import functools
import hashlib
import itertools
import re
from binascii import crc_hqx

OURS = "~cg:"
STAMP = f"{OURS}tag:"  # starts the key of a stamp that belongs to no one entry
META, LEASE, FENCE, DEPENDENTS = "~cg:m", "~cg:l", "~cg:f", "~cg:d"
_SLOTS = 16384


def encode_key(key: str) -> bytes:
    """A lone surrogate, as a JSON request can hold, is text like any other."""
    return key.encode("utf-8", "surrogatepass")


def decode_key(raw: bytes) -> str:
    try:
        return raw.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:  # another client's
        return raw.decode(errors="replace")


def companion_suffix(key: str) -> str:
    """What follows a companion's prefix. Redis hashes the text in a key's first braces, or else the whole key."""
    if "}" not in key and key:
        return f"{{{key}}}"
    start = key.find("{")
    if start >= 0 and key.find("}", start) > start + 1:
        return f"={key}"
    return f"#{{{_slot_tags()[crc_hqx(encode_key(key), 0) % _SLOTS]}}}{key}"


def dependents_key(key: str) -> str:
    return DEPENDENTS + companion_suffix(key)


def is_companion(key: str) -> bool:
    return key.startswith((META, LEASE, FENCE, DEPENDENTS)) and key[len(META) : len(META) + 1] in ("{", "=", "#")


def owner(companion: str) -> str:
    """The key that a companion belongs to."""
    suffix = companion[len(META) :]
    if suffix[:1] == "{":
        return suffix[1:-1]
    return suffix[1:] if suffix[:1] == "=" else suffix.partition("}")[2]


def route_of(key: str) -> str:
    """The key that decides which server holds this one."""
    return owner(key) if is_companion(key) else key


@functools.cache
def _slot_tags() -> dict[int, int]:
    tags: dict[int, int] = {}
    for tag in itertools.count():
        tags.setdefault(crc_hqx(b"%d" % tag, 0) % _SLOTS, tag)
        if len(tags) == _SLOTS:
            break
    return tags


def digest(text: str) -> str:
    return hashlib.blake2b(encode_key(text), digest_size=16).hexdigest()


def common_start(*keys: str) -> str:
    alike = itertools.takewhile(lambda letters: len({*letters}) == 1, zip(*keys, strict=False))
    return "".join(letters[0] for letters in alike)


def escape_glob(text: str) -> str:
    return re.sub(r"([*?\[\]\\])", r"\\\1", text)


def glob_regex(glob: str) -> re.Pattern[str]:
    """A Redis glob as a regular expression, for `fullmatch`."""
    parts = []
    for token in re.findall(r"\\.|\[(?:\\.|[^\]])+\]|\*+|.", glob, re.DOTALL):
        if token[0] == "*":
            parts.append(".*")
        elif token == "?":
            parts.append(".")
        elif token[0] == "[" and len(token) > 1:
            members = re.sub(r"\\?([^-])", lambda found: re.escape(found[1]), token[1:-1].removeprefix("^"))
            parts.append(f"[{'^' if token[1] == '^' else ''}{members}]")
        else:
            parts.append(re.escape(token[-1]))
    return re.compile("".join(parts), re.DOTALL)


_SECRET = re.compile(r"session|token|secret|password|api.?key", re.IGNORECASE)


def shown_key(key: str) -> str:
    """A key as operators may see it: whatever follows a word such as "session" may be a credential."""
    found = _SECRET.search(key)
    return f"{key[: found.end()]}…{digest(key)[:6]}" if found else key
