"""`@cached`, for functions, methods and coroutines."""

import functools
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NamedTuple, cast

from cacheguard.config import settings
from cacheguard.config.arguments import (
    NO_ARGUMENTS,
    binder,
    fill,
    function_identity,
    in_every_database,
    key_template,
    key_text,
    placeholders,
    signature_of,
    whole_placeholders,
)
from cacheguard.config.policies import Declaration, compile_glob, require_arguments
from cacheguard.config.policy import Policy
from cacheguard.errors import ConfigurationError
from cacheguard.read.engine import Engine
from cacheguard.read.request import MISS, Arguments, Load, Request
from cacheguard.runtime.io import ASYNC, SYNC, run
from cacheguard.stores.keys import digest
from cacheguard.values.batches import AUDIENCE, read_many
from cacheguard.values.lists import ListLoad, read_list
from cacheguard.values.signatures import CachedDecorator, CachedOptions

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MAX_KEY_TEXT = 200

# For each engine: what the functions of one name have captured that no key can express.
_opaque_captures: weakref.WeakKeyDictionary[Engine, dict[str, list[object]]] = weakref.WeakKeyDictionary()


class _Binding(NamedTuple):
    """A function under one engine's policies."""

    policy: Policy
    audience: str
    loose_tags: tuple[str, ...]  # whose arguments the key may leave out, so that two calls share it and differ in tags


