"""Check the address of an OpenAI-compatible server."""


def server_root(url: str, key_variable: str) -> str:
    """The URL without its `/v1`. A `ValueError` leaves the URL out, since that may hold a key."""
    import httpx

    try:
        address = httpx.URL(url)
    except (httpx.InvalidURL, ValueError):
        address = httpx.URL()
    port = 80 if address.port is None else address.port
    if address.scheme not in ("http", "https") or not address.raw_host or not 0 < port < 2**16:
        raise ValueError("expected a URL such as http://127.0.0.1:8000")
    if address.userinfo or address.query or address.fragment:
        raise ValueError(f"a URL is stored and shown, so it may hold no key. Put that in {key_variable}")
    return url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
