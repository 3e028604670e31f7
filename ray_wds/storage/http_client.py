"""Makes one HTTP request through urllib3: its proxy, redirects and pace. All stores use it.

Its connections belong to one process, so it works after a fork, as the clouds' own clients do not.
"""

import contextlib
import contextvars
import functools
import http.client
import importlib.util
import io
import ipaddress
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

import urllib3

from ray_wds.storage.store import Pace, PermanentError, Stalled, TransientError

Response = urllib3.BaseHTTPResponse
Headers = dict[str, str]
Server = tuple[str, str, int]  # scheme, host and port

_MOST_REDIRECTS = 10
_CONNECTIONS_PER_HOST = 64  # as many as a rank has ranges in flight
_MOST_BYTES_DRAINED = 16 << 10  # of an unwanted body, to keep its connection
_SOCKS = ("socks4", "socks4a", "socks5", "socks5h")
_PROXY_PORT = 1080  # curl's default, for every kind of proxy but https

# urllib3 logs each request with its query, which in a signed URL is a credential. These filters
# silence it for our requests alone.
_in_our_request = contextvars.ContextVar("in_our_request", default=False)
for _module in ("connection", "connectionpool", "poolmanager", "util.retry"):
    logging.getLogger(f"urllib3.{_module}").addFilter(lambda _: not _in_our_request.get())


@contextlib.contextmanager
def request(
    method: str,
    url: str,
    timeout_s: float,
    headers: Headers,
    *,
    body: bytes | None = None,
    login_at: Callable[[Server], Headers] | None = None,
    authority: str | None = None,
) -> Iterator[Response]:
    """Yield the response with its body unread, and raise a store's errors for urllib3's.

    Args:
        login_at: Gives the headers for one server alone. With it, redirects are followed, and the
            response's `url` is where they led. urllib3 would make a GET of a HEAD at a 303.
        authority: A file of certificates to trust, in place of the system's.
    """
    try:
        for _ in range(1 + _MOST_REDIRECTS):
            try:
                target = urlsplit(url)
                login = login_at(server_of(target)) if login_at else {}
                response = _send(method, target, timeout_s, headers | login, body, authority)
            except ValueError:
                raise PermanentError("it is not a valid URL, or redirects to one") from None
            try:
                location = response.get_redirect_location()
                if location and login_at:
                    url = urljoin(url, location)
                else:
                    response.url = url
                    yield response
                if (left := response.length_remaining) is not None and left <= _MOST_BYTES_DRAINED:
                    response.drain_conn()
            finally:
                if not response.closed:
                    response.close()
                response.release_conn()
            if not (location and login_at):
                return
    except urllib3.exceptions.HTTPError as error:
        raise _failure(error, timeout_s) from None
    raise PermanentError(f"it redirects more than {_MOST_REDIRECTS} times")


def server_of(url: SplitResult) -> Server:
    return url.scheme, url.hostname or "", url.port or (443 if url.scheme == "https" else 80)


def _send(
    method: str,
    target: SplitResult,
    timeout_s: float,
    headers: Headers,
    body: bytes | None,
    authority: str | None,
) -> Response:
    pool = _pool(proxy_for(*server_of(target)), authority, os.getpid())
    outside = _in_our_request.set(True)
    try:
        return pool.urlopen(
            method,
            target._replace(netloc=target.netloc.rpartition("@")[2]).geturl(),
            body=body,
            headers=headers,
            timeout=timeout_s,
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
        )
    finally:
        _in_our_request.reset(outside)


def proxy_for(scheme: str, host: str, port: int | None) -> str | None:
    """Return the proxy for requests to this server, as curl would, or None to reach it directly."""
    setting = _variable(f"{scheme}_proxy", otherwise=_variable("all_proxy"))
    if not setting or _is_exempt(host, port, _variable("no_proxy")):
        return None
    return setting.strip()


def _variable(name: str, otherwise: str = "") -> str:
    """The name in lower case comes first, even if it is empty."""
    return os.environ.get(name, os.environ.get(name.upper(), otherwise))


@functools.lru_cache(maxsize=256)
def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}").removeprefix("*.").strip(".[]")
        if entry == "*" or f".{host}".rstrip(".").endswith(f".{name}"):
            return True
        with contextlib.suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return True
    return False


