"""What a framework does for the guard."""

import contextlib
from collections.abc import Callable
from typing import Any

from ..errors import ConfigurationError


class Host:
    """The behaviour without a framework. Each adapter subclasses it."""

    missing: tuple[type[Exception], ...] = ()  # exceptions that mean "not found" under every policy

    def background(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds user code that runs on one of the guard's threads."""
        return contextlib.nullcontext()

    @contextlib.asynccontextmanager
    async def background_task(self) -> Any:
        """Surrounds user code that runs in one of the guard's tasks."""
        with self.background():
            yield

    def client(self, kind: str | Callable[..., Any]) -> Any:
        """Who is asking, for `miss_budget`. None is nobody, and has no budget."""
        return kind() if callable(kind) else None

    def uncommitted(self) -> bool:
        """Whether the caller can see changes that others cannot see yet, so that its loads must not be shared."""
        return False

    def after_commit(self, action: Callable[[], Any]) -> bool:
        """Run `action` when the caller's transaction commits. False, with nothing done, outside a transaction."""
        return False

    def wsgi_app(self) -> Callable[..., Any]:
        """The site, for rendering pages in this process."""
        raise ConfigurationError("Pages need the Django or the Flask adapter.")

    def script_name(self) -> str:
        """The path under which the site is mounted."""
        return ""

    def view_names(self) -> set[str]:
        return set()

    def in_production(self) -> bool:
        return False

    def alert(self, alert: Any) -> None:
        """An incident has begun or ended."""