class CachedFunction:
    """One decorated function. It finds its engine at each call, since an adapter's depends on the current app."""

    def __init__(
        self,
        get_engine: Callable[[], Engine],
        function: Callable[..., Any],
        declaration: Declaration,
        options: CachedOptions,
    ) -> None:
        self._get_engine, self.function, self._declaration = get_engine, function, declaration
        self._warm, self._template = options.get("warm"), options.get("key")
        self.name, self._head, self._opaque = function_identity(function)
        size = options.get("page_size")
        self.page_size = 0 if size is None else settings.count("page_size", size)
        self.io = ASYNC if inspect.iscoroutinefunction(function) else SYNC
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"{self.name} is a generator, which cannot be stored. Return a list.")
        self._bind, self.parameters = binder(function), tuple(signature_of(function).parameters)
        require_arguments(declaration.own, self.parameters, self.name)
        self._from_arguments = None if callable(self._template) else self._key_maker(self._template)
        self._bindings: weakref.WeakKeyDictionary[Engine, _Binding] = weakref.WeakKeyDictionary()
        self._last: tuple[Engine | None, Any] = (None, None)

    def binding(self, engine: Engine) -> _Binding:
        if (binding := self._bindings.get(engine)) is None:
            if self._opaque and self._template is None:
                first = _opaque_captures.setdefault(engine, {}).setdefault(self._head, self._opaque)
                if list(map(id, first)) != list(map(id, self._opaque)):
                    raise ConfigurationError(
                        f"{self.name} is defined more than once, each time around another {type(first[0]).__name__}, "
                        "and all would share their entries. Pass that object as an argument, or give a key."
                    )
            policy, key = engine.policies.declared(self._declaration), self._template
            require_arguments(policy, self.parameters, self.name)
            in_key = {*self.parameters} if key is None else whole_placeholders(key) if isinstance(key, str) else set()
            loose = tuple(tag for tag in policy.tags if not placeholders(tag) <= in_key)
            binding = self._bindings[engine] = _Binding(
                policy, sys.intern(f"{self.name} {key} {policy.audience}"), loose
            )
        self._last = (engine, binding)
        return binding

    def key(self, args: Args, kwargs: Kwargs) -> str:
        if self._from_arguments:
            return self._from_arguments(self._bind(args, kwargs))
        return f"{self._template(*args, **kwargs)}"  # type: ignore[misc,operator]

    def look(self, args: Args, kwargs: Kwargs, local: bool = True, batch: set[object] | None = None) -> Any:
        """A local hit, or else the Request that gets the value. `batch` is the local tier's `drained`."""
        engine = self._get_engine()
        last, binding = self._last
        policy, audience, loose_tags = binding if last is engine else self.binding(engine)
        arguments = self._bind(args, kwargs) if self._from_arguments or policy.arguments else NO_ARGUMENTS
        key = self._from_arguments(arguments) if self._from_arguments else self.key(args, kwargs)
        full = engine.make_key(key)
        if loose_tags:
            audience += repr([fill(tag, arguments) for tag in loose_tags])
        if batch is not None:
            audience += AUDIENCE
        if local and (value := engine.local.get(full, audience, batch)) is not MISS:
            return value
        load = (
            ListLoad(engine, self.page_size, self.function, args, kwargs)
            if self.page_size
            else Load(self.function, args, kwargs)
        )
        return engine.request(key, full, load, policy, audience, name=self.name, arguments=arguments)

    def wrapper(self) -> Any:
        """What takes the function's place."""
        look, get_engine = self.look, self._get_engine

        def call(*args: Any, **kwargs: Any) -> Any:
            found = look(args, kwargs)
            return run(get_engine().read(SYNC, found)).get() if type(found) is Request else found

        async def acall(*args: Any, **kwargs: Any) -> Any:
            found = look(args, kwargs)
            return (await get_engine().read(ASYNC, found)).get() if type(found) is Request else found

        wrapper: Any = self._offer(self._whole_list) if self.page_size else acall if self.io.is_async else call
        functools.update_wrapper(wrapper, self.function)
        wrapper.key = lambda *args, **kwargs: self.key(self._checked(args), kwargs)
        wrapper.invalidate, wrapper.refresh = self._offer(self._invalidate), self._offer(self._refresh)
        if self.page_size:
            wrapper.page = self._offer(self._page)
        else:
            wrapper.many = self._offer(self._many)
        return wrapper

    def may_own(self, key: str) -> bool:
        """Whether the key has the form of this function's keys, where that form is known."""
        if isinstance(self._template, str):
            return bool(compile_glob(re.sub(r"\{[^{}]*\}", "*", self._template)).fullmatch(key))
        return key.startswith((f"{self.name}(", f"{self.name}["))

    def warm_targets(self) -> Iterator[tuple[Args, Kwargs]]:
        given = self._warm() if callable(self._warm) else self._warm
        for item in [()] if given is True else given or ():
            yield ((), item) if isinstance(item, dict) else (item if isinstance(item, tuple) else (item,), {})

    def request(self, args: Args, kwargs: Kwargs) -> Request:
        return self.look(self._checked(args), kwargs, local=False)

    def _offer(self, action: Callable[..., Coroutine[Any, Any, object]]) -> Callable[..., object]:
        """Actions on an async function are awaited, like the function itself."""

        async def awaited(*args: Any, **kwargs: Any) -> object:
            return await action(*args, **kwargs)

        return awaited if self.io.is_async else lambda *args, **kwargs: run(action(*args, **kwargs))

    def _checked(self, args: Args) -> Args:
        if self.parameters[:1] == ("cls",) and not (args and isinstance(args[0], type)):
            raise TypeError(f"{self.name} cannot tell its class. Put @cached above @classmethod.")
        return args

    def _all_keys(self, args: Args, kwargs: Kwargs) -> list[str]:
        return in_every_database(lambda: self.request(args, kwargs).key, self._get_engine().host.databases())

    async def _invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        await self._get_engine().writer.invalidate(self.io, self._all_keys(args, kwargs))

    async def _refresh(self, /, *args: Any, **kwargs: Any) -> object:
        request, writer = self.request(args, kwargs), self._get_engine().writer
        await writer.invalidate(self.io, [key for key in self._all_keys(args, kwargs) if key != request.key])
        value = (await writer.refresh(self.io, request._replace(checks=()))).get()
        return request.load.items if isinstance(request.load, ListLoad) else value

    async def _many(self, /, *args: Any) -> object:
        """Takes the values of the function's argument, and their load. Tuples stand for several arguments."""
        (*bound, values, load), engine = args, self._get_engine()
        spreads, drained = len(self.parameters) - len(bound) > 1, set[object]()

        def look(value: Any) -> object:
            return self.look(
                self._checked((*bound, *(value if spreads and type(value) is tuple else [value]))), {}, batch=drained
            )

        return await read_many(engine, self.io, values, load, look, self.binding(engine).policy)

    async def _page(self, /, *args: Any, page: int = 1, **kwargs: Any) -> object:
        return await read_list(self._get_engine(), self.io, self.request(args, kwargs), settings.count("page", page))

    async def _whole_list(self, /, *args: Any, **kwargs: Any) -> object:
        return await read_list(self._get_engine(), self.io, self.request(args, kwargs), None)

    def _key_maker(self, template: object) -> Callable[[Arguments], str]:
        if isinstance(template, str):
            for name in placeholders(template) - set(self.parameters):
                raise ConfigurationError(
                    f"{self.name}, in its key: {settings.unknown('argument', name, self.parameters)}"
                )
            return key_template(template)
        if template is not None or "<lambda>" in self.name:
            raise ConfigurationError(f"{self.name} needs a key: a template such as 'product:{{pk}}', or a function.")

        def default_key(arguments: Arguments) -> str:
            text = ",".join(map(key_text, arguments.values()))
            return f"{self._head}({text if len(text) <= _MAX_KEY_TEXT else digest(text)})"

        return default_key


