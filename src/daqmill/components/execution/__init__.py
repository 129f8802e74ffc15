"""Calling components on a slice: their inputs, their styles of call, and their failures."""
