import pytest

from daqmill.engine.broker_url import name_of, nodes
from daqmill.errors import ConfigError


@pytest.mark.parametrize("password", ["a/b", "12/34", "a#b", "a?b=c", "a@b", "a/b@c", "a,b:[c"])
def test_a_password_may_have_the_characters_that_end_a_host(password):
    [node] = nodes(f"amqp://me:{password}@rabbit:5673/daq?heartbeat=7")
    assert (node.credentials.username, node.credentials.password) == ("me", password)
    assert (name_of(node), node.heartbeat) == ("amqp://rabbit:5673/daq", 7)


@pytest.mark.parametrize(
    "broker",
    [
        "amqp://me:a%2Fb@one,two:5673,[::1]/daq",
        "amqp://me:a/b@one/daq, amqp://me:a/b@two:5673,[::1]/daq",
    ],
)
def test_a_list_has_hosts_or_whole_urls(broker):
    found = nodes(broker)
    assert [name_of(node) for node in found] == [
        f"amqp://{host}/daq" for host in ("one:5672", "two:5673", "[::1]:5672")
    ]
    assert {node.credentials.password for node in found} == {"a/b"}


@pytest.mark.parametrize(
    ("broker", "hint"),
    [
        ("amqp://me:secret@x/y@rabbit/", "%2F"),
        ("amqp://me:secret/x", "USER:PASSWORD@HOST"),
        ("amqp://me:secret@one,/", "commas"),
        ("amqp:/me:secret@rabbit", "amqp://"),
    ],
)
def test_a_url_that_is_wrong_or_ambiguous_gets_a_hint_without_its_password(broker, hint):
    with pytest.raises(ConfigError, match=hint) as refusal:
        nodes(broker)
    assert "secret" not in str(refusal.value)
