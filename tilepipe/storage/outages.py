"""Sorts a service's errors into those that pass, which are waited out, and those that do not.

The library's own messages hold URLs with their queries, and replies that repeat a request's keys. None is passed on.
"""

import errno
import logging
import random
import re
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

from obstore import exceptions

from tilepipe.errors import AccessError, StoreError
from tilepipe.storage.services import Service
from tilepipe.storage.store import ConflictError

T = TypeVar("T")

# Less than the wait after which a tile counts as stalled. An address that has never answered is more likely wrong.
OUTAGE_SECONDS, FIRST_CONTACT_SECONDS = 240.0, 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 10.0
_QUIET_SECONDS, _NOTE_SECONDS = 2, 30
_NO_BUCKET = ("NoSuchBucket", "ContainerNotFound", "InvalidBucketName", "InvalidResourceName")
_OF_KEYS = re.compile("InvalidAccessKeyId|Signature|Token|Authentication|InvalidSecurity|RequestTimeTooSkewed")
_OF_REGIONS = re.compile("AuthorizationHeaderMalformed|IllegalLocationConstraint|PermanentRedirect")
_PASSING = ("RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "IncompleteBody", "NoSuchUpload")
_CAUSES = re.compile(r"connection (refused|reset)|dns error|timed ?out|invalid ?certificate", re.IGNORECASE)
# Each request has a socket, and a process may commonly have 1,024 files open.
_under_way = threading.Semaphore(256)


class DeniedError(AccessError):
    """For this request. The keys may be right, and others be allowed."""


class UnsupportedError(StoreError):
    """The server has no such ranges, or a key that the library cannot spell."""


class Patience:
    """With one bucket or server."""

    def __init__(self, service: Service) -> None:
        self._service, self._has_answered = service, False
        self._given_up = self._noted = -float("inf")

    def __call__(self, verb: str, key: str, request: Callable[[], T]) -> T:
        """`request` must be safe to repeat."""
        first_failure, pause, url = None, _FIRST_PAUSE, self._service.url_of(key)
        while True:
            try:
                with _under_way:
                    result = request()
            except (exceptions.BaseError, FileNotFoundError) as error:
                verdict = self._verdict(error, verb, url)
            else:
                self._has_answered, self._given_up = True, -float("inf")
                return result
            if isinstance(verdict, Exception):
                try:
                    raise verdict  # out here, so that the library's error is not its context
                finally:
                    del verdict  # or a cycle would keep the callers' pixels
            now = time.monotonic()
            waited = now - (first_failure := first_failure or now)
            limit = OUTAGE_SECONDS if self._has_answered else min(OUTAGE_SECONDS, FIRST_CONTACT_SECONDS)
            # What a failed run tidies up must not wait as long again.
            if waited >= limit or now - self._given_up < limit / 8:
                self._given_up = now if waited >= limit else self._given_up
                remedy = "run again once it is back" if self._has_answered else f"check {self._service.address}"
                raise StoreError(f"cannot {verb} {url}: {verdict}, for {limit:.0f} s; {remedy}")
            if waited > _QUIET_SECONDS and now - self._noted > _NOTE_SECONDS:
                self._noted = now
                logging.getLogger("tilepipe").warning("%s: %s; trying for up to %.0f s", url, verdict, limit)
            time.sleep(min(random.uniform(pause / 2, pause), limit - waited))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _verdict(self, error: Exception, verb: str, url: str) -> Exception | str:
        """Words for a failure that may pass."""
        service, text = self._service, str(error)
        status = int(found[1]) if (found := re.search(r"status code: (\d{3})", text)) else 0
        code = found[1] if (found := re.search(r"<Code>(\w{1,60})</Code>", text)) else ""
        said = " ".join(filter(None, [str(status), code or next((s.phrase for s in HTTPStatus if s == status), "")]))
        self._has_answered |= bool(status)
        if re.search(r"Token ?Request|performing token request|Error performing \w+ http://(169\.254|metadata)", text):
            return AccessError(f"cannot {verb} {url}: no credentials were granted; {service.remedy}")
        if code in _NO_BUCKET:
            return AccessError(f"the bucket {service.url_of('')} does not exist; check its name, and {service.address}")
        if _OF_REGIONS.search(code) or status == 301 or "redirect without LOCATION" in text:
            return AccessError(f"the bucket {service.url_of('')} lies in another region; set AWS_REGION to that")
        if _OF_KEYS.search(code) and not service.bucket.is_web:  # where a signature is for one object
            return AccessError(f"cannot {verb} {url}: the credentials are refused ({said}); {service.remedy}")
        if status in (401, 403):
            return DeniedError(f"cannot {verb} {url}: access is denied ({said}); {service.remedy}")
        if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
            return f"the server answers {said}"
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such object", url)
        if isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError):
            return ConflictError()
        # The last is MinIO's answer for the end of an empty object.
        if status == 416 or isinstance(error, exceptions.NotSupportedError) or "bytes 0--1/0" in text:
            return UnsupportedError(f"cannot {verb} {url}: its server ignores requests for a range; download it first")
        if isinstance(error, exceptions.InvalidPathError):
            return UnsupportedError(f"cannot {verb} {url}: a key has an empty part, '.', '..' or a control character")
        if status:
            return StoreError(f"cannot {verb} {url}: the server answers {said}")
        cause = found[0].lower() if (found := _CAUSES.search(text)) else "the connection broke"
        if "HTTP error" in text and "certificate" not in cause and "builder error" not in text:
            return cause
        if "Bulk delete" in text or "DeleteObjects" in text:
            return "the server did not delete all"
        summary = cause if found else re.sub(r"\S+://\S+|<.*", "", text.partition("\n")[0])[:200]
        return StoreError(f"cannot {verb} {url}: {summary}")
