"""Data sets on the Hugging Face Hub, as hf://datasets/OWNER/NAME[@REVISION]/PATH.

The Hub's resolver redirects to a CDN, and allows a free account only 5,000 requests in 5 minutes.
So a node's processes share its answers: each address until it expires, and which files are missing.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from ray_wds.base import job
from ray_wds.base.locks import cached_property
from ray_wds.base.values import meant_switch
from ray_wds.storage.cache import Cache
from ray_wds.storage.http import HttpStore
from ray_wds.storage.http_client import Headers, Response, Server, request, server_of
from ray_wds.storage.locations import HUB_DATA_SET, digest
from ray_wds.storage.store import Entry, NotFound, PermanentError, Stat, TransientError

_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="next"')


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def token() -> str:
    """Return the user's token, from where the Hub's own tools keep it."""
    if meant_switch(os.environ.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")):
        return ""
    cache = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    home = os.environ.get("HF_HOME", f"{cache}/huggingface")
    file = Path(os.path.expandvars(os.environ.get("HF_TOKEN_PATH", f"{home}/token"))).expanduser()
    named = os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN")
    return (named or (file.read_text() if os.access(file, os.R_OK) else "")).strip()


class HubUrl(HttpStore):
    """A file that is named by its address on the Hub. The token goes to the Hub alone."""

    def stat(self) -> Stat:
        key = self._key(f"missing {self.address}")
        with self._answers.alone(key, "asking"):
            if cause := self._answers.read_blob(key):
                raise NotFound(cause.decode())
            try:
                return super().stat()
            except NotFound as error:
                self._answers.write_blob(key, str(error).encode())
                raise

    def kept_address(self) -> str | None:
        shared = self._answers.read_blob(self._address_key)
        return shared.decode() if shared else super().kept_address()

    def keep_address(self, address: str) -> None:
        super().keep_address(address)
        self._answers.write_blob(self._address_key, address.encode())

    def alone(self) -> contextlib.ExitStack:
        return self._answers.alone(self._address_key, "resolving")

    def login_at(self, server: Server) -> Headers:
        is_the_hub = server == server_of(urlsplit(endpoint()))
        if is_the_hub and not urlsplit(self.url).username and token():
            return {"Authorization": f"Bearer {token()}"}
        return super().login_at(server)

    def refusal(self, response: Response, detail: str = "") -> Exception:
        code = response.headers.get("X-Error-Code")
        detail = f" ({code})" if code else ""
        if response.status in (401, 403) or code == "RepoNotFound":
            detail += ". If the data set is private or gated, get access and set HF_TOKEN"
        return super().refusal(response, detail)

    @cached_property
    def _answers(self) -> Cache:
        """An address opens a private file to anyone, so it stays out of the shared cache."""
        root = Path(tempfile.gettempdir(), f"ray_wds-hub-{os.getuid()}")
        root.mkdir(0o700, exist_ok=True)
        if root.lstat().st_uid != os.getuid():
            raise PermanentError(f"{root} belongs to another user. Set TMPDIR to another folder")
        today = root / time.strftime("%Y-%m-%d", time.gmtime())
        for earlier in set(root.iterdir()) - {today}:
            shutil.rmtree(earlier, ignore_errors=True)
        return Cache(str(today), None)

    @property
    def _address_key(self) -> str:
        return self._key(self.address)

    def _key(self, question: str) -> str:
        """An answer holds for one job, since the repository may move on."""
        return digest(f"{question}\0{self.session.job}")


class HubStore(HubUrl):
    """A file or folder of a data set, at the commit that its revision was when first asked for."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        found = HUB_DATA_SET.fullmatch(self.url)
        assert found is not None
        self._repository, self._path = found[1], (found[3] or "").strip("/")
        self._revision = quote(unquote(found[2] or "main"), safe="")

    @property
    def address(self) -> str:
        file = f"resolve/{self._commit()}/{quote(self._path)}"
        return f"{endpoint()}/datasets/{self._repository}/{file}"

    def list(self, recursive: bool) -> Iterator[Entry]:
        folder = f"{self._path}/" if self._path else ""
        tree = self._api(f"tree/{self._commit()}/{quote(self._path, safe='')}").rstrip("/")
        page = first = f"{tree}?recursive=true" if recursive else tree
        while page:
            try:
                entries, page = self._get(page)
            except NotFound:
                if page != first:
                    raise
                return
            for entry in entries:
                name = entry["path"].removeprefix(folder)
                if entry["type"] == "file":
                    yield Entry(name, entry["size"])
                elif not recursive:
                    yield Entry(f"{name}/")

    @property
    def _address_key(self) -> str:
        """It names a commit, so the user's other jobs share it too."""
        return digest(f"{self.address}\0{token()}")

    def _commit(self) -> str:
        name, revisions = f"{self._repository}@{self._revision}", self.session.revisions
        if name not in revisions:
            api = self._api(f"revision/{self._revision}?expand=sha")
            revisions.setdefault(name, job.agree_on(name, lambda: self._get(api)[0]["sha"]))
        return revisions[name]

    def _api(self, path: str) -> str:
        return f"{endpoint()}/api/datasets/{self._repository}/{path}"

    def _get(self, url: str) -> Any:
        """Return an answer of the Hub's API, and the address of its next page if it has one."""
        key = self._key(url)
        with self._answers.alone(key, "asking"):
            if known := self._answers.read_blob(key):
                return json.loads(known)
            with request("GET", url, self.timeout_s, {}, login_at=self.login_at) as response:
                if response.status != 200:
                    raise self.refusal(response)
                following = _NEXT_PAGE.search(response.headers.get("Link", ""))
                try:
                    answer = json.loads(response.read()), following[1] if following else ""
                except ValueError:
                    raise TransientError(f"{endpoint()} did not answer with JSON") from None
            self._answers.write_blob(key, json.dumps(answer).encode())
            return answer
