"""A real mosquitto on loopback, and a subscriber to it."""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import threading

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.support.cameras import TIMEOUT_S, wait_until
from tests.support.daemon import find_free_port

TOPIC = "farm/picker"
USERNAME, PASSWORD = "picker", "br0ker-Secret"


class Broker:
    def __init__(self, directory, *extra_settings):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
        if not self._program:
            pytest.skip("mosquitto is not installed")
        self.port, self._config, passwords = find_free_port(), directory / "mosquitto.conf", directory / "passwords"
        subprocess.run(["mosquitto_passwd", "-b", "-c", passwords, USERNAME, PASSWORD], check=True, capture_output=True)
        settings = [f"user {getpass.getuser()}", f"password_file {passwords}", f"listener {self.port} 127.0.0.1"]
        self._config.write_text("\n".join([*settings, *extra_settings]) + "\n")
        self.settings = {"host": "127.0.0.1", "port": self.port, "topic": TOPIC}
        self.settings |= {"username": USERNAME, "password": PASSWORD}
        self._process = None

    def start(self):
        self._process = subprocess.Popen([self._program, "-c", self._config], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _is_listening(self):
        assert self._process.poll() is None, "mosquitto did not start"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


class Subscriber:
    """Records every message under `TOPIC`."""

    def __init__(self, broker):
        self.received = []
        self._subscribed = threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2)
        client.username_pw_set(USERNAME, PASSWORD)
        client.on_connect = lambda *_: client.subscribe(f"{TOPIC}/#", qos=1)
        client.on_subscribe = lambda *_: self._subscribed.set()
        client.on_message = lambda _client, _data, message: self.received.append(message)
        client.connect("127.0.0.1", broker.port)

    def __enter__(self):
        self._client.loop_start()
        assert self._subscribed.wait(TIMEOUT_S)
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def get_messages(self, kind):
        decode = bytes.decode if kind == "available" else json.loads
        return [decode(message.payload) for message in list(self.received) if message.topic == f"{TOPIC}/{kind}"]

    def wait_for_message(self, kind, condition=lambda message: True):
        """Return the first message of `kind` that satisfies `condition`, and drop all of that kind received so far."""
        wait_until(lambda: any(map(condition, self.get_messages(kind))))
        match = next(filter(condition, self.get_messages(kind)))
        self.received[:] = [message for message in self.received if message.topic != f"{TOPIC}/{kind}"]
        return match

    def send_command(self, retain=False, **fields):
        self._client.publish(f"{TOPIC}/command", json.dumps(fields), qos=1, retain=retain).wait_for_publish(TIMEOUT_S)

    def publish_payload(self, topic, payload):
        self._client.publish(f"{TOPIC}/{topic}", payload, qos=1).wait_for_publish(TIMEOUT_S)
