"""From the URLs of images to their bytes. No request can name a local file, or a host that the operator has not."""

import asyncio
import base64
import threading
from collections.abc import Collection, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from hetero_moe.cancellation import stop_if_cancelled
from hetero_moe.checkpoints.vision import MAX_FILE_BYTES_IN_HAND
from hetero_moe.errors import BusyError, InputError
from hetero_moe.serving.lanes import standing_aside

MAX_FETCHED_BYTES = 32 << 20  # for one request, as its body may have
FETCH_S = 20  # likewise
_MOST_REDIRECTS = 5
_CONNECTIONS = 8  # of one request
_POLL_S = 0.05


@dataclass(eq=False)
class _Fetched:
    """What one request has fetched so far."""

    bytes: int = 0


class Fetcher:
    """All downloads share one event loop, since only that can give up on a host in the middle of a read."""

    def __init__(self, allowed_hosts: Collection[str]) -> None:
        self._allowed = {host.lower().strip("[]") for host in allowed_hosts}
        self._in_hand: set[_Fetched] = set()
        self._loop = asyncio.new_event_loop() if allowed_hosts else None
        if self._loop:
            self._tls = httpx.create_ssl_context()
            threading.Thread(target=self._loop.run_forever, daemon=True).start()

    @contextmanager
    def files(self, urls: Sequence[str]) -> Iterator[dict[str, bytes | InputError]]:
        """Each URL's file, or why there is none. The earlier URLs have the first claim on the limits."""
        files: dict[str, bytes | InputError] = {url: _inline(url) for url in urls if url[:5].lower() == "data:"}
        remote = [url for url in dict.fromkeys(urls) if url not in files]
        if not remote or not self._loop:
            yield files | dict.fromkeys(remote, _not_allowed())
            return
        self._in_hand.add(fetched := _Fetched())
        downloads = asyncio.run_coroutine_threadsafe(self._download_all(remote, fetched), self._loop)
        try:
            with standing_aside():
                while not futures.wait([downloads], _POLL_S).done:
                    stop_if_cancelled()
            yield files | dict(zip(remote, downloads.result(), strict=True))
        finally:
            downloads.cancel()
            self._in_hand.remove(fetched)

    async def _download_all(self, urls: Sequence[str], fetched: _Fetched) -> list[bytes | InputError]:
        deadline = asyncio.get_running_loop().time() + FETCH_S
        connections = asyncio.Semaphore(_CONNECTIONS)

        async def outcome(client: httpx.AsyncClient, url: str) -> bytes | InputError:
            try:
                async with asyncio.timeout_at(deadline), connections:
                    return await self._download(client, httpx.URL(url), fetched)
            except InputError as error:
                return error
            except TimeoutError:
                return InputError(f"a request may spend {FETCH_S} s on fetching at most")
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:  # the last is for a bad host name
                return InputError(f"it could not be fetched ({type(error).__name__})")

        headers = {"Accept-Encoding": "identity"}
        async with httpx.AsyncClient(headers=headers, verify=self._tls, timeout=None) as client:
            return await asyncio.gather(*(outcome(client, url) for url in urls))

    async def _download(self, client: httpx.AsyncClient, url: httpx.URL, fetched: _Fetched) -> bytes:
        for _ in range(1 + _MOST_REDIRECTS):
            if url.scheme not in ("http", "https") or url.host.lower() not in self._allowed:
                raise _not_allowed()
            if not 0 <= (url.port or 0) < 1 << 16:
                raise httpx.InvalidURL("its port is out of range")
            async with client.stream("GET", url) as reply:
                if not reply.next_request:
                    return await self._body(reply, fetched)
                url = reply.next_request.url
        raise InputError(f"its URL redirects more than {_MOST_REDIRECTS} times")

    async def _body(self, reply: httpx.Response, fetched: _Fetched) -> bytes:
        if not reply.is_success:
            raise InputError(f"its host answered {reply.status_code}")
        data = bytearray()
        try:
            async for piece in reply.aiter_raw():
                data += piece
                fetched.bytes += len(piece)
                if fetched.bytes > MAX_FETCHED_BYTES:
                    raise InputError(f"a request may fetch {MAX_FETCHED_BYTES >> 20} MB at most")
                if sum(each.bytes for each in list(self._in_hand)) > MAX_FILE_BYTES_IN_HAND:
                    raise BusyError("too many images are being fetched")
        except BaseException:
            fetched.bytes -= len(data)  # so that one endless file does not cost the request its others
            raise
        return bytes(data)


def _inline(url: str) -> bytes | InputError:
    try:
        return base64.b64decode(url.partition(",")[2])
    except ValueError:
        return InputError("its data URL is not in base64")


def _not_allowed() -> InputError:
    return InputError("send it as a data URL; this server fetches only from its --allowed-media-domains")
