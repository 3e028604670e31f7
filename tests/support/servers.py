"""Real HTTP servers and buckets on loopback, which fail when told to."""

import base64
import contextlib
import functools
import hashlib
import http.client
import shutil
import socket
import subprocess
import threading
import time
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.support.isolation import ROOT
from tests.support.processes import free_port


@dataclass
class Cut:
    """A fault: the connection ends after this many bytes of the body."""

    after: int


@dataclass
class Drip:
    """A fault: the body, and perhaps the headers too, come `size` bytes at a time."""

    size: int = 1
    pause_s: float = 0.02
    headers: bool = False


class _SlowFile:
    def __init__(self, file, drip, closing):
        self._file, self._drip, self._closing = file, drip, closing

    def write(self, data):
        is_quick = data.startswith(b"HTTP/") and not self._drip.headers
        size = len(data) if is_quick else self._drip.size
        for start in range(0, len(data), size):
            self._file.write(data[start : start + size])
            if self._closing.wait(self._drip.pause_s):
                return

    def __getattr__(self, name):
        return getattr(self._file, name)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        owner = self.server.owner
        name = unquote(urlsplit(self.path).path)
        fault = (
            owner.next_fault() if self.command == "GET" and name.endswith(owner.suffixes) else None
        )
        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        elif isinstance(fault, tuple):
            status, headers, body = *fault, b""
        else:
            status, headers, body = owner.answer(self, name)
        sent = body[: len(body) // 2] if fault in ("cut", "stall") else body
        if isinstance(fault, Cut):
            sent = body[: fault.after]
        owner.connections.add(self.client_address)
        owner.requests.append(
            (self.command, name, self.headers, len(sent) * (self.command == "GET"))
        )
        if isinstance(fault, Drip):
            self.wfile = _SlowFile(self.wfile, fault, owner.closing)
            self.close_connection = True
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        with contextlib.suppress(OSError):
            if self.command != "HEAD":
                self.wfile.write(sent)
        if fault == "stall":
            owner.closing.wait(5)
        self.close_connection = self.close_connection or sent != body

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def log_message(self, *_):
        pass


class HttpServer:
    """Serves a folder. Each of `faults` meets one tar's GET.

    A fault is "cut", "stall", a `Cut`, a `Drip`, a status, a status with headers, or None.
    """

    suffixes = (".tar", ".tgz")

    def __init__(self, root):
        self.root = Path(root)
        self.root.mkdir(parents=True, exist_ok=True)
        self.faults, self.requests = [], []
        self.connections = set()
        self.ranges = self.head = True
        self.closing, self._lock = threading.Event(), threading.Lock()
        self._listen(0)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def _listen(self, port):
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.owner = self
        self._server.handle_error = lambda *_: None  # clients hang up
        self._server.socket.listen(128)

    def remote(self, local):
        return str(local).replace(str(self.root), self.url)

    def fetched(self):
        """List the GETs of shards, as (name, bytes sent)."""
        gets = [(name, size) for method, name, _, size in self.requests if method == "GET"]
        return [(name, size) for name, size in gets if name.endswith(self.suffixes)]

    def next_fault(self):
        with self._lock:
            fault = self.faults.pop(0) if self.faults else None
        return fault() if callable(fault) else fault

    def version_headers(self, request, data):
        return {"ETag": f'"{hashlib.md5(data).hexdigest()}"'}

    def answer(self, request, name):
        path = self.root / name.lstrip("/")
        if request.command == "HEAD" and not self.head:
            return 403, {}, b""
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        headers = self.version_headers(request, data)
        if not (self.ranges and "Range" in request.headers):
            return 200, headers, data
        first, last = request.headers["Range"].removeprefix("bytes=").split("-")
        first, last = int(first), min(int(last or len(data)), len(data) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return 206, headers, data[first : last + 1]

    def _serve(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        self._serve()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


@functools.cache
def find_rclone():
    for path in (shutil.which("rclone", path=ROOT / ".tools/conda/bin"), shutil.which("rclone")):
        if (
            path
            and " s3 "
            in subprocess.run([path, "serve", "-h"], capture_output=True, text=True).stdout
        ):
            return path
    return None


def start_server(command, port):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    for _ in range(3000):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return process
        time.sleep(0.02)
    process.kill()
    raise RuntimeError(f"{command[0]} did not start")


class BucketServer(HttpServer):
    """A proxy that adds faults to a store's server. `bucket` is the location to give ray_wds.

    `trouble(request)` sees every request, and may change it. It returns None, an answer, a status,
    "drop" to hang up at once, or "lose" to hang up after the store has acted.
    """

    is_gone = False

    def trouble(self, request):
        return None

    def remote(self, local):
        return str(local).replace(str(self.root), self.bucket)

    def put(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def put_folder(self, folder, name):
        for path in Path(folder).rglob("*.*"):
            self.put(f"{name}/{path.relative_to(folder)}", path.read_bytes())

    def objects(self):
        paths = filter(Path.is_file, self.root.rglob("*"))
        return {str(path.relative_to(self.root)): path.read_bytes() for path in paths}

    def leave(self):
        """Refuse new connections, and hang up on the open ones."""
        self.is_gone = True
        self._server.shutdown()
        self._server.server_close()

    def come_back(self):
        self._listen(self._server.server_port)
        self.is_gone = False
        self._serve()

    def answer(self, request, name):
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        trouble = "drop" if self.is_gone else self.trouble(request)
        if isinstance(trouble, int | tuple):
            return (trouble, {}, b"") if isinstance(trouble, int) else trouble
        if trouble == "drop":
            raise ConnectionAbortedError
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as store:
            store.request(request.command, request.path, body or None, dict(request.headers))
            reply = store.getresponse()
            headers = {name.title(): value for name, value in reply.getheaders()}
            headers.pop("Transfer-Encoding", None)
            if trouble == "lose":
                raise ConnectionAbortedError
            return reply.status, headers, reply.read()


class S3Server(BucketServer):
    """rclone's S3 server, which checks signatures. Its bucket is the folder `root`."""

    bucket = "s3://bucket"

    def __init__(self, folder, options="--auth-key test,not-a-real-secret"):
        super().__init__(Path(folder, "bucket"))
        self._options = options
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
            "AWS_REGION": "us-east-1",
        }

    def answer(self, request, name):
        time.sleep(0.002)  # until its cache has expired. With none at all, it spins after a write
        return super().answer(request, name)

    def __enter__(self):
        self._port = free_port()
        options = f"--addr 127.0.0.1:{self._port} {self._options}"
        options += " --config /dev/null --dir-cache-time 2ms --log-level ERROR"
        command = [find_rclone(), "serve", "s3", self.root.parent, *options.split()]
        self._rclone = start_server(command, self._port)
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self._rclone.kill()
        self._rclone.wait()


class GoogleServer(S3Server):
    """A stand-in for Google's XML API, which is S3's: its own emulator cannot list or delete so."""

    bucket = "gs://bucket"

    def __init__(self, folder):
        super().__init__(folder, options="")
        self.environment = {"STORAGE_EMULATOR_HOST": self.url}


AZURITE = ROOT / ".tools/azurite/node_modules/azurite/dist/src/blob/main.js"


def find_node():
    return shutil.which("node", path=ROOT / ".tools/node/bin") or shutil.which("node")


@contextlib.contextmanager
def run_azurite():
    """Run Microsoft's emulator, and yield its port."""
    port = free_port()
    options = f"--blobHost 127.0.0.1 --blobPort {port} --inMemoryPersistence --silent"
    options += " --disableTelemetry --skipApiVersionCheck"
    account = f"AZURITE_ACCOUNTS=account:{AzureServer.key}"
    with start_server(["env", account, find_node(), AZURITE, *options.split()], port) as process:
        try:
            yield port
        finally:
            process.kill()


class AzureServer(BucketServer):
    """A new container in Azurite, which Microsoft's own client fills and inspects."""

    key = base64.b64encode(b"not-a-real-secret").decode()

    def __init__(self, folder, port):
        from azure.storage.blob import ContainerClient

        super().__init__(folder)
        self._port, self.name = port, uuid.uuid4().hex
        self.bucket = f"az://{self.name}"
        login = f"AccountName=account;AccountKey={self.key};BlobEndpoint="
        self.environment = {"AZURE_STORAGE_CONNECTION_STRING": f"{login}{self.url}/account"}
        direct = f"{login}http://127.0.0.1:{port}/account"
        self.container = ContainerClient.from_connection_string(direct, self.name)
        self.container.create_container()

    def sas(self, permission="rwdlc"):
        from azure.storage.blob import generate_container_sas

        options = {"permission": permission, "expiry": "2100-01-01T00:00:00Z"}
        return generate_container_sas("account", self.name, self.key, **options)

    def put(self, name, data):
        self.container.upload_blob(name, data, overwrite=True)

    def objects(self):
        names = self.container.list_blob_names()
        return {name: self.container.download_blob(name).readall() for name in names}


def uploads_of(server, refuses_copies=False):
    """Return a list that gets the path of each checkpoint whose bytes are sent."""
    sent = []

    def note(request):
        if "x-goog-copy-source" in request.headers:  # The stand-in knows only S3's header.
            request.headers["x-amz-copy-source"] = request.headers["x-goog-copy-source"]
        if "x-amz-copy-source" in request.headers:
            return 403 if refuses_copies else None
        if request.command == "PUT" and request.path.endswith("checkpoint.pt"):
            sent.append(request.path.split("/")[-2])
        return None

    server.trouble = note
    return sent
