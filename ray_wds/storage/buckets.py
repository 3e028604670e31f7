"""S3, Google Cloud Storage and Azure Blob Storage, over HTTP.

Each cloud's own library finds the credentials, renews them and signs. We send the request, so that
a range costs one, which shows the version too.
"""

import base64
import contextlib
import datetime
import itertools
import math
import os
import re
import threading
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from ray_wds.base.locks import Handle, thread_lock
from ray_wds.base.values import as_switch
from ray_wds.storage.cache import Cancelled
from ray_wds.storage.http import HttpStore, timestamp
from ray_wds.storage.http_client import Headers, Response, request
from ray_wds.storage.locations import split_query
from ray_wds.storage.store import (
    Denied,
    Entry,
    LikelyMistake,
    NotFound,
    PermanentError,
    Retry,
    TransientError,
)

_PART_BYTES = 32 << 20
_MOST_PARTS = 10_000
_PARTS_AT_ONCE = 4
_COPIED_PART_BYTES = 1 << 30
_LEAST_UPLOAD_TIMEOUT_S = 60  # a store may take a while to answer for a large object
_LOGIN = re.compile(r"([^/@:]*(?::[^@]*)?)@(.*)")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "InvalidAuthenticationInfo")
_VIRTUAL = "force_virtual_addressing"
_SETTINGS = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_EMULATOR", "AZURE_")

Query = dict[str, str]


class Client(NamedTuple):
    """The way to one bucket."""

    address: str
    sign: Callable[[str, str, Headers, bytes | None], str]  # adds to the headers; returns the URL
    authority: str | None = None  # a file of certificates
    region: str | None = None
    advice: str = "Check the credentials"  # for a 403


_clients: dict[Any, Client] = {}  # finding credentials is slow


