"""From the URL of an image to its bytes. No request can name a local file, or a host that the operator has not."""

import base64
import time
from collections.abc import Collection

import httpx

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.errors import InputError

MAX_FETCHED_BYTES = 32 << 20  # for one request, as its body may have
FETCH_S = 20  # likewise
_MOST_REDIRECTS = 5


class Fetcher:
    """It serves one request."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed = {host.lower().strip("[]") for host in allowed_hosts}
        self._deadline, self._bytes_left = time.monotonic() + FETCH_S, MAX_FETCHED_BYTES

    def read(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            try:
                return base64.b64decode(url.partition(",")[2])
            except ValueError:
                raise InputError("its data URL is not in base64") from None
        try:
            return self._download(httpx.URL(url))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(f"it could not be fetched ({type(error).__name__})") from None

    def _download(self, url: httpx.URL) -> bytes:
        for _ in range(1 + _MOST_REDIRECTS):
            if url.scheme not in ("http", "https") or url.host.lower() not in self._allowed:
                raise InputError("send it as a data URL; this server fetches only from its --allowed-media-domains")
            with httpx.stream(
                "GET", url, headers={"Accept-Encoding": "identity"}, timeout=self._seconds_left()
            ) as reply:
                if not reply.next_request:
                    return self._body(reply)
                url = reply.next_request.url
        raise InputError(f"its URL redirects more than {_MOST_REDIRECTS} times")

    def _body(self, reply: httpx.Response) -> bytes:
        if not reply.is_success:
            raise InputError(f"its host answered {reply.status_code}")
        data = bytearray()
        for piece in reply.iter_raw():
            self._seconds_left()
            data += piece
            if len(data) > self._bytes_left:
                raise InputError(f"a request may fetch {MAX_FETCHED_BYTES >> 20} MB at most")
        self._bytes_left -= len(data)
        return bytes(data)

    def _seconds_left(self) -> float:
        stop_if_cancelled()
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise InputError(f"a request may spend {FETCH_S} s on fetching at most")
        return seconds
