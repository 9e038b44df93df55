"""Runs one sweep from start to end: resumes it, saves it as it goes, and merges its shards."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterator

from firstfault._base.errors import UsageError
from firstfault._base.progress import progress_bar
from firstfault._base.terminal import say
from firstfault._diagnosis.quarantine import listing as listings
from firstfault._diagnosis.quarantine import ranges
from firstfault._diagnosis.quarantine.identity import STREAM, identify_files
from firstfault._diagnosis.quarantine.listing import Entry, Key, Listing, Record
from firstfault._diagnosis.quarantine.ranges import Ranges
from firstfault._tools.sweep.causes import EARLIER
from firstfault._tools.sweep.cluster import Cluster
from firstfault._tools.sweep.local import Local
from firstfault._tools.sweep.program import Program
from firstfault._tools.sweep.request import Request

SECONDS_BETWEEN_SAVES = 1.0
SAVING_SHARE = 0.02  # of the time, however long the list
HOPELESS = 100  # failures before the first healthy sample
FEW_ALIKE, SHARE_ALIKE = 5, 0.005  # what more samples share with a fault's is too common to leave out on a guess
FIRST_LINE_SECONDS, LONGEST_SILENCE_SECONDS = 10.0, 300.0


class Output:
    """Manages the quarantine file, which changes only when a sweep ends, and the partial one beside it."""

    def __init__(self, path: str) -> None:
        self.path, self.partial = path, f"{path}.partial"
        self.earlier()

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the file against other sweeps."""
        name = f"{self.path}.lock"
        try:
            lock = os.open(name, os.O_WRONLY | os.O_CREAT, 0o666)
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from None
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, workers do not inherit it
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UsageError(f"another sweep is writing {self.path}") from None
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                os.unlink(name)
            os.close(lock)

    def earlier(self) -> Listing | None:
        """Return the list that is there already, if there is one."""
        try:
            return listings.read(self.path) if os.path.lexists(self.path) else None
        except UsageError as error:
            raise UsageError(f"{error}; it will not be replaced, so fix it or choose another --out") from None

    def publish(self, listing: Listing) -> None:
        """Replace the file, keep the old one beside it, and carry over what a person added for this dataset."""
        if earlier := self.earlier():
            if not earlier.identity.difference(listing.identity, earlier.entries):
                kept = earlier.entries.keys() - listing.left_out
                listing.entries |= {key: entry for key in kept if (entry := earlier.entries[key]).kind == "manual"}
            try:
                with open(self.path, "rb") as old, open(f"{self.path}.old", "wb") as copy:
                    copy.write(old.read())
            except OSError as error:
                raise UsageError(f"cannot write {self.path}.old: {error.strerror}") from None
        listings.write(self.path, listing)
        with contextlib.suppress(OSError):
            os.unlink(self.partial)


