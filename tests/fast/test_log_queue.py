import os
import time

from app.utils.log_queue import Writer


def test_a_reader_that_stops_loses_whole_lines_and_is_told_how_many():
    reading, writing = os.pipe()
    writer, lines = Writer(writing, max_bytes=1000), [b"%099d\n" % n for n in range(2000)]
    for line in lines:
        writer.put(line)
        time.sleep(0)
    assert writer.dropped_lines > 0
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb"):
        kept, told = [], 0
        while len(kept) + told < len(lines):
            if (line := reader.readline()).startswith(b"draftgate:"):
                told += int(line.split()[1])
            else:
                kept.append(line)
    assert told == writer.dropped_lines
    assert kept == [line for line in lines if line in kept]


def test_a_full_disk_fails_no_write():
    with open("/dev/full", "wb") as full:
        writer = Writer(full.fileno())
        writer.put(b"one\ntwo\n")
        writer.drain()
    assert writer.dropped_lines == 2
