"""HTTP and HTTPS: what a server's answers say about an object and its version."""

import contextlib
import functools
import netrc
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import urllib3

from ray_wds.base.locks import thread_lock
from ray_wds.storage.http_client import Headers, Response, Server, proxy_for, request, server_of
from ray_wds.storage.store import (
    CHANGED,
    Chunks,
    Denied,
    NoRanges,
    NotFound,
    PermanentError,
    Stat,
    Store,
    TransientError,
    Unavailable,
    byte_range,
    is_retryable,
    stat_of,
)

_CHUNK_BYTES = 2 << 20
_LOCKS = 1024
_SETTLED_S = 2  # a date counts whole seconds, so a younger object may change and keep its date
_EXPIRED = (400, 401, 403, 404, 410)  # as an address that a redirect gave may come to answer
_ADDRESSES_TRIED = 2  # in one attempt, of those that redirects gave earlier
_RESET = re.compile(r"r=0\s*;\s*t=(\d+)")  # in RateLimit: no request remains, for t seconds


class HttpStore(Store):
    """An object at an http:// or https:// URL. The answer that brings bytes shows their version."""

    has_replicas = True

    def stat(self) -> Stat:
        with self.request("HEAD", {}) as response:
            if response.status == 404 or is_retryable(response.status):
                raise self.refusal(response)
            stat = self._stat_of(response) if response.status == 200 else None
        if stat and (stat.is_versioned or stat.size == 0):
            return stat
        # A URL signed for GET refuses HEAD, and some servers name a version only for GET.
        with self.request("GET", {"Range": "bytes=0-0"}) as response:
            is_empty = response.status == 416  # it has no first byte
            return Stat(0, "0") if is_empty else self._stat_of(response)

    def read(self, start: int, stop: int | None, stat: Stat) -> Chunks:
        """Without a version, a transfer begins again, and must repeat what it has given."""
        start -= self.replay.length
        wanted = f"bytes={start}-{'' if stop is None else stop - 1}"
        with self.request("GET", {"Range": wanted} if start or stop else {}) as response:
            has_shrunk = response.status == 416 and start < (stat.size or 0)
            if has_shrunk or not self._is_version(response, stat):
                raise PermanentError(CHANGED)
            first: int | None = 0  # a server may ignore the range, or begin earlier
            if _is_partial(response):
                first = _first_byte(response)
            elif stop is not None and (start, stop) != (0, stat.size):
                raise NoRanges
            if first is None or first > start:
                raise TransientError("the server sent another range than was asked for")
            body = iter(lambda: response.read1(_CHUNK_BYTES, decode_content=False), b"")
            chunks = byte_range(body, start - first, None if stop is None else stop - first)
            yield from chunks if stat.is_versioned else self.replay.restarted(chunks)

    @contextlib.contextmanager
    def request(self, method: str, headers: Headers) -> Iterator[Response]:
        with contextlib.ExitStack() as responses:

            def send(address: str) -> Response:
                sent = request(method, address, self.timeout_s, headers, login_at=self.login_at)
                return responses.enter_context(sent)

            yield self._answer(send)

    def _answer(self, send: Callable[[str], Response]) -> Response:
        """Go straight to where redirects have led before, until that address fails."""
        known, failures = self.session.addresses.get(self.url), 0
        while known != self.address:
            if known:
                with contextlib.suppress(TransientError):  # a mirror may be gone
                    response = send(known)
                    if response.status not in _EXPIRED and response.status < 500:
                        return response
                failures += 1
            with self.alone():
                newer = self.kept_address()  # another may have been first
                if newer is None or newer == known or failures == _ADDRESSES_TRIED:
                    response = send(self.address)
                    if response.status < 300:
                        self.keep_address(str(response.url))
                    return response
                known = self.session.addresses[self.url] = newer
        return send(self.address)

    @property
    def address(self) -> str:
        return self.url

    def kept_address(self) -> str | None:
        return self.session.addresses.get(self.url)

    def keep_address(self, address: str) -> None:
        self.session.addresses[self.url] = address

    def alone(self) -> AbstractContextManager[Any]:
        """Let one thread follow an object's redirects, for all."""
        return thread_lock(("redirects", hash(self.url) % _LOCKS))

    def login_at(self, server: Server) -> Headers:
        own = urlsplit(self.url)
        return urllib3.make_headers(basic_auth=_login(own)) if server == server_of(own) else {}

    def refusal(self, response: Response, detail: str = "") -> Exception:
        status = response.status
        cause = f"HTTP {status} {responses.get(status, '')}".strip() + detail
        if status == 407:
            return PermanentError(f"{cause}. Write the proxy as http://USER:PASSWORD@HOST:PORT")
        if not is_retryable(status):
            kind = NotFound if status in (404, 410) else Denied
            return kind(cause) if 400 <= status < 500 else PermanentError(cause)
        wait_s = _wait_s(response)
        if wait_s:
            return Unavailable(f"{cause}, with a request to wait {wait_s:.0f} s", wait_s)
        may_be_wrong_host = status in (502, 504) or "X-Squid-Error" in response.headers
        if may_be_wrong_host and proxy_for(*server_of(urlsplit(response.url or ""))):
            return TransientError(f"{cause}, through the proxy")
        return Unavailable(cause)

    def _stat_of(self, response: Response) -> Stat:
        status, headers = response.status, response.headers
        if status not in (200, 206):
            raise self.refusal(response)
        extent = headers.get("Content-Range" if _is_partial(response) else "Content-Length", "")
        size = extent.split("/")[-1]
        etag = headers.get("ETag", "").removeprefix("W/").replace('""', "")  # an empty one is none
        modified = headers.get("Last-Modified", "")
        version = f"{size} {etag or modified}"
        number = int(size) if size.isdecimal() else None
        is_settled = -(_seconds_until(modified, response) or 0) >= _SETTLED_S
        return Stat(number, version, bool(etag or modified), etag, modified, is_settled)

    def _is_version(self, response: Response, stat: Stat) -> bool:
        """Compare what both answers state, since HEAD and GET may carry different headers."""
        now = self._stat_of(response)
        if None not in (now.size, stat.size) and now.size != stat.size:
            return False
        if now.etag and stat.etag:  # each replica may make its own
            has_the_size = now.size is not None and now.size == stat.size
            is_replica = has_the_size and stat.is_settled and now.modified == stat.modified
            return now.etag == stat.etag or (self.has_replicas and is_replica)
        if now.modified and stat.modified:
            return now.modified == stat.modified
        return not stat.is_versioned or stat.version.startswith(self.stat().version)


