"""MQTT client that publishes events and receives commands. Only `close` blocks on the network."""

import json
import socket
import ssl
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.reasoncodes import ReasonCode

from berryscope.apps.daemon.commands import ReplyCallback
from berryscope.apps.daemon.config import MqttSection
from berryscope.errors import BerryscopeError
from berryscope.pipeline import Event, FrameResult
from berryscope.pipeline.events import build_message
from berryscope.system.files import compute_sha256

_KEEPALIVE_S = 5
_MAX_UNSENT_FRAMES = 4
_MAX_QUEUED_MESSAGES = 1000
_MAX_CLIENT_ID_LENGTH = 23  # every broker must accept alphanumeric IDs up to this length
_SEND_BUFFER_BYTES = 128 << 10  # small, because frames buffered for a slow broker arrive stale
_CLOSE_TIMEOUT_S = 0.3
_UNREACHABLE = "is unreachable; check that it is running, and host, port, tls and ca_file under [mqtt]"


class MqttConnection:
    """A broker connection that connects and reconnects in the background."""

    def __init__(self, settings: MqttSection, client_id: str = "") -> None:
        client = self._client = Client(CallbackAPIVersion.VERSION2, client_id=client_id)
        # paho's own `is_connected` stays true for a while after a keep-alive has failed, so track it here.
        self.is_connected = False
        self._failure: str | None = _UNREACHABLE
        if settings.username:
            client.username_pw_set(
                settings.username, settings.password.get_secret_value() if settings.password else None
            )
        if is_encrypted := settings.tls or settings.ca_file or settings.cert_file or settings.key_file:
            client.tls_set_context(_create_tls_context(settings))
        self._handshake_remedy = "if it requires TLS, set tls = true under [mqtt]"
        if is_encrypted:
            self._handshake_remedy = (
                "check that it trusts cert_file under [mqtt], and that port is its TLS port"
                if settings.cert_file
                else "check port and tls under [mqtt]; if it requires a client certificate, set cert_file"
            )
        self._is_awaiting_login = False
        self._address = settings.host, settings.port or (8883 if is_encrypted else 1883)
        client.reconnect_delay_set(1, 5)
        client.suppress_exceptions = True  # an exception in a callback would end paho's reconnect thread
        client.on_connect, client.on_connect_fail = self._on_connect, self._on_connect_fail
        client.on_socket_open, client.on_disconnect = self._on_socket_open, self._on_disconnect

    def open(self) -> None:
        self._client.connect_async(*self._address, keepalive=_KEEPALIVE_S)
        self._client.loop_start()

    def close(self) -> None:
        """Disconnect. paho's thread then exits on its own; `loop_stop` would block on a connection attempt."""
        self._client.disconnect()

    @property
    def problem(self) -> str | None:
        return self._failure and "the MQTT broker at {}:{} {}".format(*self._address, self._failure)

    def _on_socket_open(self, *_: Any) -> None:
        self._is_awaiting_login = True

    def _on_connect(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        self.is_connected, self._is_awaiting_login = not reason.is_failure, False
        self._failure = (
            None if self.is_connected else f"rejected the login ({reason}); check username and password under [mqtt]"
        )

    def _on_connect_fail(self, *_: Any) -> None:
        """Read the cause from `sys.exc_info`: paho passes none, but calls this from its exception handler."""
        error = sys.exc_info()[1]
        self._failure = _UNREACHABLE
        if isinstance(error, ssl.SSLCertVerificationError):
            self._failure = (
                f"has an untrusted certificate ({error.verify_message.rstrip('.')}); "
                "check host and ca_file under [mqtt], and this device's clock"
            )
        elif isinstance(error, ssl.SSLError | ConnectionResetError):
            self._failure = f"failed the TLS handshake ({getattr(error, 'reason', error)}); {self._handshake_remedy}"

    def _on_disconnect(self, _client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        if self.is_connected:  # otherwise keep the more specific reason from the rejected login
            self.is_connected, self._failure = False, _UNREACHABLE
        elif self._is_awaiting_login and reason != "Keep alive timeout":  # TLS 1.3 rejects a client after the handshake
            self._failure = f"closed the connection before the login; {self._handshake_remedy}"
        self._is_awaiting_login = False


def _create_tls_context(settings: MqttSection) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise BerryscopeError(f"{settings.ca_file}: {error.strerror}; set ca_file to a PEM file") from error
    if paths := [path for path in (settings.cert_file, settings.key_file) if path]:
        try:
            context.load_cert_chain(paths[0], settings.key_file, password="")  # without one, OpenSSL would prompt
        except OSError as error:
            raise BerryscopeError(
                f"{' and '.join(map(str, paths))}: {error.strerror}; "
                "set cert_file and key_file to a PEM certificate and its unencrypted private key"
            ) from error
    return context


class MqttBridge(MqttConnection):
    """Drops frame and health messages while the broker is down or slow. Gaps and summaries are queued (QoS 1)."""

    def __init__(
        self,
        settings: MqttSection,
        device: str,
        camera: str | None,
        log_directory: Path,
        submit_command: Callable[[bytes, ReplyCallback, bool], None],
        add_pose: Callable[[bytes], None] | None = None,
    ) -> None:
        self._device, self._submit_command, self._add_pose = device, submit_command, add_pose
        self._pose_error = ""
        self._topic = self._shared_topic = settings.topic or f"berryscope/{device}"
        if camera:
            self._topic += f"/{quote(camera, safe='')}"  # percent-encoded, so that it is one topic level
        # A broker disconnects a client when another connects with its ID. The ID must be stable across restarts, or the
        # old last will could arrive after "online", and unique per daemon, of which there is one per log and camera.
        identity = compute_sha256(repr((device, camera, log_directory.resolve(), self._topic)).encode())
        super().__init__(settings, f"berryscope{identity}"[:_MAX_CLIENT_ID_LENGTH])
        self._unsent: deque[MQTTMessageInfo] = deque()
        self._topic_by_mid: dict[int | None, str] = {}
        self.dropped_count = 0
        self._client.will_set(f"{self._topic}/available", "offline", qos=1, retain=True)
        self._client.max_queued_messages_set(_MAX_QUEUED_MESSAGES)
        self._client.on_subscribe, self._client.on_message = self._on_subscribe, self._on_message
        self.open()

    def publish_event(self, event: Event) -> None:
        if not isinstance(event, FrameResult):
            self.dropped_count += self._publish_json(event.to_json(), qos=1).rc == MQTTErrorCode.MQTT_ERR_QUEUE_SIZE
        elif self._has_capacity():
            self._unsent.append(self._publish_json(event.to_json(), qos=0))
        else:
            self.dropped_count += 1

    def publish_health(self, health: dict[str, Any]) -> None:
        """Publish without the retain flag, so that a dead daemon leaves no stale "ok"."""
        if self.is_connected:
            self._publish_json(health, qos=0)

    def close(self) -> None:
        """Publish "offline" explicitly, because a clean disconnect cancels the last will."""
        with suppress(RuntimeError, ValueError):
            offline_message = self._client.publish(f"{self._topic}/available", "offline", qos=1, retain=True)
            offline_message.wait_for_publish(_CLOSE_TIMEOUT_S)
        super().close()

    def _has_capacity(self) -> bool:
        """Whether another frame may be queued. paho itself does not bound its QoS 0 queue."""
        with suppress(RuntimeError):  # the connection has just been lost
            while self._unsent and (self._unsent[0].rc or self._unsent[0].is_published()):
                self._unsent.popleft()
        return self.is_connected and len(self._unsent) < _MAX_UNSENT_FRAMES

    def _publish_json(self, fields: dict[str, Any], qos: int) -> MQTTMessageInfo:
        payload = json.dumps(fields | {"device": self._device}, separators=(",", ":"))
        return self._client.publish(f"{self._topic}/{fields['type']}", payload, qos)

    def _on_connect(self, client: Client, _data: Any, _flags: Any, reason: ReasonCode, _properties: Any) -> None:
        self._unsent = deque()  # paho can drop a packet without marking it, if it is queued just as it reconnects
        super()._on_connect(client, _data, _flags, reason, _properties)
        if self.is_connected:
            if isinstance(connection := client.socket(), socket.socket):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._topic_by_mid.clear()
            topics = {f"{self._topic}/command": 1, f"{self._shared_topic}/command": 1}
            for topic, qos in (topics | ({f"{self._shared_topic}/pose": 0} if self._add_pose else {})).items():
                self._topic_by_mid[client.subscribe(topic, qos)[1]] = topic
            if client.publish(f"{self._topic}/available", "online", qos=1, retain=True).rc:  # the queue is full
                client.publish(f"{self._topic}/available", "online", qos=0, retain=True)

    def _on_subscribe(self, _client: Client, _data: Any, mid: int, reasons: list[ReasonCode], _properties: Any) -> None:
        if any(reason.is_failure for reason in reasons):
            self._failure = f"denied the subscription to {self._topic_by_mid[mid]}; allow it in the broker's ACL"

    def _on_message(self, _client: Client, _data: Any, received: MQTTMessage) -> None:
        if received.retain:  # it is stale: the broker replays it at every connection
            return
        payload, reply = bytes(received.payload), partial(self._publish_json, qos=1)
        if not (self._add_pose and received.topic.endswith("/pose")):
            return self._submit_command(payload, reply, received.topic != f"{self._topic}/command")
        try:
            self._add_pose(payload)
        except BerryscopeError as error:
            if str(error) != self._pose_error:  # poses arrive many times a second
                self._pose_error = str(error)
                reply(build_message("error", reason=self._pose_error))
