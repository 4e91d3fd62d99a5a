"""Our patches of TorchServe, checked against the TorchServe that is installed."""

import inspect
import signal
import socket
import struct
import tomllib
import zipfile
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import pytest
import ts
from hypothesis import given
from hypothesis import strategies as st
from ts import service
from ts.protocol import otf_message_handler

from tierserve.serving.servers.torchserve import patches

PYPROJECT = Path(__file__).parents[4] / "pyproject.toml"


def test_the_checked_version_is_the_one_that_is_pinned_and_installed():
    requirements = tomllib.loads(PYPROJECT.read_text())["project"]["dependencies"]
    assert f"torchserve=={patches.CHECKED_VERSION}" in requirements
    assert version("torchserve") == patches.CHECKED_VERSION


def test_torchserve_has_the_private_names_that_we_use():
    def class_file(name):
        return name.replace(".", "/") + ".class"

    with zipfile.ZipFile(Path(ts.__file__).parent / patches.SERVER_JAR) as jar:
        assert class_file(patches.SERVER_MAIN_CLASS) in jar.namelist()
        assert class_file(patches.REFUSAL_LOGGER) in jar.namelist()
        output_reader = jar.read(class_file(patches.WORKER_EXIT_LOGGER + "$ReaderThread"))
    assert patches.WORKER_EXIT_PREFIX.encode() in output_reader
    assert patches.METRIC_LINE_PREFIX in inspect.getsource(service.emit_metrics)


def test_torchserves_own_loop_reads_through_our_patches(monkeypatch):
    for name in ("_retrieve_buffer", "_retrieve_inference_msg"):  # so that they are put back
        monkeypatch.setattr(otf_message_handler, name, getattr(otf_message_handler, name))
    monkeypatch.setattr(patches, "_readers", {})
    handlers = {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    patches.take_over_reads()
    monkeypatch.delenv("TS_DECODE_INPUT_REQUEST", raising=False)

    body = _field(b"body") + _field(b"application/json") + _field(b"{}")
    message = b"I" + _field(b"id") + _END + body + _END + _END
    jvm, ours = socket.socketpair()
    with jvm, ours:
        ours.settimeout(60)
        jvm.sendall(message * 2)
        for _ in range(2):  # the second is in our buffer, where TorchServe's own reads would not find it
            _, (request,) = otf_message_handler.retrieve_msg(ours)
            assert request["parameters"][0]["value"] == b"{}"  # TorchServe would have decoded it
        handlers[signal.SIGTERM]()
        with pytest.raises(SystemExit):
            otf_message_handler.retrieve_msg(ours)


def test_after_a_stop_what_has_arrived_is_still_read(monkeypatch):
    monkeypatch.setattr(patches, "_readers", {})
    jvm, ours = socket.socketpair()
    with jvm, ours:
        jvm.sendall(b"abcdef")
        assert (patches._read_exactly(ours, 2), patches._read_exactly(ours, -1)) == (b"ab", b"")
        patches.stop_reading()
        assert patches._read_exactly(ours, 4) == b"cdef"
        ours.sendall(b"answer")
        assert jvm.recv(6) == b"answer"
        with pytest.raises(SystemExit):
            patches._read_exactly(ours, 1)


def _field(data):
    return struct.pack("!i", len(data)) + data


_END = struct.pack("!i", -1)
_WORDS = st.text(max_size=8).map(str.encode)
_HEADERS = st.lists(st.tuples(_WORDS, _WORDS), max_size=3)
_PARAMETERS = st.lists(st.tuples(_WORDS, _WORDS, st.binary(max_size=20)), max_size=3)


@given(st.lists(st.tuples(_WORDS, _HEADERS, _PARAMETERS), max_size=3), st.data())
def test_a_batch_is_read_as_torchserve_reads_it_and_a_part_of_one_ends_the_worker(requests, data):
    sent = b""
    for request_id, *lists in requests:
        sent += _field(request_id)
        sent += b"".join(b"".join(map(_field, chain(*items))) + _END for items in lists)
    sent += _END

    def read(reader, sent):
        jvm, ours = socket.socketpair()
        with ours, pytest.MonkeyPatch.context() as patch:
            patch.setattr(patches, "_readers", {})
            patch.setenv("TS_DECODE_INPUT_REQUEST", "false")
            with jvm:
                jvm.sendall(sent)
            return reader(ours)

    assert read(patches._read_batch, sent) == read(otf_message_handler._retrieve_inference_msg, sent)
    with pytest.raises(SystemExit):
        read(patches._read_batch, sent[: data.draw(st.integers(0, len(sent) - 1))])