def _is_partial(response: Response) -> bool:
    """rclone's S3 server sends a range with the status 200."""
    return response.status == 206 or "Content-Range" in response.headers


def _first_byte(response: Response) -> int | None:
    first = response.headers.get("Content-Range", "").rpartition(" ")[2].partition("-")[0]
    return int(first) if first.isdecimal() else None


def _wait_s(response: Response) -> float:
    asked = response.headers.get("Retry-After", "").strip()
    if asked.replace(".", "", 1).isdecimal():
        return float(asked)
    if response.status == 429 and (reset := _RESET.search(response.headers.get("RateLimit", ""))):
        return float(reset[1])
    return max(0, _seconds_until(asked, response) or 0)


def _seconds_until(date: str, response: Response) -> float | None:
    """Measure by the server's own clock where it tells the time, since ours may differ."""
    then = timestamp(date)
    if then is None:
        return None
    return then - (timestamp(response.headers.get("Date", "")) or time.time())


def timestamp(date: str) -> float | None:
    try:
        parts = parsedate_tz(date)
        return mktime_tz(parts) if parts else None
    except (OverflowError, ValueError):
        return None


def _login(url: SplitResult) -> str | None:
    """Return "user:password" from the URL itself, or else from ~/.netrc."""
    if url.username:
        return f"{unquote(url.username)}:{unquote(url.password or '')}"
    path = os.environ.get("NETRC") or os.path.expanduser("~/.netrc")
    try:
        entry = _netrc(path, stat_of(os.stat(path))).authenticators(url.hostname or "")
    except (OSError, netrc.NetrcParseError):
        return None
    return f"{entry[0]}:{entry[2]}" if entry else None


@functools.lru_cache(maxsize=1)
def _netrc(path: str, version: Stat) -> netrc.netrc:
    return netrc.netrc(path)