def sweep(
    sweeper: Local | Program | Cluster,
    request: Request,
    output: Output,
    shard: tuple[int, int],
    restart: bool,
    keep_going: bool,
) -> Listing:
    """Sweep one shard, from where an earlier try stopped, and publish the list."""
    if sweeper.identity.source == STREAM:
        if shard != (0, 1) or isinstance(sweeper, Cluster):
            raise UsageError("a stream cannot be shared among machines; sweep its files, with --files")
        return _publish(_read(sweeper, request), request, output)
    count = sweeper.identity.length
    wanted = ranges.union([(count * shard[0] // shard[1], count * (shard[0] + 1) // shard[1])])
    listing = Listing(sweeper.identity, request.rules)
    if os.path.exists(output.partial) and not restart:
        listing = _resumed(output.partial, listing, wanted)
    names = identify_files(request.files)[1] if request.files else None
    save_at = time.monotonic() + SECONDS_BETWEEN_SAVES
    news = sweeper.sweep(ranges.without(wanted, listing.checked))
    try:
        with _progress(ranges.size(wanted), ranges.size(listing.checked)) as show, contextlib.closing(news):
            for settled, failed in news:
                for index, entry in failed.items():  # a file is known by its name alone
                    listing.entries[names[index] if names else index] = (
                        dataclasses.replace(entry, digest="") if names else entry
                    )
                listing.checked = ranges.union(listing.checked, settled)
                done = ranges.size(listing.checked)
                show(done, len(listing.entries))
                if not keep_going and HOPELESS <= done <= len(listing.entries) < ranges.size(wanted):
                    entry = next(iter(listing.entries.values()))
                    raise UsageError(
                        f"all of the first {done} samples failed, with {entry.cause}: {entry.note}; "
                        "if the samples are to blame, add --keep-going"
                    )
                if (now := time.monotonic()) > save_at:
                    listings.write(output.partial, listing)
                    save_at = now + max(SECONDS_BETWEEN_SAVES, (time.monotonic() - now) / SAVING_SHARE)
    except KeyboardInterrupt:
        listings.write(output.partial, listing)
        say(f"stopped after {ranges.size(listing.checked):,} samples; run the same command again to go on")
        raise
    except UsageError:
        if ranges.size(listing.checked) <= len(listing.entries):  # nothing worth resuming once the dataset is fixed
            with contextlib.suppress(OSError):
                os.unlink(output.partial)
        raise
    return _publish(listing, request, output)


def _read(sweeper: Local | Program, request: Request) -> Listing:
    """Sweep a stream. It cannot be resumed, so after an interrupt the list has what was found until then."""
    listing = Listing(sweeper.identity, request.rules)
    try:
        with _progress(None, 0) as show, contextlib.closing(sweeper.read()) as news:
            for progress in news:
                listing.read = progress.read
                listing.entries |= progress.entries
                listing.unread += filter(None, [progress.unread])
                show(listing.read, len(listing.entries))
    except KeyboardInterrupt:
        listing.unread.append("the rest of the stream, as the sweep was interrupted")
    if not (listing.read or listing.unread):
        raise UsageError(f"{listing.identity} has no records")
    return listing


def _publish(listing: Listing, request: Request, output: Output) -> Listing:
    """Publish the list, with the samples of the fault's list that this sweep has not found by itself."""
    listing.is_strict = not request.program
    if (like := request.like) is not None:
        alike = {key: entry for key, entry in listing.entries.items() if entry.kind == "alike"}
        if len(alike) > max(FEW_ALIKE, SHARE_ALIKE * (listing.read or listing.identity.length)):
            unlisted = alike.keys() - like.left_out
            listing.entries |= {key: dataclasses.replace(alike[key], left_out=False) for key in unlisted}
        if difference := like.identity.difference(listing.identity, like.entries):
            say(f"warning: the samples of --like are listed again only if they failed a check, because {difference}")
        found = {mark for key in listing.left_out for mark in _marks(key, listing.entries[key])}
        missed = [key for key in like.left_out if not difference and not found & _marks(key, like.entries[key])]
        kept = {key: dataclasses.replace(like.entries[key], kind="manual", cause=EARLIER) for key in missed}
        listing.add(dataclasses.replace(like, entries=kept))
    output.publish(listing)
    return listing


def _marks(key: Key, entry: Entry) -> set[object]:
    """Return what shows that two entries are for one sample: its place, and its digest."""
    return {key[:2] if isinstance(key, Record) else key, *filter(None, [entry.digest])}


@contextlib.contextmanager
def _progress(total: int | None, initial: int) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that shows the samples done and failed: as a bar on a terminal, or an occasional line."""
    started, due = time.monotonic(), FIRST_LINE_SECONDS

    def show(done: int, failed: int) -> None:
        nonlocal due
        if bar is not None:
            bar.set_postfix_str(f"{failed:,} failed", refresh=False)
            bar.update(done - bar.n)
        elif (elapsed := time.monotonic() - started) >= due:
            from tqdm import tqdm  # type: ignore[import-untyped]

            due = elapsed + min(elapsed, LONGEST_SILENCE_SECONDS)
            say(tqdm.format_meter(done, total, elapsed, 0, initial=initial, unit=unit, postfix=f"{failed:,} failed"))

    with progress_bar(total, initial=initial, unit=(unit := " samples")) as bar:
        yield show


def _resumed(path: str, fresh: Listing, wanted: Ranges) -> Listing:
    try:
        saved = listings.read(path)
        elsewhere = "it belongs to another shard" if ranges.without(saved.checked, wanted) else None
        if reason := _conflict(saved, fresh) or elsewhere:
            raise UsageError(f"cannot resume from {path}: {reason}")
    except UsageError as error:
        raise UsageError(f"{error}; --restart discards it") from None
    say(f"resuming after {ranges.size(saved.checked):,} of {ranges.size(wanted):,} samples")
    return saved


def merge(paths: list[str], output: Output) -> Listing:
    """Join the lists of shards that cover one dataset, and publish the result."""
    merged, *others = map(listings.read, paths)
    for path, other in zip(paths[1:], others, strict=True):
        if reason := _conflict(other, merged):
            raise UsageError(f"cannot merge {path} with {paths[0]}: {reason}")
        merged.checked = ranges.union(merged.checked, other.checked)
        left_out = merged.left_out
        merged.entries |= {key: entry for key, entry in other.entries.items() if key not in left_out}
    if missing := merged.unchecked:
        more = " ..." if len(missing) > 5 else ""
        raise UsageError(f"a shard is missing or unfinished: nothing covers samples {ranges.spell(missing[:5])}{more}")
    output.publish(merged)
    return merged


def _conflict(listing: Listing, other: Listing) -> str | None:
    if listing.rules != other.rules:
        return f"its rules were `{listing.rules}`, and these are `{other.rules}`"
    return listing.identity.difference(other.identity, listing.entries)
