"""Why a page is not shared, and who caused that."""


class Reason(str):
    """Its text goes on from "the view" or "the request", and may be shown to visitors. `who` is for operators only."""

    who: str

    def __new__(cls, text: str, who: str = "") -> Reason:
        reason = super().__new__(cls, text)
        reason.who = who or getattr(text, "who", "")
        return reason
