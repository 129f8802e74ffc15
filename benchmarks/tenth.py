"""A trigger that keeps every tenth event, for the workloads that write only some."""

import daqmill


@daqmill.trigger
def tenth(keys):
    return keys.key % 10 == 0
