"""HTTP and HTTPS, through urllib3."""

import contextlib
import contextvars
import functools
import logging
import netrc
import os
import urllib.request
from collections.abc import Generator, Iterator
from http.client import responses
from urllib.parse import unquote, urlsplit

import urllib3

from ray_wds.data.storage.stores.base import (
    CHANGED,
    NotFound,
    PermanentError,
    Stat,
    Store,
    TransientError,
)

_TRY_AGAIN = {408, 425, 429, 500, 502, 503, 504}
_ONLY_REDIRECTS = urllib3.Retry(total=None, connect=0, read=0, other=0, status=0, redirect=10)

# urllib3 logs each request with its query, which in a signed URL is a credential.
_ours = contextvars.ContextVar("ours", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _: not _ours.get())


class HttpStore(Store):
    def stat(self) -> Stat:
        with self._request("HEAD") as response:
            if response.status in _TRY_AGAIN or response.status in (200, 404):
                return _stat_of(response)
        # A URL signed for GET refuses HEAD, and so do some servers.
        with self._request("GET", Range="bytes=0-0") as response:
            return Stat(0, "0") if response.status == 416 else _stat_of(response)

    def read(self, offset: int, stat: Stat) -> Generator[bytes, None, None]:
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        with self._request("GET", **headers) as response:
            now = _stat_of(response)
            sizes_differ = None not in (now.size, stat.size) and now.size != stat.size
            if sizes_differ or _validator(now) != _validator(stat):
                raise PermanentError(CHANGED)
            skip = offset  # a server may ignore the range, or begin earlier
            if response.status == 206:
                skip -= int(response.headers["Content-Range"].split()[-1].partition("-")[0])
                if skip < 0:
                    raise TransientError("the server sent another range than was asked for")
            while chunk := response.read1(1 << 20, decode_content=False):
                if skip < len(chunk):
                    yield chunk[skip:]
                skip = max(0, skip - len(chunk))

    @contextlib.contextmanager
    def _request(self, method: str, **headers: str) -> Iterator[urllib3.BaseHTTPResponse]:
        try:
            parts = urlsplit(self.url)
            host = parts.netloc.rpartition("@")[2]
            proxy = urllib.request.getproxies().get(parts.scheme)
            pool = _pool(None if urllib.request.proxy_bypass(host) else proxy, os.getpid())
            context = contextvars.copy_context()
            context.run(_ours.set, True)
            response = context.run(
                pool.request,
                method,
                parts._replace(netloc=host).geturl(),
                headers=headers | _authorization(self.url),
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
        return urllib3.ProxyManager(proxy, maxsize=16, proxy_headers=_authorization(proxy, True))
    return urllib3.PoolManager(maxsize=16)


def _authorization(url: str, proxy: bool = False) -> dict[str, str]:
    parts = urlsplit(url)
    login = parts.username and f"{unquote(parts.username)}:{unquote(parts.password or '')}"
    if not login:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
                login = f"{entry[0]}:{entry[2]}"
    if not login:
        return {}
    if proxy:
        return urllib3.make_headers(proxy_basic_auth=login)
    return urllib3.make_headers(basic_auth=login)


def _stat_of(response: urllib3.BaseHTTPResponse) -> Stat:
    status, headers = response.status, response.headers
    if status not in (200, 206):
        kind = (
            TransientError
            if status in _TRY_AGAIN
            else NotFound
            if 400 <= status < 500
            else PermanentError
        )
        raise kind(f"HTTP {status} {responses.get(status, '')}".strip())
    size = headers.get("Content-Range" if status == 206 else "Content-Length", "").split("/")[-1]
    validator = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    return Stat(int(size) if size.isdigit() else None, f"{size} {validator}")


def _validator(stat: Stat) -> str:
    return stat.version.partition(" ")[2]


def _failure(error: Exception) -> Exception:
    cause = getattr(error, "reason", None) or error
    if isinstance(cause, urllib3.exceptions.SSLError) and "CERTIFICATE" in str(cause):
        return PermanentError(f"{cause}. Name the authority's certificate in SSL_CERT_FILE")
    return TransientError(str(cause))
