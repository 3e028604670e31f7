"""HTTP and HTTPS, through urllib3."""

import contextlib
import contextvars
import functools
import logging
import netrc
import os
import urllib.request
from collections.abc import Iterator
from http.client import responses
from urllib.parse import unquote, urlsplit

import urllib3

from ray_wds.data.storage.stores.base import (
    CHANGED,
    Chunks,
    NoRanges,
    NotFound,
    PermanentError,
    Stat,
    Store,
    TransientError,
    byte_range,
)

_CHUNK_BYTES = 1 << 20
_TRY_AGAIN = {408, 425, 429, 500, 502, 503, 504}
_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=0, read=0, other=0, status=0, redirect=10)

# urllib3 logs each request with its query, which in a signed URL is a credential. These filters
# silence it for our requests alone.
_in_our_request = contextvars.ContextVar("in_our_request", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _: not _in_our_request.get())


class HttpStore(Store):
    """An object at an http:// or https:// URL."""

    def stat(self) -> Stat:
        with self._request("HEAD") as response:
            if response.status in _TRY_AGAIN or response.status in (200, 404):
                return _stat_of(response)
        # A URL signed for GET refuses HEAD, and so do some servers.
        with self._request("GET", Range="bytes=0-0") as response:
            is_empty = response.status == 416  # it has no first byte
            return Stat(0, "0") if is_empty else _stat_of(response)

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        headers = {}
        if start or stop is not None:
            headers["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        with self._request("GET", **headers) as response:
            now = _stat_of(response)
            sizes_differ = None not in (now.size, stat.size) and now.size != stat.size
            if sizes_differ or _validator(now) != _validator(stat):
                raise PermanentError(CHANGED)
            first = 0  # a server may ignore the range, or begin earlier
            if response.status == 206:
                first = int(response.headers["Content-Range"].split()[-1].partition("-")[0])
            elif stop is not None:
                raise NoRanges
            if first > start:
                raise TransientError("the server sent another range than was asked for")
            body = iter(lambda: response.read1(_CHUNK_BYTES, decode_content=False), b"")
            yield from byte_range(body, start - first, None if stop is None else stop - first)

    @contextlib.contextmanager
    def _request(self, method: str, **headers: str) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            parts = urlsplit(self.url)
            host = parts.netloc.rpartition("@")[2]
            proxy = urllib.request.getproxies().get(parts.scheme)
            pool = _pool(None if urllib.request.proxy_bypass(host) else proxy, os.getpid())
            context = contextvars.copy_context()
            context.run(_in_our_request.set, True)
            response = context.run(
                pool.request,
                method,
                parts._replace(netloc=host).geturl(),
                headers=headers | urllib3.make_headers(basic_auth=_login(self.url)),
                timeout=self.timeout_s,
                retries=_ONLY_REDIRECTS.new(respect_retry_after_header=False),
                preload_content=False,
                decode_content=False,
            )
        except ValueError:
            raise PermanentError("it is not a valid URL") from None
        except urllib3.exceptions.HTTPError as error:
            raise _failure(error) from None
        try:
            yield response
            if method == "HEAD":
                response.drain_conn()
        except urllib3.exceptions.HTTPError as error:
            raise _failure(error) from None
        finally:
            if not response.closed:
                response.close()
            response.release_conn()


@functools.cache
def _pool(proxy: str | None, pid: int) -> urllib3.PoolManager:
    """Return this process's connections; `pid` keeps a forked child off its parent's sockets."""
    if proxy:
        login = urllib3.make_headers(proxy_basic_auth=_login(proxy))
        return urllib3.ProxyManager(proxy, maxsize=16, proxy_headers=login)
    return urllib3.PoolManager(maxsize=16)


def _login(url: str) -> str | None:
    """Return "user:password" from the URL itself, or else from ~/.netrc."""
    parts = urlsplit(url)
    if parts.username:
        return f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    try:
        entry = netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or "")
    except (OSError, netrc.NetrcParseError):
        return None
    return f"{entry[0]}:{entry[2]}" if entry else None


def _stat_of(response: urllib3.BaseHTTPResponse) -> Stat:
    status, headers = response.status, response.headers
    if status not in (200, 206):
        raise _refusal(status)
    size = headers.get("Content-Range" if status == 206 else "Content-Length", "").split("/")[-1]
    validator = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    return Stat(int(size) if size.isdigit() else None, f"{size} {validator}")


def _refusal(status: int) -> Exception:
    cause = f"HTTP {status} {responses.get(status, '')}".strip()
    if status in _TRY_AGAIN:
        return TransientError(cause)
    return NotFound(cause) if 400 <= status < 500 else PermanentError(cause)


def _validator(stat: Stat) -> str:
    return stat.version.partition(" ")[2]


def _failure(error: Exception) -> Exception:
    cause = getattr(error, "reason", None) or error
    if isinstance(cause, urllib3.exceptions.SSLError) and "CERTIFICATE" in str(cause):
        return PermanentError(f"{cause}. Name the authority's certificate in SSL_CERT_FILE")
    return TransientError(str(cause))
