"""What kind of store a shard's location names, and how to show it without its secrets."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable, Set
from urllib.parse import parse_qsl, quote, unquote

PIPE = "pipe:"
VIEW_SUFFIX = ".view"
HUB_DATA_SET = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/[^/]+/[^/]+|[^/]+))?(/.*)?")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)(?:://|::)|(file):/", re.IGNORECASE)
# A secret key may hold a slash, so "key:..." runs to the "@" unless it reads as host and port.
# A bucket has no port.
_USERINFO = re.compile(
    r"(?:(?:(?<=s3://)|(?<=s3a://)|(?<=gs://))[^/@\s:]*:[^@\s]*"
    r"|(?<=://)(?:[^/@\s:\[]*:(?!\d+/)[^@\s]*|[^/@\s]*))@(?:[^/@\s]*@)*"
)
_BARE_LOGIN = re.compile(r"""(?:(?<![^\s'"=(])|(?<=::))[\w.%+@-]+:(?!//|:)\S+@(?=[\w\[])""")
_QUERY = re.compile(r"\?(?=[^\s/]*=)(?:(?!::)\S)*")
_HTTP_QUERY = re.compile(r"(https?://[^\s?]*)\?(?:(?!::)\S)*")
_RCLONE_OPTIONS = re.compile(r"(?<![^\s=])(:?[\w.-]+),[\w,]+=.*:(?!//)")  # :s3,name=value:path
_SECRET_NAME = r"[\w-]*(?:key|secret|pass|pwd|token|sig|credential|sas|auth)[\w-]*"
_SECRET_SETTING = re.compile(  # as in a connection string, and not as in the folder /key=1/
    rf"""(?:(?<![^\s;,'"])|(?<=://))({_SECRET_NAME}=)('[^']*'|"[^"]*"|[^\s;,'"]+)""", re.IGNORECASE
)
_WORD = re.compile(r"""[^\s'"=,;:@&?]{4,}""")  # a shorter one would garble other words
_SHARD_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst)\b")
_URL_IN_COMMAND = re.compile(r"""[a-z][a-z0-9+.-]+://[^\s'"`;|<>()]*""", re.IGNORECASE)
_LOGIN_NAMES_NOTHING = ("http", "https", "s3", "gs", "gcs")  # abfs://container@account does

# The parameters that sign a URL, in lower case. These ones mean nothing else anywhere.
_ALWAYS = re.compile(
    r"x-(amz|goog|oss|tos)-(algorithm|content-sha256|credential|date|expires|security-token"
    r"|signature|signature-version|signedheaders|additional-headers)"
    r"|awsaccesskeyid|googleaccessid|ossaccesskeyid|key-pair-id"
    r"|temp_url_(sig|expires)"  # OpenStack Swift
    r"|q-(sign-algorithm|ak|sign-time|key-time|header-list|url-param-list|signature)"  # Tencent
    r"|x-xet-cas-uid|__sign"  # Hugging Face
)
# S3 and Google before version 4, CloudFront, and Google's CDN.
_SIGNERS = {"awsaccesskeyid", "googleaccessid", "ossaccesskeyid", "key-pair-id", "keyname"}
_BESIDE_A_SIGNER = re.compile(
    r"signature|expires|policy|keyname|urlprefix|hash-algorithm|security-token"
)
_AZURE_SAS = re.compile(
    r"sig|sv|ss|srt|sr|sp|st|se|si|sip|spr|sdd|ses|scid|sk(oid|tid|t|e|s|v|dutid)|s(a|u|du)oid"
)
_SIGNATURES = {"sig", "signature", "hmac"}
_EXPIRIES = {"expires", "expiry", "exp"}
_TOKENS = {"token", "access_token", "auth_token", "authorization", "jwt", "__token__", "hdnts"}
_NAMES = {"id", "key", "file", "filename", "name", "path", "shard"}


def scheme(url: str) -> str | None:
    """Return "pipe" or a URL's scheme, or None for a local path."""
    if url.startswith("/"):
        return None
    if url.startswith(PIPE):
        return "pipe"
    match = _SCHEME.match(url)
    return (match[1] or match[2]).lower() if match else None


def origin(url: str) -> str:
    """Return what the locations that one server or one command serves have in common."""
    if url.startswith("/"):
        return "/"
    if url.startswith(PIPE):
        command, names = re.subn(rf"[^\s/:]*{_SHARD_NAME.pattern}\S*", "", unsigned(url))
        return command if names else re.sub(r"\d+", "", command)
    address, query = split_query(_USERINFO.sub("", url) if "@" in url else url)
    kind, _, path = address.rpartition("://")
    server = f"{kind}://{path.partition('/')[0]}"
    if kind != "s3":
        return server
    return server + query + os.environ.get("AWS_ENDPOINT_URL", "")


def redact(url: str) -> str:
    """Return a location, or a pattern of them, fit for a log, an error or a checkpoint."""
    if url.startswith("/") and ("::" not in url or not ("://" in url or PIPE in url)):
        return url
    before, pipe, command = url.partition(PIPE)
    if not pipe:
        return _redact_text(url)
    # Any argument may be a token, so only the program and the shard's name are shown.
    words = _words(command)
    program = _redact_text(next((word for word in words if "=" not in word), ""))
    parts = (part for word in words for part in _RCLONE_OPTIONS.sub(r"\1:", word).split())
    name = next(filter(is_shard_name, parts), None)
    shown = f"{program} {_redact_text(name)}" if name else f"{program} #{digest(url)[:8]}"
    return _redact_text(before) + PIPE + shown


def is_shard_name(word: str) -> bool:
    """Tell whether a word of a command, or a part of a URL, looks like a shard's name."""
    return bool(_SHARD_NAME.search(word))


def has_bare_login(location: str) -> bool:
    """Tell whether a location begins with "user:password@" and not with a scheme."""
    return not scheme(location) and bool(_BARE_LOGIN.match(location))


def scrub(text: str, url: str) -> str:
    """Remove the secrets of `url` from a message that another library or program wrote."""
    secrets = _WORD.findall(" ".join(_USERINFO.findall(url)).removeprefix("anonymous@"))
    secrets += re.findall(r"=([^&\s'\"]{12,})", split_query(url)[1])
    secrets += _WORD.findall(" ".join(value for _, value in _SECRET_SETTING.findall(url)))
    return _without(secrets, text)


def without_arguments(text: str, command: str) -> str:
    """Remove all that `redact` hides of a command, and its variables' values, from what it said."""
    values = [os.environ.get(name, "") for name in re.findall(r"\$\{?(\w+)", command)]
    hidden = set(_WORD.findall(" ".join([command, *values]))) - set(_WORD.findall(redact(command)))
    return _without(hidden, text)


def _without(secrets: Iterable[str], text: str) -> str:
    text = _redact_text(text)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "...").replace(unquote(secret), "...")
    return text


def split_query(url: str) -> tuple[str, str]:
    """Split off a URL's "?name=value" options. A bare "?" is a wildcard and stays in the path."""
    match = None if url.startswith("/") else _QUERY.search(url)
    return (url[: match.start()], url[match.start() :]) if match else (url, "")


def unsigned(url: str) -> str:
    """Return a location without the parts that change when it is only signed anew.

    Whatever could name the object stays: a second fetch is better than another object's bytes.
    """
    kind = scheme(url)
    if kind == "pipe":  # no version checks a command's URLs, so their users and tokens stay
        return _URL_IN_COMMAND.sub(lambda found: _unsigned_url(found[0], cautious=True), url)
    return _unsigned_url(url, cautious=kind not in _LOGIN_NAMES_NOTHING) if kind else url


def _unsigned_url(url: str, cautious: bool) -> str:
    """If `cautious`, a user's name and a plain token are taken to choose the object."""
    if "@" in url:
        address, mark, query = url.partition("?")
        url = _USERINFO.sub(_user_of if cautious else "", address) + mark + query
    address, mark, rest = url.partition("?")
    if not mark:
        return url
    query, mark, fragment = rest.partition("#")
    parts = [(part.partition("=")[0].lower(), part) for part in query.split("&")]
    path = address.partition("://")[2].partition("/")[2]
    names_a_file = is_shard_name(path.rpartition("/")[2]) or is_shard_name(query)
    names = {name for name, _ in parts}
    signing = _signing_parameters(names, names_a_file, with_tokens=not cautious)
    naming = [part for name, part in parts if name not in signing or is_shard_name(part)]
    return address + (f"?{'&'.join(naming)}" if naming else "") + mark + fragment


def _user_of(login: re.Match[str]) -> str:
    return login[0].rstrip("@").partition(":")[0] + "@"


def has_neighbours(url: str) -> bool:
    """Tell whether files beside this one can be named, with its query.

    A signature is for one object, unless it is Azure's for a container, a folder or an account.
    """
    kind = scheme(url)
    if kind in (None, "pipe") or "?" not in url:
        return kind != "pipe"
    query = dict(parse_qsl(url.partition("?")[2], keep_blank_values=True))
    if "sig" in query:
        return query.get("sr") in ("c", "d") or "srt" in query
    return kind not in ("http", "https") or query.keys() == {"download"}


def is_view_file(location: str) -> bool:
    kind = scheme(location)
    return kind != "pipe" and (split_query(location)[0] if kind else location).endswith(VIEW_SUFFIX)


def file_name(url: str) -> str:
    """Return the last part of a location, which stays the same when a data set moves."""
    if url.startswith("/"):
        return url.rpartition("/")[2]
    if url.startswith(PIPE):
        return redact(url).rpartition(" ")[2].rpartition("/")[2]
    if url.startswith(("http://", "https://")):
        return unquote(url.partition("?")[0].rpartition("/")[2])
    return (split_query(url)[0] if "?" in url else url).rpartition("/")[2]


def as_file_path(within: str, part: str) -> str:
    """Return a part of a location as a file system would name it."""
    return unquote(part) if scheme(within) in ("http", "https") else part


def as_location_part(within: str, path: str) -> str:
    """Undo `as_file_path`."""
    return quote(path, errors="surrogateescape") if scheme(within) in ("http", "https") else path


def digest(text: str) -> str:
    """Return a short name for any text, safe for a file name and telling nothing of the text."""
    return hashlib.blake2b(text.encode(errors="surrogateescape"), digest_size=16).hexdigest()


def _words(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError:
        return []


def _redact_text(text: str) -> str:
    text = _QUERY.sub("", _HTTP_QUERY.sub(r"\1", _USERINFO.sub("", text)))
    if "@" in text:
        text = _BARE_LOGIN.sub("", text)
    return _SECRET_SETTING.sub(_without_value, text) if "=" in text else text


def _without_value(setting: re.Match[str]) -> str:
    """Keep a shard's file name at the value's end, since states know the shard by it."""
    _, slash, name = setting[2].rpartition("/")
    return f"{setting[1]}.../{name}" if slash and is_shard_name(name) else f"{setting[1]}..."


def _signing_parameters(names: Set[str], names_a_file: bool, *, with_tokens: bool) -> set[str]:
    """Return those of a query's names whose values change when the URL is only signed anew.

    `names_a_file` says that the URL holds a shard's file name. Where nothing else names the object,
    a token may do so, as in /download?token=..., and it is not counted. Nor is it ever without
    `with_tokens`.
    """
    signing = set(filter(_ALWAYS.fullmatch, names))
    if "signature" in names and names & _SIGNERS:
        signing.update(filter(_BESIDE_A_SIGNER.fullmatch, names))
    if "sig" in names and names & {"sv", "se"}:
        signing.update(filter(_AZURE_SAS.fullmatch, names))
    is_named = names_a_file or names & _NAMES
    if is_named or (names & _SIGNATURES and names & _EXPIRIES):
        signing.update(names & (_SIGNATURES | _EXPIRIES))
    if is_named and with_tokens:
        signing.update(names & _TOKENS)
    return signing
