"""What kind of store a shard's location names, and how to show it without its secrets."""

import hashlib
import re
import shlex
from urllib.parse import unquote

PIPE = "pipe:"
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)(?:://|::)", re.IGNORECASE)
# A secret key may hold a slash, so "key:..." runs to the "@" unless it reads as host and port.
_USERINFO = re.compile(r"(?<=://)(?:[^/@\s:\[]*:(?!\d+/)[^@\s]*|[^/@\s]*)@(?:[^/@\s]*@)*")
_QUERY = re.compile(r"\?(?=[^\s/]*=)(?:(?!::)\S)*")
_HTTP_QUERY = re.compile(r"(https?://[^\s?]*)\?(?:(?!::)\S)*")
_SIGNATURE = re.compile(r"(x-amz-[^=]*|x-goog-[^=]*|signature|sig|expires|token)=", re.IGNORECASE)
_SHARD_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst)\b")


def scheme(url: str) -> str | None:
    """Return "pipe" or a URL's scheme, or None for a local path."""
    if url.startswith("/"):
        return None
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return match[1].lower() if match else None


def redact(url: str) -> str:
    """Return a location, or a pattern of them, fit for a log, an error or a checkpoint."""
    if url.startswith("/") and "::" not in url:
        return url
    before, pipe, command = url.partition(PIPE)
    if not pipe:
        return _redact_urls(url)
    # Any argument may be a token, so only the program and the shard's name are shown.
    words = _words(command)
    program = next((word for word in words if "=" not in word), "")
    names = list(map(_redact_urls, shard_words(command)))
    shown = f"{program} {names[0]}" if names else f"{program} #{digest(url)[:8]}"
    return _redact_urls(before) + PIPE + shown


def shard_words(command: str) -> list[str]:
    """Return the words of a shell command that look like a shard's name."""
    return [part for word in _words(command) for part in word.split() if _SHARD_NAME.search(part)]


def scrub(text: str, url: str) -> str:
    """Remove the secrets of `url` from a message that another library or program wrote."""
    secrets = [found.strip("?@'\"") for found in _USERINFO.findall(url) + _QUERY.findall(url)]
    secrets += [part for secret in secrets for part in re.split("[:&=]", secret) if len(part) > 11]
    if url.startswith(PIPE):
        words = re.split(r"""[\s'"=]+""", url[len(PIPE) :])
        secrets += [word for word in words if len(word) > 7 and not _SHARD_NAME.search(word)]
    text = _redact_urls(text)
    for secret in filter(None, secrets):
        text = text.replace(secret, "...").replace(unquote(secret), "...")
    return text


def split_query(url: str) -> tuple[str, str]:
    """Split off "?name=value" options. A bare "?" is a wildcard and stays in the path."""
    match = _QUERY.search(url)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def unsigned(url: str) -> str:
    """Return a URL without the parts of its query that change when it is only signed anew."""
    address, query = split_query(url) if scheme(url) in ("http", "https") else (url, "")
    kept = [part for part in query[1:].split("&") if part and not _SIGNATURE.match(part)]
    return f"{address}?{'&'.join(kept)}" if kept else address


def file_name(url: str) -> str:
    """Return the last part of a location, which stays the same when a data set moves."""
    if url.startswith("/"):
        return url.rpartition("/")[2]
    if url.startswith(PIPE):
        return redact(url).rpartition(" ")[2].rpartition("/")[2]
    is_http = url.startswith(("http://", "https://"))
    if is_http:
        return unquote(url.partition("?")[0].rpartition("/")[2])
    return (split_query(url)[0] if "?" in url else url).rpartition("/")[2]


def digest(text: str) -> str:
    """Return a short name for any text, safe for a file name and telling nothing of the text."""
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).hexdigest()


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _redact_urls(text: str) -> str:
    return _QUERY.sub("", _HTTP_QUERY.sub(r"\1", _USERINFO.sub("", text)))
