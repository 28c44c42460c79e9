"""Reads every image once, which finds a broken file before any long work."""

import hashlib

from runkit.cli.console import progress_bar
from runkit.distributed import hosts
from runkit.prefetch import prefetch
from skipnet.vision.data.images import THREADS, Images
from skipnet.vision.data.transforms import Source, open_image

DIGEST_SIDE = 128


def digests_of(images: Images) -> list[bytes]:
    """Of each image's pixels."""
    own = images.sources[hosts.share(len(images))]
    found = prefetch(_digest, own, ahead=4 * THREADS, threads=THREADS)
    shares = hosts.gather(list(progress_bar(found, desc="checking images", total=len(own))))
    return [digest for share in shares for digest in share]


def _digest(source: Source) -> bytes:
    return hashlib.blake2b(open_image(source, DIGEST_SIDE).tobytes(), digest_size=12).digest()
