"""Watches what a view reads of its request.

A decorator sees a response before the middleware that would add Vary or Set-Cookie to it, so those prove nothing.
What counts is what the view read. A page is served only to requests that agree with its render on all of that.
"""

import contextlib
import datetime
import functools
import inspect
import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from cacheguard.config.arguments import key_text
from cacheguard.stores.keys import digest

# Parts of the environ that the key covers, or that are the same for every visitor.
_COVERED = frozenset({
    "HTTP_HOST", "PATH_INFO", "QUERY_STRING", "REQUEST_METHOD", "SCRIPT_NAME", "SERVER_NAME", "SERVER_PORT",
    "wsgi.url_scheme", "wsgi.errors",
})  # fmt: skip
VISITOR = frozenset({"user", "session", "messages", "permissions"})
_SCALARS = (str, int, float, bytes, type(None))
_CHANGES_ALL_THE_TIME = re.compile("last|seen|updated|modified").search


class Recorder:
    """What one render has read, by name: "env:HTTP_ACCEPT", "cookie:theme", "request:tenant", "user" and so on."""

    def __init__(self, value: Callable[[str], str], ignored_attributes: Container[str]) -> None:
        self._value, self._ignored = value, ignored_attributes
        self.values: dict[str, str] = {}
        self.refusal: str | None = None  # why the page cannot be stored
        self.vary: list[str] = []  # what middleware will add to Vary because of these reads
        self._busy = False

    def note(self, name: str) -> None:
        # Working out a value reads the request too. Those reads are ours, not the view's.
        if name not in self.values and not self._busy:
            self._busy = True
            try:
                self.values[name] = self._value(name)
            except TypeError:
                self.refuse(f"reads {name}")
            finally:
                self._busy = False

    def note_attribute(self, owner: str, name: str) -> None:
        if self._busy or name in self._ignored:
            return
        if "nonce" in name.lower():
            self.refuse("uses a CSP nonce")
        else:
            self.note(f"{owner}:{name}")

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def may_hold_credentials(self) -> bool:
        sent = (name for name, value in self.values.items() if value not in ("None", "[]"))
        return any(
            name.startswith(("cookie:", "env:HTTP_")) and not name.startswith("env:HTTP_ACCEPT") for name in sent
        )

    def environ(self, environ: Any, covered: Container[str] = (), on_write: Any = None) -> Any:
        def read(name: str) -> None:
            if name not in _COVERED and name not in covered:
                self.note(f"env:{name}")

        return Watched(environ, read, lambda: self.refuse("reads every header"), on_write)

    def headers(self, headers: Any, covered: Container[str] = ()) -> Any:
        def read(name: str) -> None:
            if (key := environ_name(name)) not in _COVERED and key not in covered:
                self.note(f"env:{key}")

        return Watched(headers, read, lambda: self.refuse("reads every header"))

    def cookies(self, cookies: Any) -> Any:
        kind = _WatchedDict if type(cookies) is dict else Watched
        return kind(cookies, lambda name: self.note(f"cookie:{name}"), lambda: self.note("env:HTTP_COOKIE"))


def environ_name(header: str) -> str:
    name = header.strip().upper().replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"


def fingerprint(thing: Any) -> str:
    """Who it is and what its fields hold, so that a changed role or flag is another visitor.

    Related rows count if they are loaded already, since a load would use them without a query that we could follow.
    """
    if not hasattr(thing, "__dict__") or getattr(thing, "is_anonymous", None) is True:
        return key_text(thing)
    identity = f"{thing.__class__.__qualname__} {thing.get_id()}" if hasattr(thing, "get_id") else key_text(thing)
    rows, seen, texts = [thing], {id(thing)}, []
    for row in rows:
        for name, value in sorted(_loaded_fields(row).items()):
            related = [each for each in (value if isinstance(value, list | set) else [value]) if _is_row(each)]
            rows += [each for each in related if id(each) not in seen]
            seen.update(map(id, related))
            if isinstance(value, _SCALARS):
                texts.append(f"{name}={value!r}")
            elif not (isinstance(value, datetime.datetime) and _CHANGES_ALL_THE_TIME(name)):
                with contextlib.suppress(TypeError):
                    texts.append(f"{name}={key_text(value)}")
    return digest(f"{identity} {sorted(texts)}")


def _is_row(thing: object) -> bool:
    return hasattr(type(thing), "_meta") and hasattr(type(thing), "pk") or hasattr(type(thing), "__mapper__")


def _loaded_fields(row: Any) -> dict[str, Any]:
    own = vars(row)
    fields = {name: value for name, value in own.items() if name[0] != "_"}
    if "_state" in own:  # Django keeps related rows apart
        fields |= getattr(own["_state"], "fields_cache", {})
        fields |= {name: list(rows) for name, rows in own.get("_prefetched_objects_cache", {}).items()}
    return fields


