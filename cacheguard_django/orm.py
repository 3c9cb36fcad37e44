"""Describes Django's models to the core, for MODELS, a decorator's `models` and filters."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from django.apps import apps
from django.conf import settings as django_settings
from django.db import connection, models, router

from cacheguard import ConfigurationError
from cacheguard.adapter import FILTER_FIELDS, Field, Model, ModelRules, settings

Models = type | str | Sequence[type | str]
_FIELDS = ("model", "field", *FILTER_FIELDS)
_NO_RULES = ModelRules()


def require_app(what: str) -> None:
    if not any(app.startswith("cacheguard_django") for app in django_settings.INSTALLED_APPS):
        raise ConfigurationError(f"{what} follow every write only with 'cacheguard_django' in INSTALLED_APPS.")


def get_model(setting: str, label: Any) -> Any:
    try:
        return apps.get_model(label) if isinstance(label, str) else label
    except LookupError, ValueError:
        known = [model._meta.label for model in apps.get_models()]
        raise ConfigurationError(f"{setting}: {settings.unknown('model', label, known)}") from None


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
    # From the primary: a replica may lack the newest rows.
    rows = model._base_manager.using(router.db_for_write(model)).order_by().values_list(name, flat=True)
    if above is None:
        return rows.iterator(chunk_size=10_000)
    if not isinstance(model._meta.pk if name == "pk" else model._meta.get_field(name), models.AutoField):
        return iter(())
    return iter(rows.filter(pk__gt=above).order_by("pk")[:10_000])


class Rules:
    """The site's, made when they are first needed, since that takes all models to be loaded."""

    def __init__(self, configuration: Callable[[], dict[str, Any]]) -> None:
        self._configuration = configuration
        self._declared: set[str] = set()  # labels of the models that decorators name
        self._rules: ModelRules | None = None

    def __call__(self) -> ModelRules:
        if self._rules is None and apps.models_ready:
            self.configure()
        return _NO_RULES if self._rules is None else self._rules

    def configure(self) -> None:
        self._rules = rules = ModelRules()  # so that a wrong setting is raised here once, and breaks no write
        config = self._configuration()
        for name, spec in settings.mapping("FILTERS", config.get("FILTERS", {})).items():
            options, setting = settings.fields("filter field", spec, _FIELDS), f"FILTERS[{name!r}]"
            if "model" in options:
                rules.add_filter(setting, name, _describe(setting, options["model"]), options.get("field", "pk"))
        for label, templates in settings.mapping("MODELS", config.get("MODELS", {})).items():
            rules.add_tags(f"MODELS[{label!r}]", _describe("MODELS", label), templates)
        for label in self._declared:
            rules.add_tags("models", _describe("models", label), f"model:{label}")

    def declare(self, given: Any) -> tuple[str, ...]:
        """The tags for a decorator's `models`."""
        labels = []
        for model in given if isinstance(given, list | tuple) else [given]:
            require_app("A decorator's models")
            if isinstance(model, str) and apps.models_ready:
                model = get_model("models", model)
            labels.append(model.lower() if isinstance(model, str) else model._meta.concrete_model._meta.label_lower)
        for label in set(labels) - self._declared:
            self._declared.add(label)
            if self._rules is not None:
                self._rules.add_tags("models", _describe("models", label), f"model:{label}")
        return tuple(f"model:{label}" for label in labels)


def _describe(setting: str, label: Any) -> Model:
    model = get_model(setting, label)._meta.concrete_model
    root = _root_key(model)
    fields = {
        name: Field(
            _table(each.model),
            each.column,
            each.to_python,
            is_primary=each.primary_key and _root_key(each.model) is root,
            is_counter=isinstance(each, models.AutoField),
        )
        for each in model._meta.concrete_fields
        for name in (each.name, each.attname, *(["pk"] if each is model._meta.pk else []))
    }
    # A composite key has no column, so its tags are ended as a family.
    fields.setdefault("pk", Field(_table(model), "", str, is_primary=True))
    heirs = [each for each in apps.get_models() if issubclass(each, model) and not each._meta.proxy]
    family = {parent for each in (model, *heirs) for parent in (each, *each._meta.get_parent_list())}
    links = {(_table(each), each._meta.pk.column if _root_key(each) is root else None) for each in family}
    relations = [field for each in apps.get_models() for field in each._meta.local_many_to_many]
    for through in {field.remote_field.through for field in relations}:
        for each in through._meta.concrete_fields if hasattr(through, "_meta") else ():
            if each.is_relation and each.related_model._meta.concrete_model in family:
                is_ours = each.target_field.primary_key and _root_key(each.related_model) is root
                links.add((_table(through), each.column if is_ours else None))
    return Model(fields, list(links))


def _root_key(model: Any) -> Any:
    """Under multi-table inheritance, the field whose values the model's primary key repeats."""
    key = model._meta.pk
    return _root_key(key.related_model) if key.remote_field and key.remote_field.parent_link else key


def _table(model: Any) -> str:
    return connection.ops.quote_name(model._meta.db_table)
