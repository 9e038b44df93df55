"""Gives clients names that only the holder of a secret key can match with the real ones."""

import contextlib
import functools
import hmac
import os

from firstfault._base.terminal import say
from firstfault._store import runs

_SYLLABLES = [consonant + vowel for consonant in "bdfghjklmnprstvz" for vowel in "aeiou"]
_KEY_BYTES = 32
PATTERN = r"[a-z]{6}-[a-z]{6}"


def key_path() -> str:
    """Return the path of this user's key."""
    state = os.environ.get("XDG_STATE_HOME", "")
    state = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return os.path.join(state, "firstfault", "share.key")


class Pseudonyms:
    """Makes pseudonyms, and remembers in `given` those that it has made."""

    def __init__(self) -> None:
        self.given: dict[str, str] = {}

    def of(self, client: str) -> str:
        """Return a client's pseudonym, which is the same for as long as the key is."""
        if client not in self.given:
            number = int.from_bytes(hmac.digest(self._key, client.encode(errors="surrogatepass"), "sha256"), "big")
            word = "".join(_SYLLABLES[number // len(_SYLLABLES) ** place % len(_SYLLABLES)] for place in range(6))
            self.given[client] = f"{word[:6]}-{word[6:]}"
        return self.given[client]

    @functools.cached_property
    def _key(self) -> bytes:
        """Read the key, or make it. That happens only when there is a client to name."""
        path = key_path()
        try:
            if not os.path.exists(path):
                _make_key(path)
            with open(path, "rb") as file:
                if len(key := file.read(1024).strip()) >= 2 * _KEY_BYTES:
                    return key
            trouble = "it is too short"
        except OSError as error:
            trouble = str(error.strerror)
        say(f"warning: cannot use the key {path} ({trouble}), so these pseudonyms cannot be looked up later", safe=True)
        return os.urandom(_KEY_BYTES)


def _make_key(path: str) -> None:
    """Make the key, so that several processes which do so at once all end with the same."""
    os.makedirs(os.path.dirname(path), runs.PRIVATE, exist_ok=True)
    runs.write_atomically(draft := f"{path}.{os.urandom(4).hex()}", os.urandom(_KEY_BYTES).hex() + "\n")
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # some file systems have no links
        os.replace(draft, path)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(draft)