class _PacedSocket(io.RawIOBase):
    """A socket's incoming bytes, which raise `Stalled` if they only drip."""

    def __init__(self, raw: Any, timeout_s: float) -> None:
        self._raw, self._pace = raw, Pace(timeout_s)
        self.errors: list[Exception] | None = None  # if it is a list, an error goes there instead

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        asked_at = time.monotonic()
        try:
            received: int = self._raw.readinto(buffer)
            self._pace.record(received, time.monotonic() - asked_at)
        except (OSError, Stalled) as error:
            if self.errors is None:
                raise
            self.errors.append(error)
            return 0
        return received

    def close(self) -> None:
        self._raw.close()
        super().close()


class _PacedResponse(http.client.HTTPResponse):
    """A response that is paced below the parser, so that its headers cannot drip either."""

    def __init__(self, sock: socket.socket, *args: Any, **kwargs: Any) -> None:
        super().__init__(sock, *args, **kwargs)
        self._socket = _PacedSocket(self.fp.detach(), sock.gettimeout() or math.inf)
        self.fp = io.BufferedReader(self._socket)

    def read1(self, n: int = -1) -> bytes:
        """Fill the chunk, as TLS would give 16 KB a call. What came before an error is not lost."""
        if not self.length or n < 0:
            return super().read1(n)
        errors = self._socket.errors = self._socket.errors or []
        data = b"" if errors else self.read(n)
        if errors and not data:
            raise errors[0]
        return data


@functools.cache
def _pool(proxy: str | None, authority: str | None, pid: int) -> urllib3.PoolManager:
    """Return this process's connections; `pid` keeps a forked child off its parent's sockets."""
    options: dict[str, Any] = {"maxsize": _CONNECTIONS_PER_HOST, "ca_certs": authority}
    manager = _proxy_manager(proxy, options) if proxy else urllib3.PoolManager(**options)
    pools = manager.pool_classes_by_scheme
    manager.pool_classes_by_scheme = {scheme: _paced(pool) for scheme, pool in pools.items()}
    return manager


def _paced(pool: Any) -> Any:
    """Derive a pool class whose responses are paced. It keeps its name, which errors quote."""
    plain = pool.ConnectionCls
    connection = type(plain.__name__, (plain,), {"response_class": _PacedResponse})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})


def _proxy_manager(proxy: str, options: dict[str, Any]) -> urllib3.PoolManager:
    try:
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        if not parts.host or parts.scheme not in ("http", "https", *_SOCKS):
            raise ValueError
    except ValueError:
        raise PermanentError(
            "the proxy in http_proxy, https_proxy or all_proxy is not of the form "
            "[http://][USER:PASSWORD@]HOST[:PORT]. Write special characters in a login as %XX"
        ) from None
    port = parts.port or (443 if parts.scheme == "https" else _PROXY_PORT)
    url = f"{parts.scheme}://{parts.host}:{port}"
    user, _, password = map(unquote, (parts.auth or "").partition(":"))
    if parts.scheme not in _SOCKS:
        login = urllib3.make_headers(proxy_basic_auth=f"{user}:{password}" if user else None)
        return urllib3.ProxyManager(url, proxy_headers=login, **options)
    if not importlib.util.find_spec("socks"):
        raise PermanentError(f"the proxy {url} needs `pip install PySocks`")
    from urllib3.contrib.socks import SOCKSProxyManager

    return SOCKSProxyManager(url, user or None, password or None, **options)


def _failure(error: Exception, timeout_s: float) -> Exception:
    cause = error.original_error if isinstance(error, urllib3.exceptions.ProxyError) else error
    if isinstance(cause, urllib3.exceptions.SSLError) and "CERTIFICATE" in str(cause):
        return PermanentError(f"{cause}. Name the authority's certificate in SSL_CERT_FILE")
    if isinstance(cause, urllib3.exceptions.ReadTimeoutError):
        return Stalled(f"the read timed out: the server sent nothing for {timeout_s:g} s")
    if cause is not error:
        return TransientError(f"the proxy failed: {cause}")
    return TransientError(str(error))
