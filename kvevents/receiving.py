"""Receiving without letting go of the interpreter lock.

pyzmq gives up that lock for each frame, even one that is already there. In a busy host, getting it
back takes up to 5 ms each time, and the view would fall behind just when it matters. These are
the same calls into pyzmq's own libzmq, none of which blocks.
"""

import ctypes

import zmq
from zmq.backend.cython import _zmq

_library = ctypes.PyDLL(_zmq.__file__)
_recv, _data, _more = _library.zmq_msg_recv, _library.zmq_msg_data, _library.zmq_msg_more
_data.restype = ctypes.POINTER(ctypes.c_char)
_NOBLOCK = int(zmq.NOBLOCK)


class Receiver:
    def __init__(self) -> None:
        self._frame = ctypes.byref((ctypes.c_int64 * 8)())  # a zmq_msg_t
        _library.zmq_msg_init(self._frame)

    def receive(self, handle: ctypes.c_void_p) -> list[bytes] | None:
        """The frames of the next message on the socket with this handle, if there is one."""
        frame, frames = self._frame, []
        while (size := _recv(frame, handle, _NOBLOCK)) >= 0:
            frames.append(_data(frame)[:size] if size else b"")
            if not _more(frame):
                return frames
        return None

    def sender(self) -> int:
        """The descriptor of the connection that brought the last message; -1 for inproc."""
        return int(_library.zmq_msg_get(self._frame, int(zmq.SRCFD)))

    def close(self) -> None:
        _library.zmq_msg_close(self._frame)
