"""Page caching. The rules are here; an adapter only says what a request holds and what its view read."""
