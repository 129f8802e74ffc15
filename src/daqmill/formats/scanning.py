"""What the decoders share that scan bytes for whole records."""

# In place of a size or a count, a kernel returns one of these. BROKEN means that the bytes are not
# a record. INCOMPLETE means that they are sound as far as they go, but end too early.
BROKEN, INCOMPLETE = -1, -2

# A decoder allocates for the most rows that there could be. If less than this share is filled, the
# rows are copied, so that the SEB's buffer does not hold on to the unused memory.
MIN_FILLED_SHARE = 0.9