class _Method:
    """Binds `.invalidate` and the rest to the instance or class, as the call itself is."""

    def __init__(self, wrapper: Callable[..., object], of_class: bool) -> None:
        self._of_class, self._wrapper = of_class, wrapper
        functools.update_wrapper(self, wrapper)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> object:
        target = owner if self._of_class else instance
        return self._wrapper if target is None else _Bound(self._wrapper, target)


class _Bound(functools.partial[object]):
    def __getattr__(self, name: str) -> object:
        found = getattr(self.func, name)
        return (
            functools.partial(found, *self.args) if name in ("key", "invalidate", "refresh", "page", "many") else found
        )


class Functions:
    """Makes the `cached` decorator for one way of finding the engine, and lists the functions that it has decorated."""

    def __init__(self, get_engine: Callable[[], Engine], eager: bool = False) -> None:
        self._get_engine, self._eager = get_engine, eager
        self.warmable: dict[str, CachedFunction] = {}
        self.all: weakref.WeakSet[CachedFunction] = weakref.WeakSet()
        self.cached = cast(CachedDecorator, self._cached)

    def _cached(self, policy: Any = None, **options: Any) -> object:
        """Cache a function's results. The first argument is a policy's name, a ttl or a Policy; keywords are fields."""
        return self.decorator(policy, options, ())

    def decorator(self, policy: Any, options: Kwargs, implied_tags: tuple[str, ...]) -> object:
        bare = callable(policy) or isinstance(policy, classmethod)
        fields = {name: value for name, value in options.items() if name not in ("key", "warm", "page_size")}
        declaration = Declaration(None if bare else policy, fields, implied_tags)

        def decorate(target: Any) -> object:
            function = target.__func__ if isinstance(target, classmethod | staticmethod) else target
            cached = CachedFunction(self._get_engine, function, declaration, cast(CachedOptions, options))
            if self._eager:
                cached.binding(self._get_engine())
            self.all.add(cached)
            if options.get("warm"):
                self.warmable[cached.name] = cached
            if isinstance(target, staticmethod):
                return staticmethod(cached.wrapper())
            if isinstance(target, classmethod) or cached.parameters[:1] in (("self",), ("cls",)):
                return _Method(cached.wrapper(), isinstance(target, classmethod))
            return cached.wrapper()

        return decorate(policy) if bare else decorate
