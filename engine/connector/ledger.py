"""The scheduler's side of transfers: which blocks stay referenced until the workers are done."""

import secrets

from kvevents.engine.block_pool import BlockPool
from kvevents.engine.request import Request, RequestOutput
from kvevents.engine.step import ConnectorMetadata, ConnectorOutput, Offer, Pull, RemotePrefill


class TransferLedger:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._metadata = ConnectorMetadata()
        self._leases: dict[str, Request] = {}
        self._unconfirmed: dict[str, RequestOutput] = {}
        # The first request owns the blocks; the others are its siblings, which wait with it.
        self._pulls: dict[str, list[Request]] = {}

    @property
    def is_urgent(self) -> bool:
        """Whether a client is waiting for the workers' next report."""
        return bool(self._pulls or self._unconfirmed)

    @property
    def is_active(self) -> bool:
        return bool(self._pulls or self._leases)

    def lease(self, request: Request, output: RequestOutput) -> None:
        """Keep a finished request's blocks. Its last output waits for `confirm`."""
        num_blocks, prompt_hash = self._transferable(request)
        handle = secrets.token_urlsafe(24)
        output.offer = Offer(handle, request.block_ids[:num_blocks], prompt_hash)
        self._metadata.offers.append(output.offer)
        self._leases[handle] = request
        self._unconfirmed[handle] = output

    def confirm(self, metadata: ConnectorMetadata) -> list[RequestOutput]:
        """The outputs whose handles may now be given out, since every worker knows them."""
        return [self._unconfirmed.pop(offer.handle) for offer in metadata.offers]

    def pull(self, request: Request, source: RemotePrefill) -> bool:
        """Fetch what the cache lacks of a prompt. False if there is no room yet."""
        if source.handle not in self._pulls:
            if not self._pool.attach_prefix(request):
                return False
            self._pool.grow(request, self._transferable(request)[0] * self._pool.block_size)
        self._begin(request, source)
        return True

    def forgo(self, request: Request, source: RemotePrefill) -> None:
        """End the other engine's lease for a request that was aborted before its pull."""
        self._begin(request, source)

    def take_metadata(self) -> ConnectorMetadata | None:
        if not (self._metadata.offers or self._metadata.pulls):
            return None
        metadata, self._metadata = self._metadata, ConnectorMetadata()
        return metadata

    def settle(self, report: ConnectorOutput) -> list[Request]:
        """Free the blocks of ended transfers. Returns the requests that were waiting for them.

        Received blocks simply join the prefix cache, where those requests then find them.
        After a failure they find nothing, and prefill here.
        """
        for handle in report.finished_sending & self._leases.keys():
            self._pool.release(self._leases.pop(handle))
        ready: list[Request] = []
        for handle in report.finished_recving & self._pulls.keys():
            requests = self._pulls.pop(handle)
            owner = requests[0]
            if handle not in report.failed_recving:
                self._pool.cache(owner, len(owner.block_ids))
            self._pool.release(owner)
            ready += requests
        return ready

    def _begin(self, request: Request, source: RemotePrefill) -> None:
        request.remote_prefill = None
        if source.handle not in self._pulls:
            first = request.num_cached_blocks
            _, prompt_hash = self._transferable(request)
            self._metadata.pulls.append(Pull(source, first, request.block_ids[first:], prompt_hash))
        self._pulls.setdefault(source.handle, []).append(request)

    def _transferable(self, request: Request) -> tuple[int, bytes]:
        """How many of the prompt's blocks another engine could hit, and the last one's hash."""
        size = self._pool.block_size
        num_blocks = (request.num_prompt_tokens - 1) // size
        return num_blocks, request.block_hashes(size)[num_blocks - 1] if num_blocks else b""
