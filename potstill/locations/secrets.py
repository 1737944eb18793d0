"""Which parts of a URL may be shown, and which say nothing about the file."""

# Anything could be a token, so only parameters that are known to pick or shape a picture are shown.
_PLAIN_PARAMETERS = frozenset(("id", "name", "file", "format", "size", "width", "height", "w", "h", "v", "version"))
_SIGNING_PREFIXES = ("x-amz-", "x-goog-")
_SIGNING_PARAMETERS = {
    "signature": {"signature", "expires", "awsaccesskeyid", "googleaccessid", "key-pair-id", "policy"},
    "sig": {"sig", "se", "st", "sp", "sv", "sr", "spr", "skoid", "sktid", "skt", "ske", "sks", "skv"},
}


def without_secrets(address: str) -> str:
    """A URL without its user, password and fragment, and without each parameter that could be a credential."""
    scheme, _, rest = address.partition("://")
    if scheme == "hf":  # Here `@` names a revision.
        return address
    if not scheme.startswith("http"):
        return f"{scheme}://{_without_user(rest)}"
    place, _, query = _without_user(rest).partition("#")[0].partition("?")
    plain = [pair for pair in query.split("&") if _parameter(pair) in _PLAIN_PARAMETERS and ";" not in pair]
    return f"{scheme}://{place}?{'&'.join(plain)}" if plain else f"{scheme}://{place}"


def without_signature(address: str) -> str:
    """What stays of a URL when a cloud store signs it anew."""
    if not address.startswith("http"):
        return address
    place, _, query = address.partition("#")[0].partition("?")
    pairs = query.split("&")
    names = set(map(_parameter, pairs))
    signing = {name for mark, family in _SIGNING_PARAMETERS.items() if mark in names for name in family}
    signing |= {name for name in names if name.startswith(_SIGNING_PREFIXES)}
    return f"{place}?{'&'.join(pair for pair in pairs if _parameter(pair) not in signing)}"


def _parameter(pair: str) -> str:
    return pair.partition("=")[0].lower()


def _without_user(rest: str) -> str:
    """A password may hold a slash that nobody escaped. What stands before that is then no host with a port."""
    host, slash, path = rest.partition("/")
    host, mark, query = host.partition("?")
    _, colon, port = host.rpartition("@")[2].rpartition("]")[2].partition(":")
    if colon and not port.isdigit() and "@" in rest:
        return _without_user(rest.partition("@")[2])
    return host.rpartition("@")[2] + mark + query + slash + path
