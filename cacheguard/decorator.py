"""`@cached`, for functions, methods and coroutines."""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from . import paged, settings
from .arguments import binder, fill, key_text, placeholders
from .errors import ConfigurationError
from .keys import digest
from .local import MISS
from .policies import PolicySpec, compile_glob, require_arguments
from .policy import Policy
from .reading import writes
from .reading.job import Job, Source
from .waiting import ASYNC, IO, SYNC, run

if TYPE_CHECKING:
    from .guard import Guard

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_MAX_KEY_TEXT = 200


class _Call(Job):
    function: "CachedFunction"
    guard: "Guard"
    args: Args
    kwargs: Kwargs
    items: Any = None  # a paged function's whole list, if this caller loaded it

    async def call(self, io: IO) -> Any:
        value = await io.result(self.function.function(*self.args, **self.kwargs))
        if self.function.page_size and value is not None:
            self.items = value
            return await paged.store_pages(self.guard.reader, io, self, value, self.function.page_size)
        return value

    def in_background(self, io: IO) -> tuple[Job, IO]:
        twin = self.function.job(self.guard, self.source, self.key, self.args, self.kwargs)
        twin.tags = self.tags
        return twin, io

    def fallback(self) -> Any:
        return super().fallback(*self.args, **self.kwargs)