class Bucket(HttpStore):
    """An object or a folder in a bucket that speaks S3's XML, as Google's do too."""

    has_replicas = False
    OPTIONS: tuple[str, ...] = ()
    COPY_SOURCE = ""  # the header that asks for a copy, if the store makes one whole or not at all
    LARGEST_COPY = math.inf  # bytes in one request

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        location, self.query = split_query(self.url)
        self.kind, _, path = location.partition("://")
        with_login = _LOGIN.match(path)
        self.login, path = (with_login[1], with_login[2]) if with_login else ("", path)
        self.bucket: str
        self.key: str
        self.bucket, _, self.key = path.partition("/")
        self.options = dict(parse_qsl(self.query[1:]))

    @abstractmethod
    def connect(self, region: str | None) -> Client:
        """Find the address and the credentials. `region` is where the bucket says that it is."""

    def check_options(self) -> None:
        if others := self.options.keys() - self.OPTIONS:
            known = ", ".join(self.OPTIONS)
            raise PermanentError(f"{self.kind}:// takes {known}, not {min(others)}")

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        headers: Headers,
        query: Query | None = None,
        body: bytes | None = None,
        of_bucket: bool = False,
    ) -> Iterator[Response]:
        if not (of_bucket or self.key):  # the request would be about the bucket itself
            raise NotFound("it is a bucket, and no object in one")
        timeout_s = self.timeout_s if body is None else max(self.timeout_s, _LEAST_UPLOAD_TIMEOUT_S)
        suffix = "" if of_bucket else "/" + quote(self.key, errors="surrogateescape")
        if query:
            suffix += "?" + urlencode(query, quote_via=quote)
        region = None
        for may_move in (True, False):
            try:
                client, signed = self._client(region), dict(headers)
                url = client.sign(method, client.address + suffix, signed, body)
            except PermanentError:
                raise
            except Exception as error:  # each library has errors of its own
                raise TransientError(f"there are no credentials: {error}") from None
            with request(
                method, url, timeout_s, signed, body=body, authority=client.authority
            ) as response:
                region = response.headers.get("x-amz-bucket-region", client.region)
                if may_move and response.status in (301, 307, 400) and region != client.region:
                    continue
                if response.headers.get("x-ms-meta-hdi_isfolder") == "true":  # in a data lake
                    raise NotFound("it is a folder")
                yield response
                return

    def refusal(self, response: Response, detail: str = "") -> Exception:
        try:
            error = ElementTree.fromstring(response.read(1 << 16))
            code, message = error.findtext("Code", ""), error.findtext("Message", "")
        except ElementTree.ParseError:
            code = message = ""
        detail = f" ({code}: {message.partition(chr(10))[0].rstrip('.')})" if code else ""
        if response.status == 401 or code in _EXPIRED:  # something may have renewed them on disk
            _clients.clear()
            return LikelyMistake(f"the credentials are wrong or have expired{detail}")
        if code == "RequestTimeout":
            return TransientError(f"HTTP {response.status}{detail}")
        if response.status == 403:
            detail += f". {self._client().advice}"
        return super().refusal(response, detail)

    def list(self, recursive: bool) -> Iterator[Entry]:
        folder = f"{self.key.rstrip('/')}/".lstrip("/")
        query = {"prefix": folder} | ({} if recursive else {"delimiter": "/"})
        for entry in self.entries(query):
            if entry.name != folder:
                yield entry._replace(name=entry.name[len(folder) :])

    def entries(self, query: Query) -> Iterator[Entry]:
        """Yield the entries of all pages of a listing, under their whole keys."""
        while True:
            page = self.call_for_xml("GET", {"list-type": "2"} | query, of_bucket=True)
            following = page.findtext("{*}NextContinuationToken")
            if page.findtext("{*}IsTruncated") == "true" and not following:
                raise PermanentError("the store cut its listing short, and gave no way to go on")
            for each in page.iterfind("{*}Contents"):
                modified = datetime.datetime.fromisoformat(each.findtext("{*}LastModified", ""))
                size = int(each.findtext("{*}Size", ""))
                yield Entry(each.findtext("{*}Key", ""), size, modified.timestamp())
            for each in page.iterfind("{*}CommonPrefixes/{*}Prefix"):
                yield Entry(each.text or "")
            if not following:
                return
            query = query | {"continuation-token": following}

    def write(self, file: Handle, retry: Retry) -> None:
        size = file.size()
        part_bytes = max(_PART_BYTES, math.ceil(size / _MOST_PARTS))
        if size <= part_bytes:
            retry(lambda: self.call("PUT", body=file.read(size, 0)))
            return

        def put_parts(query_for: Callable[[int], Query]) -> "list[str]":
            def attempt(number: int) -> str:
                if ended.is_set():
                    raise Cancelled
                data = file.read(part_bytes, number * part_bytes)
                return str(self.call("PUT", query_for(number), data)[0].get("ETag", ""))

            ended, numbers = threading.Event(), range(math.ceil(size / part_bytes))
            with ThreadPoolExecutor(_PARTS_AT_ONCE, "ray_wds-upload") as pool:
                try:
                    return [*pool.map(lambda number: retry(lambda: attempt(number)), numbers)]
                finally:  # or Ctrl-C would wait for the parts that ride out an outage
                    ended.set()

        self.write_in_parts(put_parts, size, retry)

    def write_in_parts(self, put_parts: Callable[..., Any], size: int, retry: Retry) -> None:
        begun = retry(lambda: self.call_for_xml("POST", {"uploads": ""}, b""))
        upload, attempts = {"uploadId": begun.findtext("{*}UploadId", "")}, itertools.count()

        def complete(body: str) -> None:
            is_first = next(attempts) == 0
            try:
                self.call_for_xml("POST", upload, body.encode())
            except (NotFound, Denied):  # the answer to an earlier attempt may have been lost
                if is_first or self.stat().size != size:
                    raise

        try:
            etags = put_parts(lambda number: upload | {"partNumber": str(number + 1)})
            parts = "".join(
                f"<Part><PartNumber>{number}</PartNumber><ETag>{escape(etag)}</ETag></Part>"
                for number, etag in enumerate(etags, 1)
            )
            retry(lambda: complete(f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>"))
        except BaseException:  # the parts would be paid for, and never seen
            with contextlib.suppress(PermanentError, TransientError):
                self.call("DELETE", upload)
            raise

    def copy_from(self, source: "Bucket") -> None:
        if not self.COPY_SOURCE:
            return super().copy_from(source)
        size = source.stat().size or 0
        origin = {self.COPY_SOURCE: quote(f"/{source.bucket}/{source.key}")}

        def copy_parts(query_for: Callable[[int], Query]) -> "list[str]":
            etags = []
            for number, start in enumerate(range(0, size, _COPIED_PART_BYTES)):
                span = f"bytes={start}-{min(start + _COPIED_PART_BYTES, size) - 1}"
                headers = origin | {f"{self.COPY_SOURCE}-range": span}
                answer = self.call_for_xml("PUT", query_for(number), b"", headers=headers)
                etags.append(answer.findtext("{*}ETag", ""))
            return etags

        if size > self.LARGEST_COPY:
            self.write_in_parts(copy_parts, size, lambda call: call())
        else:
            self.call_for_xml("PUT", body=b"", headers=origin)

    def delete(self) -> None:
        with self.request("DELETE", {}) as response:
            if response.status >= 300 and response.status != 404:
                raise self.refusal(response)

    def call(
        self,
        method: str,
        query: Query | None = None,
        body: bytes | None = None,
        of_bucket: bool = False,
        headers: Headers | None = None,
    ) -> tuple[Any, bytes]:
        """Make a request that must succeed, and return its answer's headers and body."""
        with self.request(method, headers or {}, query, body, of_bucket) as response:
            if response.status >= 300:
                raise self.refusal(response)
            return response.headers, response.read()

    def call_for_xml(self, *arguments: Any, **keywords: Any) -> ElementTree.Element:
        try:
            answer = ElementTree.fromstring(self.call(*arguments, **keywords)[1])
        except ElementTree.ParseError:
            raise TransientError("the store did not answer with XML") from None
        if answer.tag == "Error":  # S3 sends its status before it has joined an upload's parts
            raise TransientError(answer.findtext("Code", ""))
        return answer

    def endpoint(self, default: str | None, scheme: str = "https") -> str | None:
        """Return the server that the URL's options name, or else the default one."""
        named = self.options.get("endpoint_override") or default
        if named and "://" not in named:
            named = f"{self.options.get('scheme', scheme)}://{named}"
        return named.rstrip("/") if named else None

    def _client(self, region: str | None = None) -> Client:
        """A change in the environment makes a new client, and so does a fork."""
        settings = [(name, os.environ[name]) for name in os.environ if name.startswith(_SETTINGS)]
        key = self.kind, self.login, self.bucket, self.query, os.getpid(), *settings
        with thread_lock("connecting"):
            client = _clients.get(key)
            if client is None or region not in (None, client.region):
                self.check_options()
                client = _clients[key] = self.connect(region)
        return client


class S3(Bucket):
    """Through botocore's credentials, profiles and endpoints. Without any it does not sign."""

    OPTIONS = ("endpoint_override", "scheme", "region", "profile", "request_payer", _VIRTUAL)
    COPY_SOURCE, LARGEST_COPY = "x-amz-copy-source", 5e9

    def connect(self, region: str | None) -> Client:
        import botocore.session
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.config import Config
        from botocore.exceptions import ConfigParseError, PartialCredentialsError, ProfileNotFound
        from botocore.utils import check_dns_name

        options, variable = self.options, os.environ.get
        session = botocore.session.Session(profile=options.get("profile"))
        if ":" in self.login:
            session.set_credentials(*map(unquote, self.login.split(":", 1)))
        named = self.endpoint(variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL"))
        try:
            credentials = None if self.login == "anonymous" else session.get_credentials()
            region = region or options.get("region") or variable("AWS_REGION")
            region = region or session.get_config_variable("region") or "us-east-1"
            about = session.create_client(
                "s3",
                region,
                use_ssl=options.get("scheme") != "http",
                endpoint_url=named,
                config=Config(signature_version=botocore.UNSIGNED),
            ).meta
        except (ConfigParseError, PartialCredentialsError, ProfileNotFound, ValueError) as error:
            raise PermanentError(str(error)) from None
        server = urlsplit(about.endpoint_url.rstrip("/"))
        is_amazons = ".amazonaws.com" in server.netloc and check_dns_name(self.bucket)
        style = (about.config.s3 or {}).get("addressing_style")
        is_virtual = style == "virtual" or (is_amazons and style != "path")
        advice = "Check the credentials" if credentials else "The request had no credentials"
        if as_switch(_VIRTUAL, options.get(_VIRTUAL, is_virtual)):
            server = server._replace(netloc=f"{self.bucket}.{server.netloc}")
        else:
            server = server._replace(path=f"{server.path}/{self.bucket}")
            if named and not re.match(r"\[|[\d.]+(:|$)", server.netloc):
                advice += f". If the store wants the bucket in its host's name, add ?{_VIRTUAL}=1"
        host = f"{server.scheme}://{server.netloc}"
        payer = options.get("request_payer") or os.environ.get("AWS_REQUEST_PAYER")

        def sign(method: str, url: str, headers: Headers, body: bytes | None) -> str:
            if url.startswith(f"{host}?"):  # an empty path is sent as a slash, and is signed so
                url = url.replace("?", "/?", 1)
            own = {name: value for name, value in headers.items() if name.startswith("x-amz-")}
            own |= {"x-amz-request-payer": payer} if payer else {}
            if credentials is not None:
                signed = AWSRequest(method, url, own, body)
                S3SigV4Auth(credentials.get_frozen_credentials(), "s3", region).add_auth(signed)
                own = dict(signed.headers.items())
            headers.update(own)
            return url

        authority = session.get_config_variable("ca_bundle")
        return Client(server.geturl(), sign, authority, region, advice)


class GoogleStorage(Bucket):
    """Through google-auth's application default credentials."""

    # The last three are pyarrow's, and have no bearing on a request of ours.
    OPTIONS = (
        *("endpoint_override", "scheme", "user_project"),
        *("project_id", "location", "retry_limit_seconds"),
    )
    COPY_SOURCE = "x-goog-copy-source"

    def connect(self, region: str | None) -> Client:
        import google.auth
        from google.auth.transport.requests import Request

        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        credentials: Any = None
        if self.login != "anonymous" and not emulator:
            try:
                scope = "https://www.googleapis.com/auth/devstorage.read_write"
                credentials, _ = google.auth.default([scope])
            except google.auth.exceptions.DefaultCredentialsError as error:
                raise PermanentError(
                    f"{error} For a public bucket, write anonymous@ before its name"
                ) from None
        transport, renewing = Request(), threading.Lock()

        def sign(method: str, url: str, headers: Headers, body: bytes | None) -> str:
            if credentials is not None:
                with renewing:
                    credentials.before_request(transport, method, url, headers)
            if "user_project" in self.options:  # which pays, if the bucket's requester does
                headers["x-goog-user-project"] = self.options["user_project"]
            if "?" not in url:  # or it would unpack an object that is stored as gzip
                headers["Accept-Encoding"] = "gzip"
            return url

        scheme = "http" if emulator else "https"
        server = self.endpoint(emulator or "storage.googleapis.com", scheme)
        return Client(f"{server}/{self.bucket}", sign)


class Azure(Bucket):
    """Through a SAS, the account's key, or else azure-identity's default credentials."""

    OPTIONS = ("endpoint_override", "scheme", "account_name")

    def check_options(self) -> None:
        if "sig" not in self.options:  # a SAS has many parts
            super().check_options()

    def connect(self, region: str | None) -> Client:
        container, account = self.bucket, self.options.get("account_name", "")
        if self.login not in ("", "anonymous"):  # as in az://container@account.dfs.core.windows.net
            container = self.login
            account = re.sub(r"\.(blob|dfs)\.core\.windows\.net$", "", self.bucket)
        if account and not account.isalnum():  # it becomes part of the host, which gets the token
            raise PermanentError("name any other host in AZURE_STORAGE_CONNECTION_STRING")
        given = _azure_settings(account)
        account = account or given["accountname"]
        host = account and f"{account}.blob.{given['endpointsuffix'] or 'core.windows.net'}"
        scheme = given["defaultendpointsprotocol"] or "https"
        server = self.endpoint(given["blobendpoint"] or host, scheme)
        if not server:
            raise PermanentError("name its account in AZURE_STORAGE_ACCOUNT or with ?account_name=")
        own = [part for part in self.query[1:].split("&") if part.split("=")[0] not in self.OPTIONS]
        sas, key = "&".join(own) or given["sharedaccesssignature"], given["accountkey"]
        if self.login == "anonymous":
            sas = key = ""
        try:
            sign_with_key = _azure_signer(account, key) if key and not sas else None
            token = None if sas or key or self.login == "anonymous" else _azure_token()
        except ImportError:
            raise PermanentError("its credentials need `pip install ray_wds[azure]`") from None
        renewing = threading.Lock()

        def sign(method: str, url: str, headers: Headers, body: bytes | None) -> str:
            headers["x-ms-version"] = "2021-12-02"
            if method == "PUT" and "?" not in url:
                headers["x-ms-blob-type"] = "BlockBlob"
            if token:
                with renewing:
                    headers["Authorization"] = f"Bearer {token()}"
            signature = sign_with_key() if sign_with_key else sas.removeprefix("?")
            return f"{url}{'&' if '?' in url else '?'}{signature}" if signature else url

        return Client(f"{server}/{container}", sign)

    def entries(self, query: Query) -> Iterator[Entry]:
        query = {"restype": "container", "comp": "list"} | query
        while True:
            page = self.call_for_xml("GET", query, of_bucket=True)
            for each in page.iterfind("Blobs/*"):
                is_folder = each.findtext("Properties/ResourceType") == "directory"
                if each.tag == "BlobPrefix" or not is_folder:
                    size = int(each.findtext("Properties/Content-Length") or 0)
                    modified = timestamp(each.findtext("Properties/Last-Modified", ""))
                    yield Entry(each.findtext("Name", ""), size, modified)
            query["marker"] = page.findtext("NextMarker", "")
            if not query["marker"]:
                return

    def write_in_parts(self, put_parts: Callable[..., Any], size: int, retry: Retry) -> None:
        upload = uuid.uuid4().hex

        def name(number: int) -> str:
            return base64.b64encode(f"{upload}{number:07d}".encode()).decode()

        count = len(put_parts(lambda number: {"comp": "block", "blockid": name(number)}))
        blocks = "".join(f"<Latest>{name(number)}</Latest>" for number in range(count))
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'.encode()
        retry(lambda: self.call("PUT", {"comp": "blocklist"}, body))


def _azure_settings(account: str) -> dict[str, str]:
    """Return the environment's settings by a connection string's names, if they fit the account."""

    def setting(*names: str) -> str:
        return next(filter(None, (os.environ.get(f"AZURE_STORAGE_{name}") for name in names)), "")

    parts = (part.partition("=") for part in setting("CONNECTION_STRING").split(";") if part)
    whole = {name.strip().lower(): value for name, _, value in parts}
    separate = {
        "accountname": setting("ACCOUNT_NAME", "ACCOUNT"),
        "accountkey": setting("ACCOUNT_KEY", "KEY"),
        "sharedaccesssignature": setting("SAS_TOKEN"),
    }
    for given in filter(None, (whole, separate)):
        owner = given.get("accountname") or given.get("blobendpoint")
        if not (account and owner) or account in re.split("[./]", owner):
            return defaultdict(str, given)
    return defaultdict(str)


def _azure_signer(account: str, key: str) -> Callable[[], str]:
    from azure.storage.blob import generate_account_sas

    def sign() -> str:
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        return str(generate_account_sas(account, key, "co", "rwdlc", expiry))

    return sign


def _azure_token() -> Callable[[], str]:
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    scope = "https://storage.azure.com/.default"
    return get_bearer_token_provider(DefaultAzureCredential(), scope)
