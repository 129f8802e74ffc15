import daqmill


@daqmill.trigger
def tenth(keys):
    return keys.key % 10 == 0