class CachedFunction:
    """One decorated function. It finds its guard at each call, since an adapter's depends on the current app."""

    def __init__(
        self,
        get_guard: Callable[[], "Guard"],
        function: Callable[..., Any],
        policy: PolicySpec,
        fields: Kwargs,
        key: str | Callable[..., str] | None,
        warm: Any,
        page_size: int | None,
        tags: tuple[str, ...] = (),
    ) -> None:
        self._get_guard, self.function, self._spec, self._fields = get_guard, function, policy, fields
        self._extra_tags, self._warm, self._template = tags, warm, key
        self.name = f"{function.__module__}.{function.__qualname__}"
        self.page_size = None if page_size is None else settings.count("page_size", page_size)
        self.io = ASYNC if inspect.iscoroutinefunction(function) else SYNC
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(f"{self.name} is a generator, which cannot be stored. Return a list.")
        self._bind = binder(function)
        self._parameters = tuple(inspect.signature(function).parameters)
        require_arguments(Policy(**fields), self._parameters, self.name)
        self._opaque: tuple[str, list[Any]] | None = None
        self.key = self._key_function(key)
        self._sources: weakref.WeakKeyDictionary[Guard, Source] = weakref.WeakKeyDictionary()
        self._last: tuple[Any, Any] = (None, None)

    def source(self, guard: "Guard") -> Source:
        source = self._sources.get(guard)
        if source is None:
            if self._opaque:
                head, ours = self._opaque
                if list(map(id, guard.functions.closures.setdefault(head, ours))) != list(map(id, ours)):
                    raise ConfigurationError(
                        f"{self.name} is defined more than once, each time around another {type(ours[0]).__name__}, "
                        "and all would share their entries. Pass that object as an argument, or give a key."
                    )
            policy = guard.policies.resolve(self._spec, self._fields)
            if self._extra_tags:
                policy = policy.replace(tags=(*policy.tags, *self._extra_tags))
            require_arguments(policy, self._parameters, self.name)
            source = self._sources[guard] = guard.reader.source(self.name, policy, guard.codec)
        self._last = (guard, source)
        return source

    def job(self, guard: "Guard", source: Source, key: str, args: Args, kwargs: Kwargs) -> _Call:
        job = _Call(key, self.function, source, source.policy.ttl)
        job.function, job.guard, job.args, job.kwargs = self, guard, args, kwargs
        return job

    def wrapper(self) -> Any:
        """What takes the function's place."""
        get_guard, key_of, read = self._get_guard, self.key, self._read

        def look(args: Args, kwargs: Kwargs) -> Any:
            """A local hit, or else the job that gets the value."""
            guard = get_guard()
            last, source = self._last
            if last is not guard:
                source = self.source(guard)
            key, policy = guard.make_key(key_of(args, kwargs)), source.policy
            if policy.local and not self.page_size and not (policy.tags and guard.reader.host.uncommitted()):
                value = guard.reader.local.get(key)
                if value is not MISS:
                    return value
            return self.job(guard, source, key, args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            found = look(args, kwargs)
            return run(read(found)) if type(found) is _Call else found

        async def acall(*args: Any, **kwargs: Any) -> Any:
            found = look(args, kwargs)
            return await read(found) if type(found) is _Call else found

        wrapper: Any = functools.wraps(self.function)(acall if self.io.is_async else call)
        wrapper.key = lambda *args, **kwargs: self.key(self._checked(args), kwargs)
        wrapper.invalidate = self._offer(self._invalidate)
        wrapper.refresh = self._offer(self._refresh)
        if self.page_size:
            wrapper.page = self._offer(self._page)
        return wrapper

    def may_own(self, key: str) -> bool:
        """Whether the key has the form of this function's keys, where that form is known."""
        if isinstance(self._template, str):
            return bool(compile_glob(re.sub(r"\{[^{}]*\}", "*", self._template)).fullmatch(key))
        return key.startswith((f"{self.name}(", f"{self.name}["))

    def warm_targets(self) -> Iterator[tuple[Args, Kwargs]]:
        given = self._warm() if callable(self._warm) else self._warm
        for item in [()] if given is True else given:
            yield ((), item) if isinstance(item, dict) else (item if isinstance(item, tuple) else (item,), {})

    async def warm(self, guard: "Guard", args: Args, kwargs: Kwargs, lead: float | None) -> Job:
        job = self.job(guard, self.source(guard), guard.make_key(self.key(args, kwargs)), args, kwargs)
        try:
            await guard.lookups.warm(self.io, job, self._bind(args, kwargs), lead)
        except job.source.missing:
            job.outcome = "denied"
        return job

    def _offer(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Actions on an async function are awaited, like the function itself."""
        if self.io.is_async:
            return action
        return lambda *args, **kwargs: run(action(*args, **kwargs))

    def _checked(self, args: Args) -> Args:
        if self._parameters[:1] == ("cls",) and not (args and isinstance(args[0], type)):
            raise TypeError(f"{self.name} cannot tell its class. Put @cached above @classmethod.")
        return args

    def _job_for(self, args: Args, kwargs: Kwargs) -> _Call:
        guard = self._get_guard()
        return self.job(guard, self.source(guard), guard.make_key(self.key(self._checked(args), kwargs)), args, kwargs)

    async def _invalidate(self, /, *args: Any, **kwargs: Any) -> None:
        job = self._job_for(args, kwargs)
        await writes.invalidate(job.guard.reader, self.io, [job.key])

    async def _refresh(self, /, *args: Any, **kwargs: Any) -> Any:
        job = self._job_for(args, kwargs)
        reader = job.guard.reader
        if not self.io.is_async and reader.host.after_commit(
            lambda: run(writes.invalidate_now(reader, SYNC, [job.key]))
        ):
            await writes.invalidate_now(reader, SYNC, [job.key])
            return self.function(*args, **kwargs)  # what a transaction sees may be rolled back
        job.mode = "steal"
        job.guard.lookups.tag(job, self._bind(args, kwargs))
        value = await job.guard.reader.read(self.io, job)
        if job.outage or not job.stored:  # the old value must not come back with Redis
            await job.guard.reader.store.invalidate(self.io, [job.key])
        return value if job.items is None else job.items

    async def _page(self, /, *args: Any, page: int = 1, **kwargs: Any) -> Any:
        return await self._read(self._job_for(args, kwargs), settings.count("page", page))

    async def _read(self, job: _Call, page: int | None = None) -> Any:
        guard, io, policy = job.guard, self.io, job.source.policy
        arguments = self._bind(job.args, job.kwargs) if policy.arguments else {}
        if not self.page_size:
            return await guard.lookups.read(io, job, arguments)
        for _ in range(2):
            trusted = policy.local and not guard.reader.host.uncommitted()
            index = guard.reader.local.get(job.key) if trusted else MISS
            if index is MISS:
                index = await guard.lookups.read(io, job, arguments)
            if index is None:
                return None
            if job.outcome == "fallback" or (job.items is not None and job.outcome == "miss"):
                return paged.page_of(index if job.outcome == "fallback" else job.items, self.page_size, page)
            if (found := await paged.fetch_pages(guard.reader, io, job, index, page)) is not None:
                return found
            # A page was evicted. Only the first caller to notice drops the index; the others join its load.
            await paged.drop_index(guard.reader, io, job, index)
            job = self.job(guard, job.source, job.key, job.args, job.kwargs)
        return paged.page_of(await io.result(self.function(*job.args, **job.kwargs)), self.page_size, page)

    def _key_function(self, key: str | Callable[..., str] | None) -> Callable[[Args, Kwargs], str]:
        bind = self._bind
        if callable(key):
            return lambda args, kwargs: f"{key(*args, **kwargs)}"
        if isinstance(key, str):
            for name in placeholders(key) - set(self._parameters):
                raise ConfigurationError(
                    f"{self.name}, in its key: {settings.unknown('argument', name, self._parameters)}"
                )
            return lambda args, kwargs: fill(key, bind(args, kwargs))
        if key is not None or "<lambda>" in self.name:
            raise ConfigurationError(f"{self.name} needs a key: a template such as 'product:{{pk}}', or a function.")
        texts, opaque = _captured(self.function)
        head = f"{self.name}[{digest(repr(texts))[:16]}]" if texts else self.name
        if opaque:
            self._opaque = (head, opaque)

        def default_key(args: Args, kwargs: Kwargs) -> str:
            text = ",".join(map(key_text, bind(args, kwargs).values()))
            return f"{head}({text if len(text) <= _MAX_KEY_TEXT else digest(text)})"

        return default_key


def _captured(function: Any) -> tuple[list[str], list[Any]]:
    """Closures from one factory, and one method of two objects, share a name. What they captured tells them apart.

    Returns the text of what can be part of a key, and the objects that cannot.
    """
    inner = inspect.unwrap(function)
    things: list[Any] = [inner.__self__] if inspect.ismethod(inner) else []
    for cell in getattr(inner, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            things.append(cell.cell_contents)
    texts, opaque = [], []
    for thing in things:
        try:
            named = inspect.isfunction(thing) and "<" not in thing.__qualname__
            texts.append(f"{thing.__module__}.{thing.__qualname__}" if named else key_text(thing))
        except (TypeError, RecursionError):
            opaque.append(thing)
    return texts, opaque


class _Method:
    """Binds `.invalidate` and the rest to the instance or class, as the call itself is."""

    def __init__(self, wrapper: Any, of_class: bool) -> None:
        self._of_class, self._wrapper = of_class, wrapper
        functools.update_wrapper(self, wrapper)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        target = owner if self._of_class else instance
        if target is None:
            return self._wrapper
        return _Bound(self._wrapper, target)


class _Bound(functools.partial):
    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return functools.partial(found, *self.args) if name in ("key", "invalidate", "refresh", "page") else found


class Functions:
    """Makes the `cached` decorator for one way of finding the guard, and lists the functions that can be warmed."""

    def __init__(self, get_guard: Callable[[], "Guard"], eager: bool = False) -> None:
        self._get_guard, self._eager = get_guard, eager
        self.warmable: dict[str, CachedFunction] = {}
        self.closures: dict[str, list[Any]] = {}  # what each captured that no key can express
        self.all: weakref.WeakSet[CachedFunction] = weakref.WeakSet()

    def cached(
        self,
        policy: PolicySpec | Callable[..., Any] = None,
        *,
        key: str | Callable[..., str] | None = None,
        warm: Iterable[Any] | Callable[[], Iterable[Any]] | bool | None = None,
        page_size: int | None = None,
        extra_tags: tuple[str, ...] = (),
        **fields: Any,
    ) -> Any:
        """Cache a function's results. The first argument is a policy's name, a ttl or a Policy; keywords are fields."""
        bare = callable(policy) or isinstance(policy, classmethod)

        def decorate(target: Any) -> Any:
            function = target.__func__ if isinstance(target, classmethod | staticmethod) else target
            spec: Any = None if bare else policy
            cached = CachedFunction(self._get_guard, function, spec, fields, key, warm, page_size, extra_tags)
            if self._eager:
                cached.source(self._get_guard())
            self.all.add(cached)
            if warm:
                self.warmable[cached.name] = cached
            wrapper = cached.wrapper()
            if isinstance(target, staticmethod):
                return staticmethod(wrapper)
            first = next(iter(inspect.signature(function).parameters), None)
            if isinstance(target, classmethod) or first in ("self", "cls"):
                return _Method(wrapper, isinstance(target, classmethod))
            return wrapper

        return decorate(policy) if bare else decorate
