"""Proving who we are to a FHIR server: a bearer token, SMART Backend Services, or a client certificate."""

import secrets
import ssl
import time
from dataclasses import dataclass, field

import httpx

_ASSERTION_SECONDS = 240  # servers refuse more than 300, by their own clock
_EARLY_SECONDS = 30


class ServerError(Exception):
    """The text holds codes only: a server's own words, or a URL, may name a patient."""

    def __init__(self, text: str, status: int = 0, retry_after: float = 0, *, was_unsent: bool = False) -> None:
        super().__init__(text)
        self.status, self.retry_after, self.was_unsent = status, retry_after, was_unsent


@dataclass(frozen=True)
class Credentials:
    token: str = field(default="", repr=False)
    client_id: str = ""
    private_key: str = field(default="", repr=False)  # PEM
    key_id: str = ""
    scope: str = ""
    token_url: str = ""
    tls: ssl.SSLContext | None = None


class Tokens:
    def __init__(self, credentials: Credentials, http: httpx.Client, base_url: str) -> None:
        self._credentials, self._http, self._base_url = credentials, http, base_url
        self._token, self._good_until = credentials.token, 0.0

    def header(self) -> dict[str, str]:
        if self._credentials.client_id and time.monotonic() >= self._good_until:
            self._renew()
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def drop(self) -> bool:
        """After a 401. Says whether there is another to be had."""
        self._good_until = 0
        return bool(self._credentials.client_id)

    def _renew(self) -> None:
        credentials, headers = self._credentials, {"Accept": "application/json"}
        try:
            url = credentials.token_url
            if not url:
                found = self._http.get(f"{self._base_url}/.well-known/smart-configuration", headers=headers)
                url = str(found.raise_for_status().json()["token_endpoint"])
                # Whoever gets an assertion can be us for a while, so only the site can name another host for it.
                if not same_origin(url, self._base_url):
                    raise ServerError("its token endpoint is on another host; set token_url to it", was_unsent=True)
            form = {
                "grant_type": "client_credentials",
                "scope": credentials.scope,
                "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
                "client_assertion": assertion(credentials, url),
            }
            granted = self._http.post(url, data=form, headers=headers).raise_for_status().json()
            self._token, seconds = str(granted["access_token"]), float(granted.get("expires_in", 300))
        except httpx.HTTPStatusError as error:
            raise ServerError(f"no token: HTTP {error.response.status_code}", was_unsent=True) from None
        except (httpx.HTTPError, httpx.InvalidURL, KeyError, TypeError, ValueError) as error:
            raise ServerError(f"no token: {type(error).__name__}", was_unsent=True) from None
        self._good_until = time.monotonic() + max(seconds - _EARLY_SECONDS, seconds / 2)


def assertion(credentials: Credentials, audience: str) -> str:
    """Signed RS384 or ES384, whichever the key is for. ValueError if it is for neither."""
    import jwt
    from cryptography.hazmat.primitives.asymmetric import ec, rsa
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    key = load_pem_private_key(credentials.private_key.encode(), None)
    if not (
        isinstance(key, rsa.RSAPrivateKey) or (isinstance(key, ec.EllipticCurvePrivateKey) and key.key_size == 384)
    ):
        raise ValueError("the private key must be RSA, or EC on P-384")
    claims = {"iss": credentials.client_id, "sub": credentials.client_id, "aud": audience, "jti": secrets.token_hex(16)}
    return jwt.encode(
        claims | {"exp": int(time.time()) + _ASSERTION_SECONDS},
        key,
        "RS384" if isinstance(key, rsa.RSAPrivateKey) else "ES384",
        {"kid": credentials.key_id} if credentials.key_id else None,
    )


def same_origin(one: str, other: str) -> bool:
    first, second = ((url.scheme, url.host, url.port) for url in map(httpx.URL, (one, other)))
    return first == second
