"""The receiver of a condition from an MQTT broker. It needs the extra `mqtt`."""

import json
import os
from typing import Any
from urllib.parse import unquote, urlsplit

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion

from daqmill.components.conditions.channels import (
    NO_VALUE_YET,
    NOT_A_NUMBER,
    NOT_CONNECTED,
    LatestValues,
    Sample,
)
from daqmill.config.components import Condition

_PORTS = {"mqtt": 1883, "mqtts": 8883}
# A broker that stops answering is noticed within twice this time.
_KEEPALIVE_SECONDS = 5
# The wait between attempts to connect grows up to this, so a broker that is back is soon found.
_LONGEST_RETRY_SECONDS = 4
# A reading is a few bytes, or a small JSON object. A longer message is not parsed.
_MAX_MESSAGE_BYTES = 64_000
_REFUSED = "the broker refused the connection"


class MqttReceiver:
    """Subscribes to topics. A channel is `TOPIC`, or `TOPIC#FIELD` for a field of a JSON object."""

    def __init__(self, section: Condition) -> None:
        self._latest, self._refused = LatestValues(section), False
        self._places = {name: text.partition("#")[::2] for name, text in section.channels.items()}
        url = urlsplit(section.broker or "")
        client = self._client = Client(CallbackAPIVersion.VERSION2)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_message = self._on_message
        if url.username:
            client.username_pw_set(unquote(url.username), os.environ.get("DAQMILL_MQTT_PASSWORD"))
        if url.scheme == "mqtts":
            client.tls_set()
        client.reconnect_delay_set(max_delay=_LONGEST_RETRY_SECONDS)
        client.connect_async(url.hostname or "", url.port or _PORTS[url.scheme], _KEEPALIVE_SECONDS)
        client.loop_start()

    def _on_connect(self, client: Client, _user: Any, _flags: Any, reason: Any, _more: Any) -> None:
        self._refused = reason.is_failure
        self._set_all(_REFUSED if self._refused else NO_VALUE_YET)
        if not self._refused:
            client.subscribe(
                [(topic, 0) for topic in {topic for topic, _ in self._places.values()}]
            )

    def _on_disconnect(self, *_: Any) -> None:
        self._set_all(_REFUSED if self._refused else NOT_CONNECTED)

    def _on_message(self, _client: Client, _user: Any, message: MQTTMessage) -> None:
        for name, (topic, field) in self._places.items():
            if topic == message.topic:
                self._latest.set(name, number_in(bytes(message.payload), field))

    def _set_all(self, cause: str) -> None:
        for name in self._places:
            self._latest.set(name, cause)

    def sample(self) -> Sample:
        return self._latest.sample()

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()
        # paho closes its last sockets only when the client is freed, and can no longer connect
        # once 1,024 are open. The callbacks make a cycle, which might stay all night.
        del self._client


def number_in(payload: bytes, field: str) -> float | str:
    """The number that a message holds, or holds under a dotted `field`, or else the cause."""
    if len(payload) > _MAX_MESSAGE_BYTES:
        return NOT_A_NUMBER
    try:
        # A bare number need not be JSON, as "+5" and "5." are not.
        is_json = field or payload.strip() in (b"true", b"false")
        value: Any = json.loads(payload) if is_json else payload
        for name in field.split(".") if field else ():
            value = value[name]
        return float(value)
    except (LookupError, OverflowError, RecursionError, TypeError, ValueError):
        return NOT_A_NUMBER
