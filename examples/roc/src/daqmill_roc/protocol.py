"""The datagrams between host and board. Integers are big-endian."""

from struct import Struct

CONTROL_PORT, DATA_PORT = 13132, 13131
MAGIC = 832226211
MAX_PAYLOAD = 1472
MESSAGE_BYTES, MAX_MESSAGES = 6, 243
IDS = 2**32  # where ids wrap

WRITE = 112
LOG_IN, HOST_PORT, LOG_OUT, START, STOP = 0x10030A, 0x10030B, 0x100310, 0x100304, 0x100305

CONTROL = Struct(">B3xIIII")  # tag, magic, id, register, value (in a reply, an error code)
REQUEST = Struct(">IIIII")  # magic, id, front, tail, how many packet ids to resend follow
PACKET = Struct(">III")  # id, the last request seen, how many messages follow
# The board wants whole words, counted from the start of the Ethernet frame.
PADDING = bytes(2)

HIT, EPOCH, SYSTEM = 1, 2, 7
LOST_PACKET = bytes([SYSTEM << 5, 5, 0, 0, 0, 0])
