"""Reports what is read of a request's attributes, by giving it another class for a while."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from cacheguard.pages.mappings import OnKey, WatchedDict, own_dict, unwatched

_STAND_INS, _WATCH, _GET = "_cacheguard_stand_ins", "_cacheguard_watch", "_cacheguard_get"
_FETCHES = {"GET": "query", "args": "query", "COOKIES": "cookie", "cookies": "cookie"}
_REQUEST_CLASSES = ("django.", "rest_framework.", "flask.", "werkzeug.")


def swap_class(target: object, kind: type) -> None:
    vars(object)["__class__"].__set__(target, kind)  # a lazy object hides this behind a property


def real_class(target: object) -> type:
    return vars(type(target)).get("cacheguard_real", type(target))


def subclass_of(original: Any, members: Mapping[str, object]) -> type:
    real = vars(original).get("cacheguard_real", original)
    return type(
        real.__name__, (original,), {**members, "__slots__": (), "__module__": real.__module__, "cacheguard_real": real}
    )


def give_attributes(target: Any, names: tuple[str, ...], get: Callable[[str, Callable[[], Any]], Any]) -> None:
    """While the object itself lacks one of them, `get` is given its name and the call that works out the real one."""
    own_dict(target)[_GET] = get
    original: Any = type(target)
    swap_class(target, _class_with_attributes(original, names))


@functools.lru_cache(256)
def _class_with_attributes(original: Any, names: tuple[str, ...]) -> type:
    return subclass_of(original, {**{name: _Given(original, name) for name in names}, "__class__": _REAL_CLASS})


class _Given:
    def __init__(self, original: type, name: str) -> None:
        self._member: Any = inspect.getattr_static(original, name, None)
        self._name = name

    def __get__(self, target: Any, kind: type | None = None) -> Any:
        return (
            self if target is None else own_dict(target)[_GET](self._name, lambda: self._member.__get__(target, kind))
        )


_REAL_CLASS = property(real_class, swap_class)


class StandIns:
    """Until `stop`, some attributes of a request are handed out through these functions. Others cost nothing more.

    The `derived` ones are worked out anew for each use, since only then are the reads behind them seen.
    """

    def __init__(
        self, target: Any, listener: Any, makers: Mapping[str, Callable[[Any, Any], Any]], derived: tuple[str, ...]
    ) -> None:
        self.listener, self.makers, self.made = listener, makers, dict[str, tuple[Any, Any]]()
        self._target, self._derived = target, derived
        own_dict(target)[_STAND_INS] = self
        self.set_class(type(target))

    def set_class(self, original: Any) -> None:
        self._original = original
        swap_class(self._target, _class_with_stand_ins(original, tuple(self.makers), self._derived))

    def stop(self) -> None:
        swap_class(self._target, self._original)
        own_dict(self._target).pop(_STAND_INS, None)


@functools.lru_cache(256)
def _class_with_stand_ins(original: Any, names: tuple[str, ...], derived: tuple[str, ...]) -> type:
    def set_class(self: Any, kind: type) -> None:  # middleware may give the request a class of its own
        stand_ins = own_dict(self).get(_STAND_INS)
        stand_ins.set_class(kind) if stand_ins else swap_class(self, kind)

    members = {name: _stand_in(original, name, name in derived) for name in (*names, *derived)}
    return subclass_of(original, {**members, "__class__": property(real_class, set_class)})


def _stand_in(original: type, name: str, is_derived: bool) -> property:
    member: Any = inspect.getattr_static(original, name, None)

    def compute(self: Any) -> Any:
        if member is None:
            raise AttributeError(name)
        return member.__get__(self, original) if hasattr(member, "__get__") else member

    def get_derived(self: Any) -> Any:
        if name in (own := own_dict(self)):
            return own[name]
        try:
            return compute(self)
        finally:
            own.pop(name, None)

    def get(self: Any) -> Any:
        own = own_dict(self)
        if not (stand_ins := own.get(_STAND_INS)) or (listener := stand_ins.listener).is_deaf():
            return own[name] if name in own else compute(self)
        if name in own:
            real = own[name]
        else:
            with listener.unheard():  # parsing the cookies is not reading them
                real = compute(self)
        if name in _FETCHES:
            listener.fetched(_FETCHES[name], real)
        if (made := stand_ins.made.get(name)) and made[0] is real:
            return made[1]
        if (given := stand_ins.makers[name](listener, real)) is not real:
            stand_ins.made[name] = (real, given)
        return given

    def put(self: Any, value: object) -> None:
        if hasattr(member, "__set__"):
            member.__set__(self, unwatched(value))
        else:
            own_dict(self)[name] = unwatched(value)

    def delete(self: Any) -> None:
        own_dict(self).pop(name, None)

    return property(get_derived if is_derived else get, put, delete)


@contextlib.contextmanager
def watching(
    target: Any, on_read: OnKey, on_write: OnKey, known: Container[str], replacers: Mapping[str, Callable[[Any], Any]]
) -> Iterator[None]:
    """Report each attribute that is read of `target`, present or not.

    The `known` ones are not reported, nor is what only computes its result from other attributes. Those in `replacers`
    are handed out through their function instead.
    """
    original: Any = type(target)
    own_dict(target)[_WATCH] = (on_read, on_write, known, replacers)
    swap_class(target, _watched_class(original))
    try:
        yield
    finally:
        if type(target) is _watched_class(original):
            swap_class(target, original)
        else:  # the view has given it another class, so what it read after that is unknown
            on_read("__dict__")
        del own_dict(target)[_WATCH]


def attributes(target: Any) -> dict[str, Any]:
    return {name: value for name, value in own_dict(target).items() if name not in (_STAND_INS, _WATCH, _GET)}


def is_settable(member: Any) -> bool:
    """A slot, or a property with a setter: its value may be kept where the watch does not see it."""
    if isinstance(member, property):
        return member.fset is not None
    return inspect.isdatadescriptor(member)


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
    if str(getattr(code, "__module__", "")).startswith(_REQUEST_CLASSES):
        return inspect.isfunction(member) and name in own_dict(target)
    return not isinstance(member, property) or is_settable(member) or hasattr(member, "__dict__")


@functools.lru_cache(256)
def _watched_class(original: Any) -> type:
    def report(self: Any, name: str) -> None:
        on_read, _, known, _ = own_dict(self)[_WATCH]
        if name not in known and _holds_state(self, original, name):
            on_read(name)

    def __getattribute__(self: Any, name: str) -> Any:
        if (state := own_dict(self).get(_WATCH)) is None:  # an object that was made from this one's class
            return original.__getattribute__(self, name)
        if name == "__dict__":  # vars(request), or a property that goes around its own class
            return WatchedDict(
                own_dict(self), lambda key: report(self, key) if type(key) is str else state[0](name), state[1]
            )
        if name in state[3]:
            return state[3][name](original.__getattribute__(self, name))
        if not name.startswith("__"):
            report(self, name)
        return original.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if state := own_dict(self).get(_WATCH):
            state[1](name)
        original.__setattr__(self, name, value)

    return subclass_of(original, {"__getattribute__": __getattribute__, "__setattr__": __setattr__})
