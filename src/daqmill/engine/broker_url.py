"""The text by which users name a broker: one URL, or a list for the nodes of a cluster."""

import re
from urllib.parse import quote

import pika

from daqmill.errors import ConfigError

# AMQP's own heartbeat. With its default of a minute, a vanished process would keep its names long.
_HEARTBEAT_SECONDS = 10
# The login ends at the last `@`, so that a password may have characters such as `/` and `#`.
_URL = re.compile(r"(?P<scheme>amqps?)://((?P<login>.*)@)?(?P<hosts>[^/?#]*)(?P<rest>.*)", re.I)
_BETWEEN_URLS = re.compile(r"\s*,\s*(?=amqps?://)", re.I)
# With a path in the user's name, or after an earlier `@`, the last `@` may belong to that path.
_AMBIGUOUS_LOGIN = re.compile(r"[^:]*[/?#]|.*@.*[/?#]")


def nodes(broker: str) -> list[pika.URLParameters]:
    """The settings for each address in `broker`, in their order. Raises ConfigError."""
    return [node for url in _BETWEEN_URLS.split(broker.strip()) for node in _nodes_of_url(url)]


def name_of(node: pika.URLParameters) -> str:
    """A node's URL without the login, for messages."""
    host = f"[{node.host}]" if ":" in node.host else node.host
    virtual_host = "" if node.virtual_host == "/" else node.virtual_host
    return f"{'amqps' if node.ssl_options else 'amqp'}://{host}:{node.port}/{virtual_host}"


def _nodes_of_url(url: str) -> list[pika.URLParameters]:
    # No part of a wrong URL is quoted, because it is not known where its password ends.
    wrong = ConfigError(
        "the broker is not 'local' or a valid URL; write amqp://USER:PASSWORD@HOST:PORT/VHOST or "
        "amqps://..., with commas between several hosts or URLs"
    )
    if (parts := _URL.fullmatch(url)) is None:
        raise wrong
    if _AMBIGUOUS_LOGIN.match(parts["login"] or ""):
        raise ConfigError(
            "it is not clear where the password ends in the broker's URL; percent-encode the user, "
            "the password and the virtual host, with %40 for @, %2F for /, %23 for # and %3F for ?"
        )
    login = "" if parts["login"] is None else quote(parts["login"], safe=":%") + "@"
    hosts = [host.strip() for host in parts["hosts"].split(",")]
    if len(hosts) > 1 and not all(hosts):
        raise wrong
    try:
        found = [
            pika.URLParameters(f"{parts['scheme']}://{login}{host}{parts['rest']}")
            for host in hosts
        ]
    except (OSError, SyntaxError, TypeError, ValueError):
        raise wrong from None
    for node in found:
        node.heartbeat = node.heartbeat or _HEARTBEAT_SECONDS
    return found
