"""Connects models to the cache: filters learn of saves, and committed changes invalidate tags."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.db import router, transaction
from django.db.models import signals

from cacheguard import ConfigurationError, Guard
from cacheguard.adapter import FILTER_FIELDS, fill, placeholders, settings

from . import private
from .host import after_commit

Models = type | str | Sequence[type | str]
_FIELDS = ("model", "field", *FILTER_FIELDS)


def require_app(what: str) -> None:
    if not any(app.startswith("cacheguard_django") for app in django_settings.INSTALLED_APPS):
        raise ConfigurationError(f"{what} follow saves only with 'cacheguard_django' in INSTALLED_APPS.")


def get_model(setting: str, label: Any) -> Any:
    try:
        return apps.get_model(label) if isinstance(label, str) else label
    except (LookupError, ValueError):
        known = [model._meta.label for model in apps.get_models()]
        raise ConfigurationError(f"{setting}: {settings.unknown('model', label, known)}") from None


def _get_field(setting: str, model: Any, name: str) -> Any:
    fields = {alias: field for field in model._meta.concrete_fields for alias in (field.name, field.attname)}
    fields["pk"] = model._meta.pk
    if name not in fields:
        raise ConfigurationError(f"{setting}: {settings.unknown('field', name, fields)}")
    return fields[name]


def filter_settings(given: Any) -> dict[str, dict[str, Any]]:
    """FILTERS as the core takes them. Models are looked up on use, since a cache may be made before they load."""
    filters = {}
    for name, spec in settings.mapping("FILTERS", given).items():
        filters[name] = options = settings.fields("filter field", spec, _FIELDS)
        if "model" in options:
            column = (f"FILTERS[{name!r}]", options.pop("model"), options.pop("field", "pk"))
            options.setdefault("members", functools.partial(_members, *column))
            options.setdefault("newer", functools.partial(_members, *column))
    return filters


def _members(setting: str, label: Any, name: str, above: int | None = None) -> Iterator[Any]:
    model = get_model(setting, label)
    field = _get_field(setting, model, name)
    # From the primary: a replica may lack the newest rows.
    rows = model._base_manager.using(router.db_for_write(model)).order_by().values_list(field.attname, flat=True)
    if above is None:
        return rows.iterator(chunk_size=10_000)
    if not field.get_internal_type().endswith("AutoField"):
        return iter(())
    return iter(rows.filter(pk__gt=above).order_by("pk")[:10_000])


class ModelSignals:
    def __init__(self, guard: Callable[[], Guard], all_guards: Callable[[], set[Guard]]) -> None:
        self._guard, self._all_guards = guard, all_guards
        self._filters: dict[Any, list[tuple[str, Any]]] = {}
        self._configured: dict[Any, tuple[str, ...]] = {}
        self._declared: dict[str, set[str]] = defaultdict(set)  # by decorators: model label -> tags

    def configure(self, config: dict[str, Any]) -> None:
        filters, tags = defaultdict(list), {}
        for name, spec in settings.mapping("FILTERS", config.get("FILTERS", {})).items():
            options, setting = settings.fields("filter field", spec, _FIELDS), f"FILTERS[{name!r}]"
            if "model" in options:
                model = get_model(setting, options["model"])._meta.concrete_model
                filters[model].append((name, _get_field(setting, model, options.get("field", "pk"))))
        for label, templates in settings.mapping("MODELS", config.get("MODELS", {})).items():
            model, setting = get_model("MODELS", label), f"MODELS[{label!r}]"
            tags[model._meta.concrete_model] = settings.names(setting, templates)
            for name in set().union(*map(placeholders, settings.names(setting, templates))):
                _get_field(setting, model, name)
        self._filters, self._configured = dict(filters), tags
        for model in filters:
            private.around_table_saves(model, functools.partial(self._telling_filters, model))
        self._listen()

    def declare(self, models: Any) -> tuple[str, ...]:
        """The tags for a decorator's `models`."""
        tags = []
        for model in models if isinstance(models, list | tuple) else [models]:
            require_app("A decorator's models")
            if isinstance(model, str) and apps.models_ready:
                model = get_model("models", model)
            label = model.lower() if isinstance(model, str) else model._meta.concrete_model._meta.label_lower
            tags.append(f"model:{label}")
            if label not in self._declared:
                self._declared[label].add(tags[-1])
                self._listen()
        return tuple(tags)

    def _listen(self) -> None:
        # One receiver for each model: a receiver for all would cost every model its fast deletes.
        for model in apps.get_models(include_auto_created=True) if apps.models_ready else ():
            if self._templates(model):
                signals.pre_save.connect(self._changing, model)
                signals.post_save.connect(self._changed, model)
                signals.post_delete.connect(self._changed, model)
            related = [field.related_model for field in model._meta.fields if field.is_relation]
            if any(not isinstance(each, str) and self._templates(each) for each in related):
                signals.m2m_changed.connect(self._relation_changed, model)

    def _templates(self, model: Any) -> list[str]:
        family = [each._meta.concrete_model for each in model.__mro__ if getattr(each, "_meta", None)]
        return [
            template
            for each in filter(None, family)
            for template in (*self._configured.get(each, ()), *self._declared.get(each._meta.label_lower, ()))
        ]

    def _tags(self, instance: Any) -> set[str]:
        return {
            fill(template, {name: getattr(instance, name) for name in placeholders(template)})
            for template in self._templates(instance.__class__)
        }

    def _changing(self, sender: Any, instance: Any, using: str, **kwargs: object) -> None:
        """A row that moves to another category leaves the old one's tag out of date too."""
        names = set().union(*map(placeholders, self._templates(sender))) - {"pk", sender._meta.pk.attname}
        if names and instance.pk is not None:
            if old := sender._base_manager.using(using).filter(pk=instance.pk).first():
                instance.cacheguard_old_tags = self._tags(old)

    def _changed(self, instance: Any, using: str, **kwargs: object) -> None:
        self._invalidate(self._tags(instance) | vars(instance).pop("cacheguard_old_tags", set()), using)

    def _relation_changed(
        self, sender: Any, instance: Any, action: str, model: Any, pk_set: Any, using: str, **kwargs: object
    ) -> None:
        if action not in ("post_add", "post_remove", "pre_clear"):
            return
        tags, templates = self._tags(instance), self._templates(model)
        tags |= {template for template in templates if not placeholders(template)}
        if any(map(placeholders, templates)):
            if pk_set is None:  # a clear: the rows on the other side are those that are linked now
                links = [field for field in sender._meta.fields if field.is_relation]
                pk_set = [
                    pk
                    for ours in links if isinstance(instance, ours.related_model)
                    for theirs in links if theirs is not ours and issubclass(model, theirs.related_model)
                    for pk in sender._base_manager.using(using).filter(**{ours.name: instance}).values_list(
                        f"{theirs.name}__pk", flat=True
                    )
                ]  # fmt: skip
            for other in model._base_manager.using(using).in_bulk(list(pk_set)).values():
                tags |= self._tags(other)
        self._invalidate(tags, using)

    def _invalidate(self, tags: set[str], using: str) -> None:
        def invalidate() -> None:
            for guard in self._all_guards():
                guard.invalidate_tags(*tags)

        if tags and not after_commit(invalidate, using):  # committed already, or in a TestCase, which never commits
            invalidate()

    @contextlib.contextmanager
    def _telling_filters(self, model: Any, instance: Any, using: str) -> Iterator[None]:
        """A row is in its filters before it is committed."""
        is_new = instance._state.adding or instance.pk is None
        watched = [(name, field) for name, field in self._filters.get(model, ()) if is_new or not field.primary_key]
        with transaction.atomic(using, savepoint=False) if watched else contextlib.nullcontext():
            yield
            for name, field in watched:
                if field.attname in vars(instance) and (member := getattr(instance, field.attname)) is not None:
                    self._guard().filter(name).add(member)