class Watched:
    """Stands in for a mapping, and reports which keys are read. Any other use counts as reading all of it."""

    def __init__(self, target: Any, on_key: Any, on_all: Any, on_write: Any = None) -> None:
        self._target, self._on_key, self._on_all, self._on_write = target, on_key, on_all, on_write
        self._written: set[Any] = set()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def _read(self, key: Any) -> Any:
        if not isinstance(key, str):
            self._on_all()
        elif key not in self._written:
            self._on_key(key)
        return self._target

    def __getitem__(self, key: Any) -> Any:
        return self._read(key)[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._read(key)

    def get(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        return self._read(key).get(key, *args, **kwargs)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._written.add(key)
        if self._on_write:
            self._on_write(key)
        self._target[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._read(key)[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in ("getlist", "get_all", "pop", "setdefault"):
            return lambda key, *args, **kwargs: getattr(self._read(key), name)(key, *args, **kwargs)
        self._on_all()
        return found

    def _all(self) -> Any:
        self._on_all()
        return self._target

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __eq__(self, other: object) -> bool:
        return self._all() == other

    def __repr__(self) -> str:
        return repr(self._all())

    def __str__(self) -> str:
        return str(self._all())


class _WatchedDict(Watched, dict[str, Any]):  # type: ignore[misc]
    """For code that insists on a real dict, as json does."""

    def __init__(self, target: Any, *callbacks: Any) -> None:
        Watched.__init__(self, target, *callbacks)
        dict.update(self, target or {"": ""})  # json does not look into a dict that is empty

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "keys", "values", "copy", "pop", "setdefault"):
            return self.__getattr__(name)
        return object.__getattribute__(self, name)


@contextlib.contextmanager
def watching(
    target: Any, on_read: Callable[[str], None], substitutes: Mapping[str, Any], known: Container[str] = ()
) -> Iterator[set[str]]:
    """Report each attribute that is read of `target` before it is written, present or not. Yields those written.

    The `known` ones are not reported, nor is what only computes its result from other attributes. A substitute is
    handed out in place of the real attribute; if it is a callable in a tuple, that is called on each read and the real
    attribute is handed out.
    """
    original: Any = type(target)
    written: set[str] = set()
    _own(target)[_STATE] = (on_read, substitutes, known, written)
    object.__setattr__(target, "__class__", _watched_class(original))
    try:
        yield written
    finally:
        object.__setattr__(target, "__class__", original)
        del _own(target)[_STATE]


_STATE = "_cacheguard_watch"
_UNWATCHED: Any = (lambda name: None, {}, (), set())


_FRAMEWORKS = ("django.", "rest_framework.", "flask.", "werkzeug.")


def attribute_text(target: Any, name: str) -> str:
    """The value of an attribute that `watching` reported. A class's default is the same for everyone."""
    own = _own(target)
    if name == "__dict__":
        raise TypeError("all attributes at once cannot be compared")
    if name in own:
        return fingerprint(own[name]) if _is_row(own[name]) else key_text(own[name])
    if not _is_settable(inspect.getattr_static(type(target), name, None)):
        return "absent"
    try:
        return key_text(object.__getattribute__(target, name))
    except AttributeError:
        return "absent"


def _own(target: Any) -> dict[str, Any]:
    return object.__getattribute__(target, "__dict__")


def _holds_state(target: Any, kind: type, name: str) -> bool:
    """Whether a hook may have put something of this visitor's under that name, even if the class has the name too."""
    for base in kind.__mro__:
        if name in vars(base):
            member = vars(base)[name]
            break
    else:
        return True
    if not hasattr(member, "__get__"):  # a default, such as `tenant = None`
        return True
    code = getattr(member, "fget", None) or getattr(member, "func", member)
    if str(getattr(code, "__module__", "")).startswith(_FRAMEWORKS):
        return inspect.isfunction(member) and name in _own(target)
    return not isinstance(member, property) or _is_settable(member) or hasattr(member, "__dict__")


def _is_settable(member: Any) -> bool:
    """A slot, or a property with a setter: its value may be kept where the watch does not see it."""
    if isinstance(member, property):
        return member.fset is not None
    return inspect.isdatadescriptor(member)


@functools.cache
def _watched_class(original: Any) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        on_read, substitutes, known, written = _own(self).get(_STATE, _UNWATCHED)
        if name == "__dict__":  # vars(request), or a property that goes around its own class

            def on_key(key: str) -> None:
                if key not in written and key not in known and _holds_state(self, original, key):
                    on_read(key)

            return _WatchedDict(_own(self), on_key, lambda: on_read(name), written.add)
        if name not in written:
            if name in substitutes:
                if type(substitutes[name]) is not tuple:
                    return substitutes[name]
                substitutes[name][0]()
            elif name not in known and not name.startswith("__") and _holds_state(self, original, name):
                on_read(name)
        return original.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if state := _own(self).get(_STATE):
            state[3].add(name)
        original.__setattr__(self, name, value)

    def __contains__(self: Any, name: str) -> bool:
        _own(self).get(_STATE, _UNWATCHED)[0](name)
        return original.__contains__(self, name)

    methods = {"__getattribute__": __getattribute__, "__setattr__": __setattr__, "__slots__": ()}
    if hasattr(original, "__contains__"):  # `"user" in g`
        methods["__contains__"] = __contains__
    return type(original.__name__, (original,), {**methods, "__module__": original.__module__})
