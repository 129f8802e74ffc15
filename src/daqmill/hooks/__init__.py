"""Hooks: code that is called when a file is closed and when a run has ended.

Unlike a processor, a hook runs in a process of its own, and is tried again if it fails. It can
therefore be slow or unreliable without holding up a run.
"""
