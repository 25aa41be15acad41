"""Detection of corruption that H.264, HEVC and AV1 decoders conceal silently, in videos, HEIC and AVIF."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import TYPE_CHECKING

from berryscope.pictures.containers import open_container

if TYPE_CHECKING:
    import av

ZERO_SECTOR = bytes(512)
"""What a memory card returns for a lost sector."""
_CHECKED_CODECS = ("h264", "hevc", "av1", "libdav1d")


def is_packet_corrupt(packet: av.Packet) -> bool:
    """Return whether `packet` is truncated or has a zeroed sector; these codecs write zeros only as end padding."""
    if packet.is_corrupt or packet.stream is None:
        return packet.is_corrupt
    decoder = packet.stream.codec_context
    if decoder is None or decoder.name not in _CHECKED_CODECS or ZERO_SECTOR not in (content := bytes(packet)):
        return False
    may_be_padded = packet.stream.container.format.name in ("mpegts", "h264", "hevc", "avi")
    return not may_be_padded or ZERO_SECTOR in content.rstrip(b"\0")


def validate_heif_tiles(path: Path | str) -> tuple[int, int] | None:
    """Raise ValueError if a HEIC or AVIF file has a corrupt or missing tile, which libheif would leave blank.

    Returns the H.273 (primaries, transfer) codes, which Pillow does not expose for AVIF.
    """
    import av

    if _is_media_data_truncated(Path(path)):
        raise ValueError("the file ends inside its mdat box")
    try:
        container = open_container(str(Path(path).absolute()), {"probesize": "32"})
    except av.FFmpegError:  # FFmpeg supports fewer variants than libheif
        return None
    with container:
        tiles = {stream.index for stream in container.streams.video}
        codecs = [stream.codec_context for stream in container.streams.video if stream.codec_context]
        codes = (codecs[0].color_primaries, codecs[0].color_trc) if codecs else None
        intact = {packet.stream_index for packet in container.demux() if packet.size and not is_packet_corrupt(packet)}
    if corrupt := tiles - intact:
        raise ValueError(f"{len(corrupt)} of its {len(tiles)} tiles are missing or corrupt")
    return codes


def _is_media_data_truncated(path: Path) -> bool:
    """Walk the top-level boxes. libheif silently drops a truncated EXIF item, and with it the capture time."""
    offset, size, box_type = 0, 8, b""
    with path.open("rb") as file:
        while box_type != b"mdat" and size >= 8 and len(header := file.read(16)) == 16:
            size, box_type, large_size = struct.unpack(">I4sQ", header)
            size = large_size if size == 1 else size
            offset += size
            file.seek(min(offset, path.stat().st_size))
    return box_type == b"mdat" and offset > path.stat().st_size
