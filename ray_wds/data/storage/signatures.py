"""Tells the parameters of a URL that sign it from those that may name its object."""

import re
from collections.abc import Set

# The names in this module are in lower case. These ones mean nothing else anywhere.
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


def signing_parameters(names: Set[str], names_a_file: bool, *, with_tokens: bool) -> set[str]:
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
    if names_a_file or names & _NAMES:
        signing.update(names & (_SIGNATURES | _EXPIRIES))
        if with_tokens:
            signing.update(names & _TOKENS)
    elif names & _SIGNATURES and names & _EXPIRIES:
        signing.update(names & (_SIGNATURES | _EXPIRIES))
    return signing
