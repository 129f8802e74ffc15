"""The channels through which alarms reach people: plain webhooks, and all that Apprise knows.

A channel's URL may hold a secret. It comes from the environment, and no message ever shows it.
"""

import json
import logging
import os
import urllib.request
from collections.abc import Callable
from functools import partial
from http.client import HTTPException
from typing import Literal, TypeAlias, TypedDict
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from daqmill.errors import ConfigError

# A webhook that has not answered in this time is taken to be down, and is tried again later.
_WEBHOOK_TIMEOUT_SECONDS = 10


class Notice(TypedDict):
    """The message that a problem has begun or ended. A webhook gets it as JSON."""

    state: Literal["began", "ended"]
    kind: str
    key: str  # the same in both messages about one problem
    partition: str
    host: str
    time: float  # when the problem began or ended, in Unix time
    title: str
    text: str  # the whole message, with its title


class Undelivered(Exception):
    """A channel has not taken a notice. The text says why, without the channel's URL."""


Channel: TypeAlias = Callable[[Notice], None]


def open_channel(variable: str) -> Channel:
    """Return what sends to the URL in an environment variable. Raises ConfigError."""
    url, where = os.environ.get(variable, "").strip(), f"alarms.channels: {variable}"
    if not url:
        raise ConfigError(f"{where} is not set; put the channel's URL into that variable")
    if not url.lower().startswith(("http://", "https://")):
        return _apprise_channel(url, where)
    try:
        parts = urlsplit(url)
        is_valid = bool(parts.hostname) and parts.port != 0 and parts.username is None
    except ValueError:
        is_valid = False
    if not (is_valid and url.isascii() and url.isprintable() and " " not in url):
        raise ConfigError(
            f"{where} is not a webhook's URL such as https://HOST/PATH; "
            "for one with a password, write jsons://USER:PASSWORD@HOST/PATH"
        )
    return partial(_post, url)


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirected POST would arrive as a GET without the notice, and would look like a success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _post(url: str, notice: Notice) -> None:
    headers = {"Content-Type": "application/json", "User-Agent": "daqmill"}
    request = urllib.request.Request(url, json.dumps(notice).encode(), headers)
    opener = urllib.request.build_opener(_NoRedirects)
    try:
        opener.open(request, timeout=_WEBHOOK_TIMEOUT_SECONDS).close()
    except HTTPError as error:
        error.close()
        raise Undelivered(f"the server answered with status {error.code}") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        number = getattr(cause, "errno", None)
        plain = isinstance(cause, ConnectionError) and number
        raise Undelivered(os.strerror(number or 0) if plain else type(cause).__name__) from None


def _apprise_channel(url: str, where: str) -> Channel:
    try:
        import apprise
    except ImportError:
        raise ConfigError(f"{where} needs Apprise; run `pip install 'daqmill[alarms]'`") from None
    logging.getLogger("apprise").disabled = True  # Its messages show parts of the URL.
    notifier = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False))
    if not notifier.add(url):
        raise ConfigError(f"{where} holds neither an http(s) URL nor a URL that Apprise knows")

    def send(notice: Notice) -> None:
        began = notice["state"] == "began"
        if not notifier.notify(
            notice["text"].removeprefix(f"{notice['title']}\n"),
            notice["title"],
            apprise.NotifyType.FAILURE if began else apprise.NotifyType.SUCCESS,
            body_format=apprise.NotifyFormat.TEXT,
        ):
            raise Undelivered("Apprise could not deliver it")

    return send
