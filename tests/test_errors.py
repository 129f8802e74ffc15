from daqmill.errors import suggest


def test_a_name_is_offered_once():
    assert suggest("pixels", ["tlu", "keys", "tlu"]).endswith(" keys, tlu")
