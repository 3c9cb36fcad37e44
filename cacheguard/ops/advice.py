"""What an operator can do about each reason why a view's pages are not shared."""

import json
import re

from cacheguard.pages.costs import ABSENT, NO_POLICY, NOT_A_GET

_LIVE = 'Under the policy "live" its queries are shared all the same.'
_BLOCK = "Move that part of the page into an {% uncached %} block."
_ADVICE = {
    "has a user$": f'Use scope="public", with the greeting in an {{% uncached %}} block, or scope="user". {_LIVE}',
    "reads the (user|session|permissions|auth)": f'{_BLOCK} If all of it is personal, use scope="user".',
    "shows or adds messages|has flashed": "Show messages in an {% uncached %} block.",
    "has credentials": 'Check the token outside the cache, and give the policy scope="public" or "user".',
    "sets a cookie|changes the session|uses after_this": f"Do that only on a change, or in middleware. {_LIVE}",
    "has a page for each member": 'If no page depends on that, set vary={"ignore_in_middleware": ["user"]}.',
    "has a page for each|depends on|varies too much": (
        f"If a template shows it: {_BLOCK} If middleware reads it and no page depends on it, name it in "
        'vary={"ignore_in_middleware": […]}.'
    ),
    "reads every header|reads the ASGI": "Read only the headers that it needs.",
    "reads ": f'{_BLOCK} Only if it is the same for all, name it in vary={{"ignore_attributes": […]}}.',
    "leaves .* for an uncached": "Give it to the block as a value instead.",
    "leaves (request|g):": 'If the later code can do without it, name it in vary={"ignore_attributes": […]}.',
    "has a decorator inside|counts against a rate": "Put that decorator or check outside the cache.",
    "caches or changes the text|gives .* a value": (
        "Print the block straight from the template, with plain values, and return the template's output as it is."
    ),
    "has an uncached block in another": "Choose the language before the view: in middleware, or in Babel's selector.",
    "changes or hides a|makes a CSP nonce|hands a CSRF|has a CSRF": "Print the framework's token or nonce as it is.",
    "forbids it|has no lifetime|varies on everything": f"Change that header, if the page may be shared. {_LIVE}",
    "raised (PermissionDenied|Forbidden|Unauthorized|Http404|NotFound|BadRequest)|has status [34]": (
        "Only answers of 200 and 404 are stored."
    ),
    "raised |has status 5|gets its fallback": "Its render fails: the site's log has the traceback.",
    "is refused": "Its source is slow or failing, or its policy's limits are too low.",
    "was invalidated": "What it shows changes while it renders, or Redis is full: run `cacheguard doctor`.",
    "is answered before": "In Django, CacheGuardMiddleware must be the last entry of MIDDLEWARE.",
    NOT_A_GET: 'Only GET and HEAD are cached. Put what it reads into functions under @cached("live").',
    ABSENT: "Its pages are new, expired, changed or evicted. If this lasts, raise its ttl or Redis's memory.",
    "is switched off": "",
}


def advice(reason: str, view: str, views_setting: str) -> str:
    if reason == NO_POLICY:
        return f'Add to {views_setting}: {json.dumps(view, ensure_ascii=False)}: "live",'
    return next((text for pattern, text in _ADVICE.items() if re.match(pattern, reason)), _LIVE)
