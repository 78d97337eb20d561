"""API keys."""

import hashlib
import hmac
import os
import re
from pathlib import Path

from serving.errors import ServingError
from serving.server.limits import Refusal

_COMMENT = re.compile(r"(^|\s)#.*")


class Keys:
    """The keys in a file, one a line, with comments after #. Without a file, every request is let in."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path)
        self._digests: list[bytes] = []
        self._secrets: list[str] = []
        self.read()

    def read(self) -> None:
        """Take up the file as it is now, or raise ServingError and keep the keys as they were."""
        if self.path is None:
            return
        try:
            lines = self.path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise ServingError(
                f"Cannot read the API key file: {cause}. Give a file with a key a line."
            ) from None
        if not (keys := [key for line in lines if (key := _COMMENT.sub("", line).strip())]):
            raise ServingError("The API key file holds no key. Write one on each line.")
        self._secrets = sorted({*self._secrets, *keys}, key=len, reverse=True)
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def check(self, authorization: bytes) -> None:
        """Refuse a request by its Authorization header. Comparing digests hides even a key's length."""
        if self.path is None:
            return
        scheme, _, key = authorization.partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if scheme.lower() != b"bearer" or not any(matches):
            raise Refusal("This server needs its API key, in the header `Authorization: Bearer KEY`.", 401)

    def redact(self, text: str) -> str:
        """Take out any key, present or past, that a client has put where it does not belong."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text
