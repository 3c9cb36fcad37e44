"""The WARM setting."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from cacheguard.config import settings

# urlsplit drops some of these without a word, which makes another URL of it.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u200b\u2028\u2029\ufeff]")
_CREDENTIALS = re.compile(r"^(?!/[^/]|\w+://[\w.-]+(?::\d+)?/).*:.*@", re.S)


class WarmSettings(NamedTuple):
    base_url: str | None = None
    urls: Any = ()  # a list, or a callable that gives one
    sitemaps: tuple[str, ...] = ()
    languages: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    hot: int = 0

    @classmethod
    def parse(cls, given: Any) -> WarmSettings:
        fields = settings.fields("WARM field", given, cls._fields)
        for name in {"sitemaps", "languages", "modules"} & fields.keys():
            fields[name] = settings.names(f"WARM[{name!r}]", fields[name])
        if "hot" in fields:
            fields["hot"] = settings.count("WARM['hot']", fields["hot"], positive=False)
        return cls(**fields)

    def absolute(self, url: str, base_url: str | None = None) -> str:
        """Pages are cached by host and scheme, so a path alone is not enough, and guessing would warm nothing."""
        base = (base_url or self.base_url or "").strip().rstrip("/")
        if base and not base.startswith(("http://", "https://")):
            raise ValueError("The base URL must start with http:// or https://.")
        if url.startswith("/") and not base:
            raise ValueError(
                f"{without_password(url)!r} has no host. Give a whole URL, --base-url or WARM['base_url']."
            )
        whole = base + url if url.startswith("/") else url
        if invisible := _INVISIBLE.search(whole):
            raise ValueError(f"It holds the invisible character {invisible[0]!a}. Remove it, or percent-encode it.")
        try:
            parts = urlsplit(whole)
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:  # its message may quote a password
            is_valid = False
        if not is_valid or "@" in parts.netloc or re.match(r"//[^/]*@", url):
            raise ValueError("It is neither an http(s) URL without a password, nor a path that starts with a slash.")
        default_port = ":443" if parts.scheme == "https" else ":80"
        return parts._replace(netloc=parts.netloc.lower().removesuffix(default_port), fragment="").geturl()


def without_password(url: str) -> str:
    """For messages. It also takes what does not parse as a URL."""
    return _CREDENTIALS.sub("", url)
